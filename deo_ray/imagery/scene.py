"""A scene: named bands in known units on one grid, with a mask of the pixels that hold data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from rasterio.windows import Window

from deo_ray.bands import MULTISPECTRAL, SCENE_CLASSES, Units
from deo_ray.errors import InputError
from deo_ray.imagery.grid import Grid
from deo_ray.imagery.options import ReadOptions
from deo_ray.imagery.raster import Raster
from deo_ray.imagery.units import Declared, Encoding, decide_encoding, to_counts

CLOUDY_SCENE_CLASSES = (0, 1, 3, 8, 9, 10)  # no data, defective, cloud shadow, two kinds of cloud, cirrus
SAMPLE_SIDE, SAMPLE_PIXELS = 128, 512
MAX_SIDE = 1_000_000


@dataclass
class Pixels:
    values: np.ndarray  # (bands, h, w) counts; 0 where not valid
    valid: np.ndarray  # (h, w)
    bands: tuple[str, ...]
    units: Units


@dataclass(frozen=True)
class Layer:
    band: str
    raster: Raster
    index: int = 1
    declared: Declared | None = None
    numbered: bool = False  # named by its Sentinel-2 number, not by a colour


def useful_bands(available: Sequence[str]) -> tuple[str, ...]:
    """DEO's ten where all are there; otherwise every band, DEO's first."""
    known = tuple(band for band in MULTISPECTRAL if band in available)
    others = (band for band in available if band not in known and band != SCENE_CLASSES)
    return known if known == MULTISPECTRAL else (*known, *others)


class Scene:
    def __init__(self, name: str, layers: Sequence[Layer], options: ReadOptions) -> None:
        self.name, self.options = name, options
        self.layers = {layer.band: layer for layer in layers}
        self.bands = useful_bands(list(self.layers))
        if not self.bands:
            raise InputError(f"{name} has no band of imagery")
        if options.mask_clouds and SCENE_CLASSES not in self.layers:
            raise InputError(f"{name} has no scene classification (SCL) band, which --mask-clouds needs")
        self._whole: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def __enter__(self) -> "Scene":
        return self

    def __exit__(self, *_: Any) -> None:
        for layer in self.layers.values():
            layer.raster.close()

    @cached_property
    def rasters(self) -> list[Raster]:
        return list(dict.fromkeys(self.layers[band].raster for band in self.bands))

    @cached_property
    def grid(self) -> Grid:
        """The grid of the finest band."""
        grid = max((raster.grid for raster in self.rasters), key=lambda grid: grid.width)
        if max(grid.width, grid.height) > MAX_SIDE:
            raise InputError(f"{self.name} is {grid.width} x {grid.height} pixels; the limit is {MAX_SIDE:,} a side")
        return grid

    @property
    def units(self) -> Units:
        return self.encoding.units

    @cached_property
    def encoding(self) -> Encoding:
        layers = [self.layers[band] for band in self.bands]
        dataset = layers[0].raster.dataset
        bits = dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS") if dataset.dtypes[0] == "uint16" else None
        declared, numbered = [layer.declared for layer in layers], any(layer.numbered for layer in layers)
        # An 8-bit file that declares nothing is a photograph or is refused, whatever it holds.
        is_plain = dataset.dtypes[0] == "uint8" and not (any(declared) or self.options.scale or self.options.offset)
        sample = np.empty((len(layers), 0), np.uint8) if is_plain else self._sample()
        return decide_encoding(self.name, self.bands, declared, sample, numbered, bits and int(bits), self.options)

    def _sample(self) -> np.ndarray:
        """Valid stored values from all over the scene, (bands, pixels), at a cost that does not grow with it."""
        grid, found = self.grid, []
        if max(grid.width, grid.height) <= 4 * SAMPLE_SIDE:
            windows = [grid.whole]
        elif self.rasters[0].dataset.driver == "JP2OpenJPEG" and self.options.roots is None:
            # Any window of JPEG 2000 costs a whole tile, while its coarse levels are nearly free.
            factor = max(grid.width, grid.height) / SAMPLE_SIDE
            grid = Grid(max(1, round(grid.width / factor)), max(1, round(grid.height / factor)))
            windows = [grid.whole]
        else:
            # A golden-ratio sequence covers the scene evenly however early it is cut short.
            spots = (0.5 + np.arange(256)[:, None] * [0.7548776662, 0.5698402910]) % 1
            width, height = min(SAMPLE_SIDE, grid.width), min(SAMPLE_SIDE, grid.height)
            windows = [
                Window(int(x * (grid.width // width)) * width, int(y * (grid.height // height)) * height, width, height)
                for x, y in spots
            ]
        for window in windows:
            values, covered, some_empty = stored = self._stored(self.bands, grid, window)
            if grid is self.grid and len(windows) == 1:
                self._whole = stored  # a chip is about to be read whole
            places = np.flatnonzero(filled if (filled := covered & ~some_empty).any() else covered)
            if places.size:
                places = places[:: -(-places.size // SAMPLE_PIXELS) | 1]
                found.append(values.reshape(len(values), -1)[:, places])
            if len(found) == 6:
                break
        return np.concatenate(found, axis=1) if found else values[:, 0, :0]

    def _stored(self, bands: Sequence[str], grid: Grid, window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each band's stored values, where the files have data, and where some band is zero or nodata."""
        shape = (window.height, window.width)
        values: list[np.ndarray] = []
        covered, all_nodata, some_empty = np.ones(shape, bool), np.ones(shape, bool), np.zeros(shape, bool)
        for raster, layers in groupby((self.layers[band] for band in bands), key=lambda layer: layer.raster):
            stored, inside = raster.read([layer.index for layer in layers], grid, window)
            values.append(stored)
            if inside is not None:
                covered &= inside
            if stored.dtype.kind == "f":
                covered &= np.isfinite(stored).all(0)
            elif stored.dtype != np.uint8:
                some_empty |= ~stored.all(0)
            if (nodata := raster.dataset.nodata) is None:
                all_nodata[:] = False
            else:
                is_nodata = stored == (stored.dtype.type(nodata) if stored.dtype.kind == "f" else int(nodata))
                all_nodata &= is_nodata.all(0)
                some_empty |= is_nodata.any(0)
            if stored.dtype.kind == "f":
                some_empty |= ~stored.any(0)
        return np.concatenate(values) if len(values) > 1 else values[0], covered & ~all_nodata, some_empty

    def read(
        self, window: Window | None = None, bands: Sequence[str] | None = None, grid: Grid | None = None
    ) -> Pixels:
        """A window of the scene's own grid, or of another grid onto which the scene is warped."""
        encoding, bands, grid = self.encoding, tuple(bands or self.bands), grid or self.grid
        window = window or grid.whole
        if missing := [band for band in bands if band not in self.bands]:
            raise InputError(f"{self.name} lacks {', '.join(missing)}; it has {', '.join(self.bands)}")
        whole, self._whole = self._whole, None
        if whole is None or (bands, window) != (self.bands, self.grid.whole) or grid is not self.grid:
            whole = self._stored(bands, grid, window)
        stored, valid, some_empty = whole
        # In a photograph a zero in one band is a colour. In Sentinel-2 it is nodata, tagged or not.
        if encoding.units is Units.REFLECTANCE:
            valid &= ~some_empty
        if self.options.mask_clouds:
            layer = self.layers[SCENE_CLASSES]
            valid &= ~np.isin(layer.raster.read([layer.index], grid, window)[0][0], CLOUDY_SCENE_CLASSES)
        conversions = [(encoding.scales[at], encoding.offsets[at]) for at in map(self.bands.index, bands)]
        if len(set(conversions)) == 1:
            values = to_counts(stored, encoding.units, *conversions[0])
        else:
            values = np.stack(
                [to_counts(raw, encoding.units, *own) for raw, own in zip(stored, conversions, strict=True)]
            )
        if not valid.all():
            values *= valid
        return Pixels(values, valid, bands, encoding.units)


def check_pair(before: Scene, after: Scene) -> None:
    """Refuse two dates that cannot be put on one grid in the same units."""
    first, second = before.grid, after.grid
    if not (first.is_placed and second.is_placed) and (first.width, first.height) != (second.width, second.height):
        raise InputError(f"{after.name} and {before.name} differ in size, and have no georeferencing to align them by")
    if before.units is not after.units:
        raise InputError(f"{before.name} is {before.units} and {after.name} is {after.units}: a pair needs one kind")
