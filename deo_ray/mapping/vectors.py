"""A finished map as polygons, traced in strips and joined across them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import shapely
from affine import Affine
from rasterio.features import rasterize, shapes
from rasterio.transform import GCPTransformer

from deo_ray.classes import fold
from deo_ray.errors import StorageError
from deo_ray.imagery.grid import Grid
from deo_ray.mapping.hectares import SQUARE_METRES, Hectares
from deo_ray.mapping.legend import Legend

DRIVERS = {".gpkg": "GPKG", ".geojson": "GeoJSON", ".json": "GeoJSON"}
# What lies between the things of interest would be one polygon the size of the scene.
UNTRACED = ("background", "unchanged")
STRIP_PIXELS = 2**21
Traced = tuple[np.ndarray, np.ndarray]  # polygons in pixel coordinates, and their values


def is_traced(name: str) -> bool:
    return fold(name) not in UNTRACED


def _trace_strip(values: np.ndarray, wanted: list[int], top: int) -> Traced:
    rings, polygon_ends, found = [], [0], []
    for geometry, value in shapes(values, np.isin(values, wanted), transform=Affine.translation(0, top)):
        rings += geometry["coordinates"]
        polygon_ends.append(len(rings))
        found.append(value)
    if not rings:
        return np.empty(0, object), np.empty(0, int)
    points = np.array([point for ring in rings for point in ring], float)
    offsets = (np.cumsum([0, *map(len, rings)]), np.array(polygon_ends))
    return shapely.from_ragged_array(shapely.GeometryType.POLYGON, points, offsets), np.array(found, int)


def _owners(polygons: np.ndarray, which: np.ndarray, row: int, width: int) -> np.ndarray:
    """For each pixel of a row, which of these polygons covers it, or -1."""
    owners = np.full((1, width), -1, np.int32)
    if len(which):
        pieces = shapely.clip_by_rect(polygons[which], -1, row + 0.25, width + 1, row + 0.75)
        rasterize(zip(pieces, which.tolist(), strict=True), out=owners, transform=Affine.translation(0, row))
    return owners[0]


def trace(file: Any, band: int, wanted: list[int], strip_pixels: int = STRIP_PIXELS) -> Iterator[Traced]:
    """Each connected region once. Only those that reach the bottom of the current strip are held."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    held: list[tuple[int, list[Any]]] = []  # a region's value and its pieces so far
    above = np.full(file.width, -1)  # the held region of each pixel in the last row
    for window in Grid(file.width, file.height).blocks(max(1, strip_pixels // file.width), file.width):
        top, bottom = window.row_off, window.row_off + window.height
        polygons, values = _trace_strip(file.read(band, window=window), wanted, top)
        bounds = shapely.bounds(polygons).reshape(-1, 4)
        at_top, at_bottom = (bounds[:, 1] == top) & (top > 0), (bounds[:, 3] == bottom) & (bottom < file.height)
        yield polygons[~at_top & ~at_bottom], values[~at_top & ~at_bottom]
        below = _owners(polygons, np.flatnonzero(at_top), top, file.width)
        both = (above >= 0) & (below >= 0)
        both[both] = np.array([value for value, _ in held], int)[above[both]] == values[below[both]]
        nodes = len(held) + len(polygons)
        region_of = connected_components(
            coo_array((np.ones(both.sum()), (above[both], len(held) + below[both])), (nodes + 1,) * 2)
        )[1]
        pieces, value_of = defaultdict[int, list[Any]](list), {}
        new = [(len(held) + n, (values[n], [polygons[n]])) for n in np.flatnonzero(at_top | at_bottom)]
        for node, (value, own) in [*enumerate(held), *new]:
            pieces[region_of[node]] += own
            value_of[region_of[node]] = value
        region_of = region_of[len(held) :]
        still_open = np.unique(region_of[np.flatnonzero(at_bottom)])
        closed = sorted(pieces.keys() - set(still_open))
        joined = [shapely.union_all(pieces[r]).simplify(0) if len(pieces[r]) > 1 else pieces[r][0] for r in closed]
        yield np.array(joined, object), np.array([value_of[region] for region in closed], int)
        held = [(value_of[region], pieces[region]) for region in still_open]
        last = _owners(polygons, np.flatnonzero(at_bottom), bottom - 1, file.width)
        above = np.where(last >= 0, np.searchsorted(still_open, region_of[last]), -1)


def _hectares(polygons: np.ndarray, grid: Grid, areas: Hectares) -> np.ndarray:
    if areas.constant is not None or not areas.known or not len(polygons):
        return shapely.area(polygons) * (areas.constant or np.nan)
    from pyproj import Geod

    ellipsoid = Geod(ellps="WGS84")
    placed = shapely.orient_polygons(shapely.transform(shapely.segmentize(polygons, 1), grid.lonlat, interleaved=False))
    return np.array([abs(ellipsoid.geometry_area_perimeter(polygon)[0]) for polygon in placed]) / SQUARE_METRES


def write_vectors(raster: Path, grid: Grid, legend: Legend, path: Path) -> None:
    """GeoPackage in the map's CRS, or GeoJSON in longitude and latitude. A plain picture's are in pixels."""
    import pyarrow as pa
    from pyogrio.errors import DataLayerError, DataSourceError
    from pyogrio.raw import write_arrow

    schema = pa.schema(
        {"class": pa.string(), "class_id": pa.int32(), "hectares": pa.float64(), "geometry": pa.binary()}
    )
    traced = {value: name for value, name in zip(legend.ids, legend.names, strict=True) if is_traced(name)}
    areas, driver = Hectares(grid), DRIVERS[path.suffix.lower()]

    def place(x: np.ndarray, y: np.ndarray) -> Any:
        if not grid.gcps:
            return grid.transform @ (x, y)
        with GCPTransformer(list(grid.gcps)) as by_points:
            return by_points.xy(y, x, offset="ul")

    def batches(file: Any) -> Iterator[Any]:
        for band in file.indexes:
            for polygons, values in trace(file, band, [1] if legend.multilabel else list(traced)):
                ids = [legend.ids[band - 1]] * len(values) if legend.multilabel else values.tolist()
                if ids:
                    names = [legend.names[legend.ids.index(value)] for value in ids]
                    placed = shapely.to_wkb(shapely.transform(polygons, place, interleaved=False))
                    yield pa.record_batch([names, ids, _hectares(polygons, grid, areas), placed], schema=schema)

    layer_options = {"RFC7946": "YES", "COORDINATE_PRECISION": "9"} if driver == "GeoJSON" and grid.is_on_earth else {}
    try:
        with rasterio.open(raster) as file:
            write_arrow(
                pa.RecordBatchReader.from_batches(schema, batches(file)),
                str(path),
                layer="map",
                driver=driver,
                geometry_name="geometry",
                geometry_type="Polygon",
                crs=grid.crs.wkt if grid.crs is not None and grid.is_placed else None,
                layer_options=layer_options,
            )
    except (DataLayerError, DataSourceError) as error:
        raise StorageError(f"cannot write {path.name}: {error}") from error
