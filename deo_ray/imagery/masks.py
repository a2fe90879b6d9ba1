"""Labels held as rasters: ids, palette entries, colours or 0/255."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from deo_ray.classes import MAX_LABEL_CLASSES, UNLABELLED, check_names
from deo_ray.errors import InputError
from deo_ray.imagery.grid import Grid
from deo_ray.imagery.options import ReadOptions
from deo_ray.imagery.raster import Raster

COLOUR = 1 << 24  # marks a packed colour, so that it cannot be taken for an id
ABSENT = -(1 << 30)  # outside the mask, transparent or NaN


def colour_value(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOUR | red << 16 | green << 8 | blue


def show_value(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


@dataclass(frozen=True)
class MaskCoding:
    classes: tuple[str, ...]
    class_ids: tuple[int, ...]  # the values that maps give the classes
    index_of: dict[int, int]  # a mask's value: its class, or UNLABELLED
    threshold_colours: bool = False  # round each channel to 0 or 255 first

    def describe(self) -> str:
        meanings = (self.classes[i] if i != UNLABELLED else "unlabelled" for i in self.index_of.values())
        return ", ".join(f"{show_value(value)} = {name}" for value, name in zip(self.index_of, meanings, strict=True))


def simple_coding(classes: Sequence[str], values: Iterable[int], unlabelled: Iterable[int] = ()) -> MaskCoding:
    values = list(values)
    ids = values if all(0 <= value < UNLABELLED for value in values) else range(len(values))
    index_of = {value: index for index, value in enumerate(values)} | dict.fromkeys(unlabelled, UNLABELLED)
    return MaskCoding(tuple(classes), tuple(ids), index_of)


def _distinct(values: np.ndarray) -> np.ndarray:
    flat = values.ravel()
    return np.unique(flat[np.r_[True, flat[1:] != flat[:-1]]])  # masks are mostly runs


class Survey(NamedTuple):
    name: str
    values: set[int]
    nodata: int | None
    colours: dict[int, tuple[int, ...]]  # of its values, where it has a palette


class Mask:
    def __init__(self, url: str, coding: MaskCoding | None = None, crs: str | None = None) -> None:
        self.raster, self.coding = Raster(url, ReadOptions(crs=crs), overviews=False), coding  # they blend classes

    def close(self) -> None:
        self.raster.close()

    def check_fits(self, grid: Grid, image: str, must_cover: bool) -> None:
        own = self.raster.grid
        if (own.width, own.height) == (grid.width, grid.height):
            return
        if own.is_placed and grid.is_placed:
            thumbnail = grid.coarser(
                max(grid.width, grid.height) / 32,
                *(max(1, 32 * side // max(grid.width, grid.height)) for side in (grid.width, grid.height)),
            )
            covered = self.raster.read([1], thumbnail, thumbnail.whole)[1] if must_cover else None
            if self.raster.same_ground(grid) or covered is None or covered.all():
                return
        raise InputError(
            f"the mask {self.raster.name} is {own.width} x {own.height} pixels and does not cover "
            f"{image}, which is {grid.width} x {grid.height}"
        )

    def _values(self, grid: Grid, window: Window) -> np.ndarray:
        colours = self.raster.dataset.count >= 3
        stored, covered = self.raster.read([1, 2, 3] if colours else [1], grid, window)
        if stored.dtype.kind == "f":
            stored = np.where(np.abs(stored) < COLOUR, stored, ABSENT)
            if (stored != np.rint(stored)).any():
                raise InputError(
                    f"the mask {self.raster.name} holds fractions, not classes. Was it resampled smoothly?"
                )
        if colours and self.coding and self.coding.threshold_colours:
            stored = (stored >= 128) * 255
        values = stored.astype(np.int32)
        if colours:
            red, green, blue = values
            values = np.where((red == green) & (red == blue), red, COLOUR | red << 16 | green << 8 | blue)[None]
        return values[0] if covered is None else np.where(covered, values[0], ABSENT)

    def survey(self) -> Survey:
        grid, found = self.raster.grid, set()
        for window in grid.blocks(1024, 4096):
            found |= set(_distinct(self._values(grid, window)).tolist()) - {ABSENT}
            if len(found) > MAX_LABEL_CLASSES + 1:
                raise InputError(
                    f"the mask {self.raster.name} holds over {MAX_LABEL_CLASSES} different values. "
                    "Is it an image, or was it saved as JPEG?"
                )
        dataset = self.raster.dataset
        palette = dataset.colormap(1) if dataset.colorinterp[0] is ColorInterp.palette else {}
        colours = {value: palette[value][:3] for value in found if value in palette}
        return Survey(self.raster.name, found, int(dataset.nodata) if dataset.nodata in found else None, colours)

    def read(self, grid: Grid, window: Window) -> np.ndarray:
        """Class indices (h, w) on the image's grid."""
        assert self.coding is not None
        values = self._values(grid, window)
        index_of = self.coding.index_of | {ABSENT: UNLABELLED}
        present = _distinct(values)
        if strays := [show_value(value) for value in present.tolist() if value not in index_of]:
            raise InputError(
                f"the mask {self.raster.name} holds {', '.join(strays[:5])}, "
                f"outside the classes ({self.coding.describe()[:300]})"
            )
        return np.array([index_of[value] for value in present.tolist()], np.uint8)[np.searchsorted(present, values)]


def _typed_value(text: str) -> int:
    try:
        return colour_value(*bytes.fromhex(text[1:])) if text.startswith("#") else int(text)
    except (ValueError, TypeError):
        raise InputError(f"in --classes, {text!r} is neither a whole number nor a colour such as #ff0000") from None


def decide_coding(found: set[int], nodata: set[int], typed: Sequence[str] | None) -> MaskCoding:
    """What mask values mean. typed: names in the order of their ids, or value=name entries ("-" is unlabelled)."""
    has_colours = max(found, default=0) >= COLOUR
    unlabelled = nodata | {value for value in found if value < 0 or (value == 255 and not has_colours)}
    if typed and all("=" in entry for entry in typed):
        pairs = [(_typed_value(value.strip()), name.strip()) for value, name in (e.split("=", 1) for e in typed)]
        if len(dict(pairs)) < len(pairs):
            raise InputError("--classes gives one value two names")
        named = {value: name for value, name in pairs if name != "-"}
        unlabelled = (unlabelled | set(dict(pairs))) - set(named)
        return simple_coding(check_names(list(named.values())), named, unlabelled)
    names = check_names(typed) if typed else None
    # With one other value, 0 is background even where it is tagged as nodata: one class alone cannot be learned.
    if len(found) == 2 and min(found) == 0 and len(names or "ab") <= 2:
        names = ["background", *(names or ["foreground"])][-2:]
        return simple_coding(names, sorted(found))
    values = sorted(found - unlabelled)
    if 255 in unlabelled - nodata and len(values) > 1 and min(np.diff([*values, 255])) > 30:
        raise InputError(
            f"the masks hold the grey levels {[*values, 255]}, so 255 could be a class or unlabelled. "
            f"Say which, as in --classes '0=background,{values[-1]}=road,255=-'"
        )
    if names is None:
        if len(values) < 2:
            raise InputError(
                f"the masks hold only {[show_value(v) for v in sorted(found)]}: training needs two classes"
            )
        return simple_coding([f"class {show_value(value)}" for value in values], values, unlabelled)
    if has_colours or any("=" in name for name in names):
        raise InputError(f"give each class its value, as in --classes '{show_value(max(found))}=roof,0=background'")
    first = int(0 not in values and (0 in unlabelled or len(names) in values))
    if 0 not in found and not first and not re.match("(?i)background|no.?data|unlabel|unknown|none", names[0]):
        raise InputError(
            f"the masks hold {values} and no 0, so {names[0]!r} could be 0 or 1. "
            f"Give each class its value, as in --classes '1={names[0]},...'"
        )
    if first and 0 in unlabelled and len(names) == max(values, default=0) + 1:
        first = 0  # there is a name for 0 too
    ids = range(first, first + len(names))
    return simple_coding(names, ids, unlabelled - set(ids))
