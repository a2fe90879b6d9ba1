"""A STAC item that describes a map and the files beside it."""

import posixpath
import re
from datetime import UTC, datetime
from typing import Any

from rasterio.warp import transform_bounds, transform_geom

from deo_ray import storage
from deo_ray.imagery.catalogue import read_stac_item, stem
from deo_ray.imagery.grid import Grid
from deo_ray.mapping.legend import Legend

MEDIA_TYPES = {
    "tif": "image/tiff; application=geotiff; profile=cloud-optimized",
    "tiff": "image/tiff; application=geotiff; profile=cloud-optimized",
    "png": "image/png",
    "gpkg": "application/geopackage+sqlite3",
    "geojson": "application/geo+json",
    "json": "application/geo+json",
}


def _acquired(source: str) -> datetime:
    """When the scene was taken, where its item or its name says so; otherwise now."""
    item = read_stac_item(source) if source.lower().endswith(".json") else None
    stated = (item or {}).get("properties", {}).get("datetime")
    stamp = re.search(r"(?<!\d)20\d\d[01]\d[0-3]\dT[0-2]\d[0-5]\d[0-5]\d", storage.name(source))
    try:
        return datetime.fromisoformat(stated or (stamp[0] + "Z" if stamp else ""))
    except ValueError:
        return datetime.now(UTC)


def stac_item(
    url: str, files: dict[str, str], grid: Grid, legend: Legend, provenance: dict[str, Any]
) -> dict[str, Any]:
    import pystac
    from pystac.extensions.classification import Classification, ClassificationExtension
    from pystac.extensions.projection import ProjectionExtension

    assert grid.crs is not None
    corners = [
        grid.placement @ xy for xy in ((0, 0), (0, grid.height), (grid.width, grid.height), (grid.width, 0), (0, 0))
    ]
    x, y = zip(*corners, strict=True)
    item = pystac.Item(
        stem(storage.name(files["map"])),
        transform_geom(grid.crs, "EPSG:4326", {"type": "Polygon", "coordinates": [corners]}),
        list(transform_bounds(grid.crs, "EPSG:4326", min(x), min(y), max(x), max(y))),
        _acquired(provenance["source"]),
        {"deo_ray:provenance": provenance},
    )
    epsg = grid.crs.to_epsg()
    ProjectionExtension.ext(item, add_if_missing=True).apply(
        code=f"EPSG:{epsg}" if epsg else None,
        wkt2=None if epsg else grid.crs.to_wkt(version="WKT2_2019"),
        shape=[grid.height, grid.width],
        transform=list(grid.placement)[:6],
    )
    for name, file in files.items():
        beside = file.split("/")[:3] == url.split("/")[:3] or not (storage.is_remote(file) or storage.is_remote(url))
        href = "./" + posixpath.relpath(file, storage.parent(url)) if beside else file
        roles = ["overview"] if name in ("preview", "cost_maps") else ["data"]
        item.add_asset(name, pystac.Asset(href, media_type=MEDIA_TYPES[file.rsplit(".")[-1].lower()], roles=roles))
    if not legend.multilabel:
        ClassificationExtension.ext(item.assets["map"], add_if_missing=True).classes = [
            Classification.create(
                value,
                name=re.sub(r"[^0-9A-Za-z_-]", "_", name),
                description=name,
                color_hint=bytes(colour).hex().upper(),
            )
            for value, name, colour in zip(legend.ids, legend.names, legend.colours, strict=True)
        ]
    return item.to_dict(include_self_link=False, transform_hrefs=False)
