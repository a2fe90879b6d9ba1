"""model.json: what a model is, what it takes and what it gives. All preprocessing is read from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from deo_ray import bands as B
from deo_ray.bands import Units
from deo_ray.errors import InputError

FORMAT_VERSION = 1
Kind = Literal["backbone", "classify", "segment", "change", "cafe"]


def constant(values: Sequence[float], like: Tensor) -> Tensor:
    """One value a band, shaped (bands, 1, 1), sent to like's device without waiting for it."""
    return torch.tensor(values).view(-1, 1, 1).to(like.device, non_blocking=True)


def select_bands(values: Tensor, stored: Sequence[str], wanted: Sequence[str]) -> Tensor:
    """values: (batch, stored, H, W). A panchromatic band stands in for red, green and blue."""
    if tuple(stored) == tuple(wanted):
        return values
    return torch.stack([values[:, stored.index(b if b in stored else B.PANCHROMATIC)] for b in wanted], dim=1)


def to_display(rgb: Tensor, units: Units) -> Tensor:
    """Counts as the brightness of a photograph, from 0 to 1."""
    return (rgb / (B.TRUE_COLOUR_WHITE if units is Units.REFLECTANCE else units.full_scale)).clamp_(0, 1)


@dataclass(frozen=True)
class InputProfile:
    """One kind of imagery that a model takes. Statistics are counts for reflectance, and 0 to 1 for display."""

    bands: tuple[str, ...]
    units: Units
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # What it takes besides, or instead of, its own units: reflectance can be drawn as a true-colour photograph.
    accepts: tuple[Units, ...] = ()

    def only_for(self, units: Units) -> "InputProfile":
        return replace(self, accepts=(units,))

    def stored_bands(self, available: Sequence[str]) -> tuple[str, ...]:
        """The bands to read."""
        grey = self.bands == B.RGB and B.PANCHROMATIC in available and not set(B.RGB) <= set(available)
        return (B.PANCHROMATIC,) if grey else self.bands

    def mismatch(self, available: Sequence[str], units: Units) -> str | None:
        if missing := [band for band in self.stored_bands(available) if band not in available]:
            return f"it lacks {', '.join(missing)}; the model needs {', '.join(self.bands)}"
        if units not in (accepted := self.accepts or (self.units,)):
            return (
                f"its units are {units} and the model was trained on {accepted[0]}. "
                "If the units were misread, set them with --units and --scale"
            )
        return None

    def standardise(self, values: Tensor) -> Tensor:
        return (values - constant(self.mean, values)).div_(constant(self.std, values))

    def normalise(self, values: Tensor, valid: Tensor, bands: Sequence[str], units: Units) -> Tensor:
        """Counts (batch, bands, H, W) and their mask (batch, H, W) as model input. Masked pixels become the mean."""
        if problem := self.mismatch(bands, units):
            raise InputError(f"the model cannot take this imagery: {problem}")
        x = select_bands(values.float(), bands, self.bands)
        x = self.standardise(to_display(x, units) if self.units is Units.DISPLAY else x)
        return x.masked_fill_(~valid[:, None], 0)


MULTISPECTRAL = InputProfile(B.MULTISPECTRAL, Units.REFLECTANCE, B.SENTINEL2_MEAN, B.SENTINEL2_STD)
SENTINEL2_RGB = InputProfile(B.RGB, Units.REFLECTANCE, B.SENTINEL2_MEAN[:3], B.SENTINEL2_STD[:3])
AERIAL = InputProfile(B.RGB, Units.DISPLAY, B.AERIAL_MEAN, B.AERIAL_STD)
OPTICAL = InputProfile(B.RGB, Units.DISPLAY, B.AERIAL_MEAN, B.AERIAL_STD, accepts=tuple(Units))
IMAGENET = InputProfile(B.RGB, Units.DISPLAY, B.IMAGENET_MEAN, B.IMAGENET_STD, accepts=tuple(Units))
PHOTOGRAPH = InputProfile(B.RGB, Units.DISPLAY, (0, 0, 0), (1, 1, 1), accepts=tuple(Units))  # from 0 to 1


@dataclass
class ModelCard:
    kind: Kind
    architecture: dict[str, Any]
    inputs: list[InputProfile]  # the first that fits is used
    tile: int  # pixels a side that the model was trained on
    resolution: float | None = None  # metres a pixel; None takes any
    classes: list[str] = field(default_factory=list)
    class_ids: list[int] = field(default_factory=list)  # the value that a map gives each class
    multilabel: bool = False
    provenance: dict[str, Any] = field(default_factory=dict)
    weights_sha256: str = ""
    format_version: int = FORMAT_VERSION

    def input_for(self, bands: Sequence[str], units: Units, name: str) -> InputProfile:
        problems = [profile.mismatch(bands, units) for profile in self.inputs]
        if None not in problems:
            raise InputError(f"the model cannot take {name}: {problems[-1]}")
        return self.inputs[problems.index(None)]
