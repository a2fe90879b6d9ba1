"""DEO's global and local views, made from integer chips in batches on the training device."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deo_ray import bands as B
from deo_ray.errors import InputError
from deo_ray.models.card import MULTISPECTRAL, OPTICAL, PHOTOGRAPH, constant, to_display
from deo_ray.recipes import colour
from deo_ray.recipes.base import Batch, full_precision, on_device
from deo_ray.recipes.crops import DRAWS, draw_boxes, resized_crops

GLOBAL_VIEWS = 2
COLOUR_DRAWS = 9
# On a CPU, a few images at a time stay in the cache through all the passes.
CPU_CHUNK_VALUES = 600_000


@dataclass
class ViewsConfig:
    global_size: int = 224
    local_size: int = 96
    local_count: int = 10
    global_area: tuple[float, float] = (0.4, 1.0)
    local_area: tuple[float, float] = (0.05, 0.4)
    colour: float = 1.0  # the strength of optical augmentation; 0 turns it off
    sharp_rgb: bool = True  # use a chip's high-resolution photograph where it has one
    altered_rgb_in_multispectral: bool = False  # as the released code does
    shift: float = 0.0  # the ablation that moves the other bands against RGB, by up to this share of the crop

    def __post_init__(self) -> None:
        if min(self.global_size, self.local_size) < 16 or self.local_count < 0:
            raise InputError("views must be at least 16 pixels a side, and views.local_count cannot be negative")
        if not all(0 < low <= high <= 1 for low, high in (self.global_area, self.local_area)):
            raise InputError(
                "views.global_area and views.local_area are [least, most] shares of a chip, above 0 up to 1"
            )
        if not (0 <= self.colour <= 1 and 0 <= self.shift <= 0.5):
            raise InputError("views.colour runs from 0 to 1, and views.shift from 0 to 0.5")


class Views(NamedTuple):
    """Views of one size, each (batch, views, bands, size, size)."""

    multispectral: Tensor | None  # normalised
    rgb: Tensor  # from 0 to 1


def make_views(batch: Batch, config: ViewsConfig, multispectral: bool) -> list[Views]:
    """The global views, then the local ones if there are any."""
    random = batch.uniform(GLOBAL_VIEWS + config.local_count, DRAWS + 2 + COLOUR_DRAWS)
    # One order of the four jitters a step keeps them batched; each image still meets every order over a run.
    order = np.random.default_rng([batch.seed, batch.step, 1]).permutation(4).tolist()
    groups = [(random[:, :GLOBAL_VIEWS], config.global_size, config.global_area, [1.0, 0.1], [0.0, 0.2])]
    if config.local_count:
        groups.append((random[:, GLOBAL_VIEWS:], config.local_size, config.local_area, [0.5], [0.0]))
    profile, made = MULTISPECTRAL if multispectral else PHOTOGRAPH, []
    with full_precision(batch.image):
        # Resampling is linear, so the chips are normalised once, before they become a dozen views.
        chips = profile.normalise(batch.image, batch.valid, batch.bands, batch.units)
        if not multispectral:
            chips = torch.where(batch.valid[:, None], chips, constant(OPTICAL.mean, chips))
        for draws, size, area, blur_chance, solarise_chance in groups:
            boxes = draw_boxes(draws[..., :DRAWS], batch.extent, area)
            crops = _crop(chips, boxes, draws[..., DRAWS : DRAWS + 2], size, config.shift)
            rgb = _optical(crops[:, :, :3], multispectral, config)
            if config.sharp_rgb and batch.sharp is not None:
                _sharpen(batch, boxes, crops, rgb)
            chances = np.broadcast_to(np.array([blur_chance, solarise_chance]).T, (*draws.shape[:2], 2))
            chunk = max(1, CPU_CHUNK_VALUES // rgb[0].numel()) if rgb.is_cpu else len(rgb)
            for some in (slice(start, start + chunk) for start in range(0, len(rgb), chunk)):
                _recolour(rgb[some].flatten(0, 1), draws[some, :, -COLOUR_DRAWS:], chances[some], order, config.colour)
            if config.altered_rgb_in_multispectral:
                crops[:, :, :3] = OPTICAL.standardise(rgb)
            made.append(Views(crops if multispectral else None, rgb))
    return made


def _crop(chips: Tensor, boxes: np.ndarray, random: np.ndarray, size: int, shift: float) -> Tensor:
    if not shift or chips.shape[1] == 3:
        return resized_crops(chips, boxes, size)
    moved = boxes.copy()
    moved[..., :2] += np.rint((2 * random - 1) * shift * np.abs(boxes[..., 2:]))
    return torch.cat([resized_crops(chips[:, :3], boxes, size), resized_crops(chips[:, 3:], moved, size)], dim=2)


def _optical(rgb: Tensor, is_standardised: bool, config: ViewsConfig) -> Tensor:
    """A copy of the crops' RGB, from 0 to 1."""
    mean, std = (
        [value / B.TRUE_COLOUR_WHITE for value in values[:3]] for values in (MULTISPECTRAL.mean, MULTISPECTRAL.std)
    )
    rgb = (rgb * constant(std, rgb)).add_(constant(mean, rgb)) if is_standardised else rgb.clone()
    if config.altered_rgb_in_multispectral:
        rgb /= rgb.amax((2, 3, 4), keepdim=True).clamp(min=1e-4)
    return rgb.clamp_(0, 1)


def _sharpen(batch: Batch, boxes: np.ndarray, crops: Tensor, rgb: Tensor) -> None:
    """Replace the three RGB bands by the same crop of the chip's photograph."""
    assert batch.sharp is not None
    rows = np.array(batch.sharp_rows)
    zoom = np.tile(np.array(batch.sharp.shape[2:]) / batch.extent[rows], 2)[:, None]
    cropped = to_display(resized_crops(batch.sharp.float(), boxes[rows] * zoom, rgb.shape[-1]), B.Units.DISPLAY)
    index = on_device(rows, rgb)
    rgb.index_copy_(0, index, cropped)
    crops[:, :, :3].index_copy_(0, index, OPTICAL.standardise(cropped))


def _recolour(rgb: Tensor, random: np.ndarray, chances: np.ndarray, order: list[int], strength: float) -> None:
    random, chances = random.reshape(len(rgb), -1), chances.reshape(len(rgb), 2)
    jittered, greyed, blurred, solarised = (random[:, :4] < strength * np.c_[[[0.8, 0.2]] * len(rgb), chances]).T
    colour.change_some(rgb, jittered, lambda some: colour.jitter(some, random[jittered, 4:8], order, strength))
    colour.change_some(rgb, greyed, lambda some: colour.grey(some).expand_as(some))
    colour.change_some(rgb, blurred, lambda some: colour.blur(some, 0.1 + 1.9 * random[blurred, 8]))
    colour.change_some(rgb, solarised, colour.solarise)
