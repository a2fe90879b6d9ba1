"""From the numbers that a file stores to counts in known units, with the checks that catch a wrong guess."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deo_ray.bands import PANCHROMATIC, RGB, Units
from deo_ray.errors import InputError
from deo_ray.imagery.options import ReadOptions

GUESSED = "the data type and values"
COUNT = 1e-4  # the reflectance of one Sentinel-2 count
# Water dips a little below zero after atmospheric correction; an offset taken twice goes much further.
NEGATIVE_REFLECTANCE, NEGATIVE_SHARE = -0.02, 0.2


@dataclass(frozen=True)
class Declared:
    """What metadata says of one band: stored value x scale + offset is reflectance."""

    scale: float
    offset: float
    source: str
    counts_only: bool = False  # it comes from a product's name, which a file of floats may have outlived


@dataclass(frozen=True)
class Encoding:
    units: Units
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    source: str

    def describe(self) -> str:
        return f"{self.units}: value x {self.scales[0]:.6g} {self.offsets[0]:+.6g}, from {self.source}"


def to_counts(raw: np.ndarray, units: Units, scale: float, offset: float) -> np.ndarray:
    """Stored values as uint16 reflectance counts or uint8 brightness. raw may be overwritten."""
    gain, shift = scale * units.full_scale, offset * units.full_scale
    if raw.dtype == units.dtype and abs(gain - 1) < 1e-6 and shift <= 0:
        if shift := round(-shift):
            np.maximum(raw, shift, out=raw)
            raw -= shift
        return raw
    with np.errstate(over="ignore", invalid="ignore"):
        counts = np.nan_to_num(np.rint(raw * np.float32(gain) + np.float32(shift)), copy=False)
    return counts.clip(0, np.iinfo(units.dtype).max, out=counts).astype(units.dtype)


def _ask(name: str, problem: str) -> InputError:
    return InputError(
        f"{name} {problem}. Give --scale, which takes a stored value to the range 0 to 1, and --units: "
        "for example --units reflectance --scale 0.0001, or --units display --scale 0.000488 for an 11-bit photograph"
    )


def _guess(
    name: str, sample: np.ndarray, photographic: bool, numbered: bool, bits: int | None, units: Units | None
) -> tuple[Units, float]:
    """The units and scale of a file that declares none, where its type and values leave only one reading."""
    if sample.dtype == np.uint8:
        if not photographic or units is Units.REFLECTANCE:
            raise _ask(name, "holds 8-bit values, and nothing says what reflectance they stand for")
        return Units.DISPLAY, 1 / 255
    lit = sample[sample > 0]
    middle, high = np.percentile(lit, [50, 99]) if lit.size else (0.5, 0.5)
    fractions = sample.dtype.kind == "f" and high <= 2
    if units is Units.REFLECTANCE or (units is None and (numbered or not photographic)):
        if sample.dtype.kind == "f" and 2 < high <= 255:
            raise _ask(name, f"holds floats up to {high:.4g}, which are neither reflectance nor its counts")
        return Units.REFLECTANCE, 1 if fractions else COUNT
    if fractions:
        if units is None and middle < 0.15:
            raise InputError(
                f"{name} holds dark floats (median {middle:.2g}), which could be reflectance or a photograph. "
                "Say which with --units reflectance or --units display"
            )
        return Units.DISPLAY, 1
    if bits and sample.dtype.kind != "f":
        return Units.DISPLAY, 1 / (2**bits - 1)
    if lit.size and high <= 255:
        return Units.DISPLAY, 1 / 255
    if sample.dtype == np.uint16 and (not lit.size or middle > 12_000 or high > 20_000 or not (lit % 257).any()):
        return Units.DISPLAY, 1 / 65_535
    raise _ask(name, f"holds values up to {high:.0f}, which could be reflectance counts or a photograph")


def decide_encoding(
    name: str,
    bands: Sequence[str],
    declared: Sequence[Declared | None],
    sample: np.ndarray,
    numbered: bool,
    bits: int | None,
    options: ReadOptions,
) -> Encoding:
    """sample: (bands, pixels) of valid stored values. numbered: the bands were named by their Sentinel-2 numbers."""
    photographic = set(bands) <= {*RGB, "B08", PANCHROMATIC}
    known = [entry for entry in declared if entry]
    not_counts = sample.dtype == np.uint8 or (sample.dtype.kind == "f" and (not sample.size or np.median(sample) <= 2))
    if known and known[0].counts_only and not_counts:
        known = []
    if known and len(known) < len(declared):
        raise _ask(name, "declares a scale for some bands and not for others")
    if known:
        scales, offsets, source = [d.scale for d in known], [d.offset for d in known], known[0].source
        full_range = sample.dtype.kind == "u" and abs(scales[0] * np.iinfo(sample.dtype).max - 1) < 1e-3
        units = options.units or (Units.DISPLAY if photographic and full_range and not numbered else Units.REFLECTANCE)
    elif options.scale:
        is_photograph = photographic and not numbered and options.scale != COUNT
        units = options.units or (Units.DISPLAY if is_photograph else Units.REFLECTANCE)
        scales, offsets, source = [], [0.0] * len(bands), ""
    else:
        units, scale = _guess(name, sample, photographic, numbered, bits, options.units)
        scales, offsets, source = [scale] * len(bands), [0.0] * len(bands), GUESSED
    if options.scale:
        scales, source = [options.scale] * len(bands), "the user"
    if options.offset is not None:
        # Nobody means an offset of a thousand reflectances: that one is in counts.
        offsets = [options.offset * (COUNT if abs(options.offset) > 1 else 1)] * len(bands)
        source = "the user"
    encoding = Encoding(units, tuple(scales), tuple(offsets), source)
    if sample.size:
        _check(name, encoding, bands, sample, offset_known=bool(known) or options.offset is not None)
    return encoding


def _check(name: str, encoding: Encoding, bands: Sequence[str], sample: np.ndarray, offset_known: bool) -> None:
    count = sample.shape[1]
    ranks = [int(count * share) for share in (0.001, NEGATIVE_SHARE, 0.5)]
    quantiles = np.sort(sample.astype(np.float32), axis=1)[:, ranks].T * np.array(encoding.scales) + encoding.offsets
    darkest, low, middle = quantiles
    if middle.max() > (1.6 if encoding.units is Units.REFLECTANCE else 1.05):
        raise _ask(name, f"cannot be {encoding.describe()}: its median would be {middle.max():.4g}")
    if low.min() < NEGATIVE_REFLECTANCE:
        cause = (
            "The offset was probably removed from the pixels already: if so, give --offset 0"
            if min(encoding.offsets) < 0
            else "A fill value may lack its nodata tag, or the values may be standardised already"
        )
        raise InputError(
            f"{name} cannot be {encoding.describe()}: over {NEGATIVE_SHARE:.0%} of {bands[low.argmin()]} "
            f"would be negative. {cause}"
        )
    if encoding.units is not Units.REFLECTANCE:
        return
    if 0 < middle.max() < 0.003 and encoding.source != "the user":
        raise _ask(name, f"cannot be {encoding.describe()}: its median would be only {middle.max():.2g}")
    # Land nearly always has something darker than 0.1 in some band. Cloud does not, but its spectrum is flat.
    if not offset_known and 0.095 <= darkest.min() < 0.16 and middle.max() > 1.25 * middle.min():
        raise InputError(
            f"{name} has no value under {darkest.min():.3f} reflectance and no metadata, so it may hold the 1000-count "
            "offset that Sentinel-2 has had since baseline 04.00. Give --offset -0.1 if it does, or --offset 0 if not"
        )
