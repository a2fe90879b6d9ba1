"""One way to open any scene."""

import posixpath
import re
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

from rasterio.enums import ColorInterp

from deo_ray import storage
from deo_ray.bands import RGB, SENTINEL2, find_band, numbered_band
from deo_ray.errors import InputError
from deo_ray.imagery import sentinel2
from deo_ray.imagery.catalogue import BandFile, products, read_stac_item
from deo_ray.imagery.options import ReadOptions
from deo_ray.imagery.raster import Raster
from deo_ray.imagery.scene import Layer, Scene
from deo_ray.imagery.units import COUNT, Declared

_LANDSAT = re.compile(r"L[COTEM]0\d_L[12]")
_COLOURS = {ColorInterp.red: "red", ColorInterp.green: "green", ColorInterp.blue: "blue"}


def open_scene(source: storage.Location, options: ReadOptions | None = None) -> Scene:
    """A raster, a folder with one file a band, a Sentinel-2 .SAFE folder or zip, or a STAC item."""
    url, options = storage.absolute(source), options or ReadOptions()
    storage.check_inside(url, options.roots)
    if url.lower().endswith(".json"):
        item = read_stac_item(url)
        if item is None:
            raise InputError(f"{url} is not a STAC item")
        layers = _stac_layers(url, item, options)
    elif url.lower().endswith(".zip"):
        layers = _zip_layers(url, options)
    elif url.endswith("*") or (
        not re.search(r"\.(tiff?|jp2|png|jpe?g)$", url, re.IGNORECASE) and storage.is_folder(url)
    ):
        layers = _folder_layers(url, options)
    else:
        layers = _file_layers(Raster(url, options), options.bands)
    return Scene(url, layers, options)


def _declared_in_file(raster: Raster, indexes: Sequence[int]) -> list[Declared | None]:
    scales, offsets = raster.dataset.scales, raster.dataset.offsets
    tags = {key.upper(): value for key, value in raster.dataset.tags().items()}
    by_product = sentinel2.from_baseline(tags.get("PROCESSING_BASELINE", "")) or sentinel2.from_name(raster.name)

    def declared(scale: float, offset: float) -> Declared | None:
        if scale == 1 and offset == 0:
            return by_product
        if scale == 1 and abs(offset) > 1:
            scale, offset = COUNT, offset * COUNT
        return Declared(scale, offset, "the file's scale and offset tags")

    return [declared(scales[index - 1], offsets[index - 1]) for index in indexes]


def _spellings(raster: Raster) -> Sequence[str]:
    """The names that a file gives its bands, "-" for those to leave out."""
    dataset = raster.dataset
    imagery = [index for index in dataset.indexes if index != raster.alpha]
    described = [name or "-" for name in dataset.descriptions]
    # Other sensors number their bands too, and B1, B2, B3 with no B8A among them may only be positions.
    counted = [name.upper() for name in described] == [f"B{index}" for index in dataset.indexes]
    is_landsat = _LANDSAT.search(storage.name(raster.name)) and any(map(numbered_band, described))
    if any(map(find_band, described)) and not (counted or is_landsat):
        return described
    if dataset.colorinterp[0] is ColorInterp.palette:
        raise InputError(f"{raster.name} holds entries of a colour table, as a class map does, not imagery")
    coloured = [_COLOURS.get(colour, "-") for colour in dataset.colorinterp]
    foreign = [name for name in described if not re.fullmatch(r"-|alpha|(band|layer|channel)?[ _]?\d+", name.lower())]
    if not foreign and len(imagery) <= 4 and set(_COLOURS.values()) <= set(coloured):
        return coloured
    if not foreign and len(imagery) == 3:
        colours = iter(_COLOURS.values())
        return [next(colours) if index in imagery else "-" for index in dataset.indexes]
    example = {1: ["pan"], 3: RGB, 4: ["red", "green", "blue", "nir"], 13: SENTINEL2}.get(
        dataset.count, ["B02", "B03", "..."]
    )
    found = (
        f"bands named {', '.join(foreign[:4])}"
        if foreign
        else f"{dataset.count} unnamed band{'s' * (dataset.count > 1)}"
    )
    raise InputError(
        f"{raster.name} has {found}. Name them in file order with --bands, for example --bands {','.join(example)}"
    )


def _file_layers(raster: Raster, spellings: Sequence[str] | None) -> list[Layer]:
    count = raster.dataset.count
    if count == 1 and raster.options.grey_as_rgb:
        return [Layer(band, raster) for band in RGB]
    if "complex" in raster.dataset.dtypes[0]:
        raise InputError(f"{raster.name} holds complex numbers, not optical imagery")
    if spellings and len(spellings) != count and not (raster.alpha == count == len(spellings) + 1):
        raise InputError(
            f"{raster.name} has {count} bands and --bands names {len(spellings)}. Use - for one to leave out"
        )
    named = [(index, name) for index, name in enumerate(spellings or _spellings(raster), 1) if find_band(name)]
    bands = [find_band(name) or "" for _, name in named]
    if repeated := [band for band in bands if bands.count(band) > 1]:
        raise InputError(f"{raster.name} has more than one band that means {repeated[0]}. Name them with --bands")
    declared = _declared_in_file(raster, [index for index, _ in named])
    return [
        Layer(band, raster, index, entry, bool(numbered_band(name)))
        for band, (index, name), entry in zip(bands, named, declared, strict=True)
    ]


def _product_layers(
    name: str,
    urls: Sequence[str],
    open_file: Callable[[str], Raster],
    read: Callable[[str], bytes],
    declared: dict[str, Any],
) -> list[Layer]:
    """One file a band; the finest where a band comes at several resolutions."""
    for url in urls:
        if sentinel2.PRODUCT_METADATA.fullmatch(storage.name(url)):
            declared = sentinel2.from_product_metadata(read(url), url)
    found = products(urls)
    if len(found) > 1:
        raise InputError(f"{name} holds {len(found)} scenes. Name one, like {name}/{next(iter(found))}*")
    if not found and (red := declared.get("B04")):
        raise InputError(f"{name} has metadata (scale {red.scale:g}, offset {red.offset:g}) but no band files")
    if not found:
        raise InputError(f"{name} holds no files named by band, such as B04.tif. Name one scene")
    [(product, files)] = found.items()
    if _LANDSAT.search(product):
        raise InputError(
            f"{name} is Landsat, whose band numbers are not Sentinel-2's. Stack its bands and name them with --bands"
        )
    best: dict[str, BandFile] = {}
    for file in sorted(files, key=lambda file: (file.metres, file.url.lower().endswith(".jp2"))):
        first = best.setdefault(find_band(file.spelling) or "", file)
        if (
            first.metres == file.metres
            and storage.parent(first.url) != storage.parent(file.url)
            and "0m/" not in file.url
        ):
            raise InputError(f"{name} holds more than one scene: {first.url} and {file.url}. Name one folder")
    layers = []
    for band, file in best.items():
        raster = open_file(file.url)
        if raster.dataset.count != 1:
            raise InputError(
                f"{raster.name} is named like one band but holds {raster.dataset.count}. Give it as a source by itself"
            )
        entry = declared.get(band) or _declared_in_file(raster, [1])[0]
        layers.append(Layer(band, raster, 1, entry, bool(numbered_band(file.spelling))))
    return layers


def _folder_layers(url: str, options: ReadOptions) -> list[Layer]:
    folder = storage.parent(url) if url.endswith("*") else url
    urls = [file for file in storage.list_files(folder, options.roots) if file.startswith(url.removesuffix("*"))]

    def read(file: str) -> bytes:
        storage.check_inside(file, options.roots)
        return storage.read_bytes(file)

    declared: dict[str, Any] = {}
    for file in [file for file in urls if file.endswith(".json") and storage.parent(file) == folder][:8]:
        storage.check_inside(file, options.roots)
        if item := read_stac_item(file):
            declared = {band: entry for band, (_, _, _, entry) in _stac_bands(item).items()}
    return _product_layers(url, urls, lambda file: Raster(file, options), read, declared)


def _zip_layers(url: str, options: ReadOptions) -> list[Layer]:
    def in_archive(action: Callable[[zipfile.ZipFile], Any]) -> Any:
        def run() -> Any:
            with storage.filesystem(url).open(url, block_size=2**20) as file:
                try:
                    return action(zipfile.ZipFile(file))
                except zipfile.BadZipFile as error:
                    raise InputError(f"{url} is not a whole zip file: {error}") from None

        return storage.retried(url, run)

    members = [name for name in in_archive(zipfile.ZipFile.namelist) if ".." not in name.split("/")]
    if options.roots is not None and (
        masks := [name for name in members if name.lower().endswith((".msk", ".ovr", ".aux"))]
    ):
        raise InputError(f"{url} holds {masks[0]}, and a server opens no such file inside a zip")
    return _product_layers(
        url,
        members,
        lambda member: Raster(url, options, member),
        lambda member: in_archive(lambda z: z.read(member)),
        {},
    )


def _stac_bands(item: dict[str, Any]) -> dict[str, tuple[str, int, str, Declared | None]]:
    """Each band's href, index, spelling and units. Single-band assets come first, then finer ones, then GeoTIFFs."""
    assets = [
        (sentinel2.asset_bands(key, asset), asset)
        for key, asset in item["assets"].items()
        if re.search(r"\.(tiff?|jp2)(\?|$)", asset.get("href", ""), re.IGNORECASE)
    ]
    assets.sort(
        key=lambda e: (len(e[0]), "visual" in e[1].get("roles", ()), e[1].get("gsd", 0), ".jp2" in e[1]["href"])
    )
    bands: dict[str, tuple[str, int, str, Declared | None]] = {}
    for names, asset in assets:
        for position, name in enumerate(names):
            if band := find_band(name):
                bands.setdefault(band, (asset["href"], position + 1, name, sentinel2.from_stac(item, asset, position)))
    return bands


def _stac_layers(url: str, item: dict[str, Any], options: ReadOptions) -> list[Layer]:
    if "landsat" in str(item.get("properties", {}).get("platform", "")).lower():
        raise InputError(
            f"{url} is Landsat, whose bands are not Sentinel-2's. Stack its bands and name them with --bands"
        )
    folder, rasters, layers = storage.parent(url), {}, []
    for band, (href, index, spelling, declared) in _stac_bands(item).items():
        if href not in rasters:
            beside = f"{folder}/{storage.name(href.split('?')[0])}"
            if "://" not in href and not href.startswith("/"):
                scheme, _, path = folder.rpartition("://")
                location = scheme + "://" * bool(scheme) + posixpath.normpath(f"{path}/{href}")
            else:
                # A downloaded item still names the catalogue's copies.
                location = beside if storage.exists(beside) else href.removeprefix("file://")
            storage.check_inside(location, options.roots)
            rasters[href] = Raster(location, options)
        raster = rasters[href]
        layers.append(
            Layer(band, raster, index, declared or _declared_in_file(raster, [index])[0], bool(numbered_band(spelling)))
        )
    if not layers:
        raise InputError(f"{url} has no GeoTIFF or JPEG 2000 asset with named bands")
    return layers
