"""Labels held as polygons: GeoJSON, GeoPackage or Shapefile, in any CRS."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from rasterio.features import rasterize
from rasterio.windows import Window
from rasterio.windows import transform as window_transform

from deo_ray import storage
from deo_ray.classes import UNLABELLED, fold, tidy
from deo_ray.errors import InputError
from deo_ray.imagery.grid import Grid, transformer

VECTOR_SUFFIXES = (".geojson", ".json", ".gpkg", ".shp")
CLASS_FIELDS = ("class", "class_name", "classname", "label", "category", "class_id")
_TELLING_NAME = re.compile("class|label|categor|cover|crop|landuse|lulc|type|code|^(lc|dn|value)$", re.IGNORECASE)


@dataclass(frozen=True)
class PolygonCoding:
    classes: tuple[str, ...]
    field: str | None  # None: every polygon is the last class
    background: bool  # ground outside the polygons is class 0, not unlabelled
    whole_image: bool = False  # the file labels all of its image, however few its polygons
    spellings: tuple[str, ...] = ()  # how the field writes each class, where not by its name
    unlabelled: tuple[str, ...] = ()  # values of the field that mark ground to leave out

    def describe_outside(self) -> str:
        if not self.background:
            return "unlabelled"
        return "background" if self.whole_image else "background near them, and unlabelled past a chip's width"

    @property
    def class_ids(self) -> tuple[int, ...]:
        """The field's own codes where a map can hold them, with 0 for a background that has none."""
        codes = ["0" if fold(spelling) == "background" else spelling for spelling in self.spellings]
        ids = [int(code) for code in codes if code.isdecimal() and int(code) < UNLABELLED]
        return tuple(ids if len(set(ids)) == len(self.classes) else range(len(self.classes)))


def _read_file(url: str) -> Any:
    from pyogrio import list_layers, raw
    from pyogrio.errors import DataLayerError, DataSourceError

    def read(path: Any) -> Any:
        if len(layers := [name for name, geometry in list_layers(path) if geometry]) > 1:
            raise InputError(
                f"{url} has {len(layers)} layers ({', '.join(layers)}). Save the labels in a file of their own"
            )
        return raw.read(path, layer=layers[0] if layers else None, force_2d=True)

    try:
        with storage.reading(url) as path:
            for suffix in (".shx", ".dbf", ".prj", ".cpg") if storage.is_remote(url) and url.endswith(".shp") else ():
                if storage.exists(url[:-4] + suffix):
                    path.with_suffix(suffix).write_bytes(storage.read_bytes(url[:-4] + suffix))
            return read(path)
    except (DataSourceError, DataLayerError, UnicodeDecodeError) as error:
        raise InputError(f"{url} is not a readable vector file in UTF-8: {error}") from None


@lru_cache(maxsize=2)
def _features(url: str, version: str) -> tuple[np.ndarray, str | None, dict[str, np.ndarray]]:
    import shapely

    meta, _, geometry, columns = _read_file(url)
    shapes = shapely.from_wkb(geometry, on_invalid="fix")
    present = ~(shapely.is_missing(shapes) | shapely.is_empty(shapes))
    if (flat := present & (shapely.get_dimensions(shapes) < 2)).any():
        raise InputError(f"{url} holds {flat.sum()} points or lines. Labels must be polygons: buffer them first")
    return (
        shapes[present],
        meta["crs"],
        {name: column[present] for name, column in zip(meta["fields"], columns, strict=True)},
    )


def _texts(url: str, column: np.ndarray, field: str) -> list[str]:
    texts = [
        tidy(str(int(v) if isinstance(v, float) and v.is_integer() else v)) if v is not None and v == v else ""
        for v in column.tolist()
    ]
    if "" in texts:
        raise InputError(f"{url}: polygon {texts.index('') + 1} has no value in the field {field!r}")
    return texts


class Polygons:
    def __init__(self, url: str, coding: PolygonCoding | None = None) -> None:
        self.url, self.coding = url, coding
        self._version = str(storage.list_files(url))
        self.shapes, self.crs, self.columns = _features(url, self._version)

    def close(self) -> None:
        """Nothing stays open."""

    def class_field(self, typed: str | None) -> str | None:
        by_lower = {name.lower(): name for name in self.columns}
        if typed and typed.lower() not in by_lower and len(self.shapes):
            raise InputError(f"{self.url} has no field {typed!r}; it has {', '.join(self.columns) or 'none'}")
        return next((by_lower[name] for name in ([typed.lower()] if typed else CLASS_FIELDS) if name in by_lower), None)

    def values(self, field: str | None) -> list[str]:
        name = self.class_field(field) if field else None
        return _texts(self.url, self.columns[name], name) if name else []

    def possible_classes(self) -> dict[str, list[str]]:
        """The values of each field that might hold classes: words in every polygon, or codes under a telling name."""
        return {
            name: [fold(str(value)) for value in column.tolist()]
            for name, column in self.columns.items()
            if (column.dtype.kind in "iuO" and _TELLING_NAME.search(name))
            or all(isinstance(value, str) and value[:1].isalpha() for value in column.tolist())
        }

    def check_fits(self, grid: Grid, image: str, must_cover: bool) -> None:
        if not grid.is_placed:
            raise InputError(f"{image} has no georeferencing, so the polygons of {self.url} cannot be placed on it")
        if len(self.shapes) and not self.crs:
            raise InputError(f"{self.url} has no CRS. Save it with one (a Shapefile needs its .prj)")

    def read(self, grid: Grid, window: Window) -> np.ndarray:
        """Class indices (h, w) on the image's grid."""
        import shapely

        assert self.coding is not None and grid.crs is not None
        shapes, indices, tree = _placed(self.url, self._version, self.coding, grid.crs.wkt)
        transform = window_transform(window, grid.placement)
        corners = [(0, 0), (window.width, 0), (window.width, window.height), (0, window.height)]
        footprint = shapely.Polygon([transform @ corner for corner in corners])
        # Ground with no polygon anywhere near may never have been looked at, so it is not taken for background.
        surveyed = self.coding.whole_image or tree.query(footprint, "dwithin", footprint.length / 4).size > 0
        labels = np.full(
            (window.height, window.width), 0 if self.coding.background and surveyed else UNLABELLED, np.uint8
        )
        near = np.sort(tree.query(footprint))
        near = near[np.argsort(-shapely.area(shapes[near]), kind="stable")]  # a small polygon shows over a large one
        if near.size:
            rasterize(zip(shapes[near], indices[near].tolist(), strict=True), out=labels, transform=transform)
        return labels


@lru_cache(maxsize=2)
def _placed(url: str, version: str, coding: PolygonCoding, wkt: str) -> tuple[np.ndarray, np.ndarray, Any]:
    import shapely

    file = Polygons(url)
    shapes = file.shapes
    if len(shapes):
        shapes = shapely.transform(shapes, transformer(file.crs, wkt).transform, interleaved=False)
        if not np.isfinite(shapely.total_bounds(shapes)).all():
            raise InputError(
                f"the coordinates of {url} cannot be {str(file.crs)[:40]}. "
                "GeoJSON with no crs member must be in degrees"
            )
    indices = np.full(len(shapes), len(coding.classes) - 1)
    if coding.field:
        index_of = {fold(name): index for index, name in enumerate(coding.spellings or coding.classes)}
        index_of |= dict.fromkeys(map(fold, coding.unlabelled), UNLABELLED)
        values = file.values(coding.field)
        if strays := sorted({value for value in values if fold(value) not in index_of}):
            raise InputError(f"{url} has the class {strays[0]!r}, outside the classes ({', '.join(coding.classes)})")
        indices = np.array([index_of[fold(value)] for value in values])
    return shapes, indices, shapely.STRtree(shapes)
