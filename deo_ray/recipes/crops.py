"""Random resized crops of a whole batch, as two sparse weighted sums of rows."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deo_ray.recipes.base import on_device

ATTEMPTS = 10
DRAWS = 2 * ATTEMPTS + 3  # random numbers that one crop takes


def draw_boxes(random: np.ndarray, extent: np.ndarray, area: tuple[float, float]) -> np.ndarray:
    """(batch, views, 4) of top, left, height and width in pixels; a negative width runs leftwards, which flips.

    random: (batch, views, DRAWS). As in torchvision, the first of ten tries that fits inside the chip is taken.
    """
    height, width = extent[:, 0, None, None], extent[:, 1, None, None]
    pixels = height * width * (area[0] + (area[1] - area[0]) * random[..., :ATTEMPTS])
    aspect = (4 / 3) ** (2 * random[..., ATTEMPTS : 2 * ATTEMPTS] - 1)
    heights, widths = np.sqrt(pixels / aspect).round().clip(min=1), np.sqrt(pixels * aspect).round().clip(min=1)
    chosen = ((heights <= height) & (widths <= width)).argmax(-1, keepdims=True)
    heights = np.minimum(np.take_along_axis(heights, chosen, -1), height)
    widths = np.minimum(np.take_along_axis(widths, chosen, -1), width)
    tops = np.floor(random[..., -3:-2] * (height - heights + 1))
    lefts = np.floor(random[..., -2:-1] * (width - widths + 1))
    flip = random[..., -1:] < 0.5
    return np.concatenate([tops, np.where(flip, lefts + widths, lefts), heights, np.where(flip, -widths, widths)], -1)


def _taps(start: np.ndarray, length: np.ndarray, size: int, limit: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Antialiased bicubic resampling of spans to `size`: source places and weights, each (..., size, taps)."""
    count = int(np.ceil(4 * max(1, np.abs(length).max() / size)))
    first, span = on_device(start, like)[..., None, None], on_device(length, like)[..., None, None]
    stretch = (span.abs() / size).clamp(min=1)
    centres = first + (torch.arange(size, device=like.device)[:, None] + 0.5) * span / size
    places = (centres - 2 * stretch + 0.5).floor() + torch.arange(count, device=like.device)
    t = ((places + 0.5 - centres) / stretch).abs_()
    weights = torch.where(t < 1, (1.5 * t - 2.5) * t * t + 1, ((-0.5 * t + 2.5) * t - 4) * t + 2) * (t < 2)
    weights *= (places + 1 > torch.minimum(first, first + span)) & (places < torch.maximum(first, first + span))
    return places.clamp(0, limit - 1).int(), weights / weights.sum(-1, keepdim=True)


def _blend_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    taps = rows.shape[-1]
    weights = weights.expand(rows.shape).reshape(-1, taps)
    return F.embedding_bag(rows.reshape(-1, taps), table, per_sample_weights=weights, mode="sum")


def resized_crops(images: Tensor, boxes: np.ndarray, size: int) -> Tensor:
    """images: (batch, bands, H, W) floats. boxes: (batch, views, 4). Gives (batch, views, bands, size, size)."""
    batch, bands, height, width = images.shape
    views = boxes.shape[1]

    def counting(count: int, step: int) -> Tensor:
        return torch.arange(0, count * step, step, device=images.device, dtype=torch.int32)

    columns, weights = _taps(boxes[..., 1], boxes[..., 3], size, width, images)
    by_column = images.flatten(1, 2).mT.reshape(batch * width, bands * height)
    narrowed = _blend_rows(by_column, columns + counting(batch, width).view(-1, 1, 1, 1), weights)
    by_row = narrowed.view(batch * views, size, bands * height).mT.reshape(-1, size)
    rows, weights = _taps(boxes[..., 0], boxes[..., 2], size, height, images)
    planes = counting(batch * views * bands, height).view(batch, views, bands, 1, 1)
    return _blend_rows(by_row, rows[:, :, None] + planes, weights[:, :, None]).view(batch, views, bands, size, size)
