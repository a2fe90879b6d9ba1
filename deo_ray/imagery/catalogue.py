"""Which files make up which scenes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from deo_ray import storage
from deo_ray.bands import find_band
from deo_ray.errors import InputError
from deo_ray.imagery.raster import RASTER_SUFFIXES
from deo_ray.imagery.sentinel2 import PRODUCT_METADATA

_RESOLUTION = re.compile(r"[_-]?(\d+)m$")
_LAST_WORD = re.compile(r"(.*?)([A-Za-z][A-Za-z0-9]*)$")
# The previews and masks that come with a product's bands.
_COMPANION = re.compile(r"[/_.-](tci|pvi|aot|wvp|cld|snw|qa\d*|mask|thumbnail|preview|visual|overview)$", re.IGNORECASE)
_EARTH_ENGINE_EXPORT = re.compile(r"_\((Raw|raw)\)$")


@dataclass(frozen=True)
class BandFile:
    url: str
    product: str  # what its name has in common with the other bands of its scene
    spelling: str
    metres: int


@dataclass(frozen=True)
class FoundScene:
    url: str
    key: str  # its path under the source, without a suffix
    size: int  # bytes
    version: str  # changes when any of its files does


def is_raster(url: str) -> bool:
    return url.lower().endswith(RASTER_SUFFIXES) and not storage.name(url).startswith(".")


def stem(url: str) -> str:
    return re.sub(
        r"\.(tiff?|jp2|png|jpe?g|vrt|zip|safe|json|geojson|gpkg|shp)$|[_.-]?\*$", "", url, flags=re.IGNORECASE
    )


def band_file(url: str) -> BandFile | None:
    """T33UUP_20170613_B04_10m.jp2, B4.tif and red.tif are band files."""
    if not is_raster(url):
        return None
    name = _EARTH_ENGINE_EXPORT.sub("", stem(storage.name(url)))
    resolution = _RESOLUTION.search(name)
    parts = _LAST_WORD.fullmatch(name[: resolution.start()] if resolution else name)
    if not parts or len(parts[2]) < 2 or not find_band(parts[2]):
        return None
    return BandFile(url, parts[1], parts[2], int(resolution[1]) if resolution else 0)


def products(urls: Iterable[str]) -> dict[str, list[BandFile]]:
    """Band files by product, where a product has more than one band."""
    grouped = defaultdict(list)
    for file in filter(None, map(band_file, urls)):
        if "/QI_DATA/" not in file.url:
            grouped[file.product].append(file)
    return {name: files for name, files in grouped.items() if len({find_band(f.spelling) for f in files}) > 1}


def read_stac_item(url: str) -> dict[str, Any] | None:
    item = storage.read_json(url)
    return item if isinstance(item, dict) and item.get("type") == "Feature" and "assets" in item else None


def _scenes_in_folder(folder: str, urls: list[str], roots: storage.Roots) -> dict[str, list[str]]:
    rasters = [url for url in urls if is_raster(url)]
    # tile_B1 and tile_B2 are not bands where there is a tile_A1.
    squares = {square[1] for url in rasters if (square := re.fullmatch(r"(.*?)[AC-Z]\d{1,2}", stem(storage.name(url))))}
    found = {product: files for product, files in products(rasters).items() if product not in squares}
    members = {file.url for files in found.values() for file in files}
    loose = [url for url in rasters if url not in members]
    if not found and all(_COMPANION.search(stem(url)) for url in loose):
        items = [url for url in urls if url.endswith(".json") and not url.endswith(".result.json")]
        if items := [url for url in items if storage.is_inside(url, roots) and read_stac_item(url)]:
            return {url: [url] for url in items}
    if found:
        loose = [url for url in loose if not _COMPANION.search(_RESOLUTION.sub("", stem(url)))]
    if len(found) == 1 and not loose:
        return {folder: urls}
    scenes = {f"{folder}/{product}*": [file.url for file in files] for product, files in found.items()}
    return scenes | {url: [url] for url in (*loose, *(url for url in urls if re.search(r"/S2[^/]*\.zip$", url)))}


def find_scenes(source: storage.Location, roots: storage.Roots = None) -> list[FoundScene]:
    """Every scene at or under a file, folder or bucket prefix."""
    root = storage.absolute(source)
    storage.check_bucket(root)
    files = storage.list_files(root, roots)
    if not files:
        raise InputError(f"{root} is empty" if storage.exists(root) else f"{root} does not exist")
    folders = defaultdict(list)
    safes = {storage.parent(url) for url in files if PRODUCT_METADATA.fullmatch(storage.name(url))}
    for url in files:
        if "/." not in url.removeprefix(root) and "/__MACOSX/" not in url:
            owner = re.sub(r"(\.SAFE)/.*|/GRANULE/.*|/R[126]0m/[^/]*$", r"\1", url)
            folders[storage.parent(url) if owner == url else owner].append(url)
    scenes = {root: [root]} if root in files else {}
    for folder, urls in folders.items() if not scenes else ():
        scenes |= {folder: urls} if folder in safes else _scenes_in_folder(folder, urls, roots)
    if not scenes:
        raise InputError(f"{root} holds no imagery: no GeoTIFF, JPEG 2000, PNG, JPEG, Sentinel-2 product or STAC item")
    found = []
    for url, members in sorted(scenes.items()):
        key = stem(url.removeprefix(root + "/") if url != root else storage.name(url)).rstrip("/") or storage.name(root)
        members = members + [side for side in (url + ".msk", url + ".aux.xml") if side in files]
        version = " ".join(f"{files[member]['size']}:{files[member]['version']}" for member in members)
        found.append(FoundScene(url, key, sum(files[member]["size"] for member in members), version))
    return found


def find_all_scenes(sources: Iterable[storage.Location], roots: storage.Roots = None) -> list[FoundScene]:
    """The scenes of several sources, each once, with keys made distinct."""
    scenes = list({scene.url: scene for source in sources for scene in find_scenes(source, roots)}.values())
    by_key = defaultdict(list)
    for scene in scenes:
        by_key[scene.key.lower()].append(scene)
    return [
        scene
        if len(by_key[scene.key.lower()]) == 1
        else FoundScene(scene.url, f"{scene.key}-{storage.digest(scene.url)[:8]}", scene.size, scene.version)
        for scene in scenes
    ]
