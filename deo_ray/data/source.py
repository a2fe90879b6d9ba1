"""What is to be sharded, and how it is cut into samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
from rasterio.windows import Window

from deo_ray.bands import RGB, Units
from deo_ray.classes import UNLABELLED
from deo_ray.data.manifest import Task
from deo_ray.errors import InputError
from deo_ray.imagery.grid import Grid
from deo_ray.imagery.masks import Mask, MaskCoding
from deo_ray.imagery.opening import open_scene
from deo_ray.imagery.options import ReadOptions
from deo_ray.imagery.polygons import PolygonCoding, Polygons
from deo_ray.imagery.scene import Pixels, check_pair, useful_bands
from deo_ray.imagery.units import Encoding, to_counts

SHARP_SIZE = 384
READ_WIDTH = 4096  # pixels of a row of chips that are read at once


@dataclass(frozen=True)
class Item:
    """One scene and what is known about it."""

    key: str
    image: str
    split: str = "train"
    label: int | tuple[int, ...] | None = None
    labels: str | None = None  # a mask or a vector file
    after: str | None = None
    sharp: str | None = None  # a high-resolution photograph of the same ground
    size: int = 0  # bytes
    version: str = ""
    encoding: Encoding | None = None  # where it is already known
    chip_splits: tuple[str | None, ...] | None = None  # row by row, where splits are by area; None drops a chip


@dataclass
class Sample:
    key: str
    split: str
    pixels: Pixels
    label: int | tuple[int, ...] | None = None
    mask: np.ndarray | None = None
    after: np.ndarray | None = None
    sharp: np.ndarray | None = None
    resolution: float | None = None


@dataclass(frozen=True)
class Source:
    items: list[Item]
    task: Task | None = None
    classes: tuple[str, ...] = ()
    coding: MaskCoding | PolygonCoding | None = None
    reading: ReadOptions = field(default_factory=ReadOptions)
    size: int = 256  # of a chip
    resize: int | None = None  # pixels a side to which each chip is then resized
    resolution: float | None = None  # where a data set states it
    multilabel: bool = False
    background: str | None = None
    dataset: str | None = None
    split_by_area: bool = False
    labels_cover_image: bool = True  # False where one label file serves many scenes
    label_overlap: bool = False  # an edge chip keeps the labels that its neighbour has too
    read_arrays: Callable[[Item], Sample] | None = None  # for files that are not rasters


def chip_starts(length: int, size: int) -> list[int]:
    """The last chip is moved back to end at the edge, so that every chip of a large scene is whole."""
    return [min(start, max(0, length - size)) for start in range(0, length, size)]


def chip_windows(grid: Grid, size: int) -> list[Window]:
    return [
        Window(left, top, min(size, grid.width), min(size, grid.height))
        for top in chip_starts(grid.height, size)
        for left in chip_starts(grid.width, size)
    ]


def resized(values: np.ndarray, size: int, smooth: bool) -> np.ndarray:
    from PIL import Image

    if values.ndim == 3:
        return np.stack([resized(band, size, smooth) for band in values])
    method = Image.Resampling.BILINEAR if smooth else Image.Resampling.NEAREST
    return (
        np.asarray(Image.fromarray(values.astype(np.float32)).resize((size, size), method)).round().astype(values.dtype)
    )


def _resized_sample(sample: Sample, size: int) -> Sample:
    pixels = sample.pixels
    zoom = np.sqrt(pixels.valid.size) / size
    # A pixel that is blended with nodata is nodata.
    valid = resized(pixels.valid * np.uint8(255), size, smooth=True) == 255
    return replace(
        sample,
        pixels=replace(pixels, values=resized(pixels.values, size, smooth=True) * valid, valid=valid),
        mask=None
        if sample.mask is None
        else np.where(valid, resized(sample.mask, size, smooth=False), UNLABELLED).astype(np.uint8),
        resolution=sample.resolution and float(sample.resolution * zoom),
    )


def read_samples(source: Source, item: Item, chips: range | None) -> Iterator[Sample | None]:
    """The item's chips, or those numbered in `chips`. None stands for one that is dropped as empty."""
    samples = [source.read_arrays(item)] if source.read_arrays else _cut(source, item, chips)
    for sample in samples:
        if sample.mask is not None:
            sample.mask[~sample.pixels.valid] = UNLABELLED
        if not sample.pixels.valid.any() or (sample.mask is not None and sample.mask.min() == UNLABELLED):
            yield None
        else:
            yield _resized_sample(sample, source.resize) if source.resize else sample


def open_labels(source: Source, item: Item, grid: Grid) -> Mask | Polygons:
    assert item.labels is not None
    coding = source.coding
    labels = Polygons(item.labels, coding) if isinstance(coding, PolygonCoding) else Mask(item.labels, coding)
    if isinstance(labels, Mask) and source.reading.crs:
        # A mask that was drawn on the image shares its wrong CRS, and so its correction.
        with closing(labels), open_scene(item.image, replace(source.reading, crs=None)) as scene:
            is_shared = labels.raster.grid.crs == scene.grid.crs
        labels = Mask(item.labels, labels.coding, source.reading.crs if is_shared else None)
    labels.check_fits(grid, item.image, source.labels_cover_image)
    return labels


def _read_sharp(url: str) -> np.ndarray:
    with open_scene(url) as scene:
        # Large photographs are thinned as they are read, so memory stays small.
        grid = Grid(min(scene.grid.width, 4 * SHARP_SIZE), min(scene.grid.height, 4 * SHARP_SIZE))
        return resized(scene.read(bands=RGB, grid=grid).values, SHARP_SIZE, smooth=True)


def _cut(source: Source, item: Item, chips: range | None) -> Iterator[Sample]:
    with ExitStack() as stack:
        stands_alone = bool(source.dataset) and not (item.labels or item.after)
        scene = stack.enter_context(open_scene(item.image, replace(source.reading, skip_georeferencing=stands_alone)))
        grid, size = scene.grid, source.size
        scene.encoding = item.encoding or scene.encoding
        after = stack.enter_context(open_scene(item.after, source.reading.for_later_date())) if item.after else None
        if after:
            check_pair(scene, after)
        labels = stack.enter_context(closing(open_labels(source, item, grid))) if item.labels else None
        resolution = source.resolution if source.dataset else grid.resolution
        windows = chip_windows(grid, size)
        splits = item.chip_splits or [item.split] * len(windows)
        wanted = [(windows[n], split) for n in chips or range(len(windows)) if (split := splits[n])]
        for _, run in groupby(wanted, key=lambda entry: (entry[0].row_off, entry[0].col_off // READ_WIDTH)):
            row = list(run)
            first, last = row[0][0], row[-1][0]
            strip = Window(first.col_off, first.row_off, last.col_off + last.width - first.col_off, first.height)
            pixels = scene.read(strip)
            later = after.read(strip, pixels.bands, grid) if after else None
            for window, split in row:
                columns = np.s_[..., window.col_off - strip.col_off : window.col_off - strip.col_off + window.width]
                valid = pixels.valid[columns] & later.valid[columns] if later else pixels.valid[columns]
                mask = labels.read(grid, window) if labels else None
                if mask is not None and not source.label_overlap:
                    mask[: -window.row_off % size] = mask[:, : -window.col_off % size] = UNLABELLED
                yield Sample(
                    item.key if len(windows) == 1 else f"{item.key}_y{window.row_off}_x{window.col_off}",
                    split,
                    replace(pixels, values=pixels.values[columns], valid=valid),
                    item.label,
                    mask,
                    later.values[columns] if later else None,
                    _read_sharp(item.sharp) if item.sharp else None,
                    resolution,
                )


def array_pixels(name: str, stored: np.ndarray, bands: Sequence[str], units: Units, scale: float) -> Pixels:
    """An array (bands, h, w) from a data set that is not made of rasters."""
    if stored.ndim != 3 or len(stored) != len(bands):
        raise InputError(f"{name} has the shape {stored.shape}, not {len(bands)} bands of an image")
    kept = useful_bands(bands)
    stored = stored[[bands.index(band) for band in kept]]
    valid = np.isfinite(stored).all(0) & (stored.any(0) | (units is Units.DISPLAY))
    return Pixels(to_counts(stored, units, scale, 0) * valid, valid, kept, units)


def check_labels(name: str, labels: np.ndarray, classes: int, pixels: Pixels | None = None) -> np.ndarray:
    if pixels and labels.shape != pixels.valid.shape:
        raise InputError(f"the mask in {name} is {labels.shape} and its image is {pixels.valid.shape}")
    if (strays := labels[(labels < 0) | (labels >= classes)]).size:
        raise InputError(f"{name} holds the label {strays[0]}, outside the classes 0 to {classes - 1}")
    return labels.astype(np.uint8)
