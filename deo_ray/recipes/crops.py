"""Random resized crops of a whole batch, resampled one axis at a time."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deo_ray.recipes.base import on_device

ATTEMPTS = 10
DRAWS = 2 * ATTEMPTS + 3  # random numbers that one crop takes
BLOCK = 32  # columns of a crop that a CPU makes at once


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
    """Antialiased bicubic resampling of spans of an axis of `limit` pixels: places and weights, (..., size, taps)."""
    count = int(np.ceil(4 * max(1, np.abs(length).max() / size)))
    first, span = on_device(start, like)[..., None, None], on_device(length, like)[..., None, None]
    stretch = (span.abs() / size).clamp(min=1)
    centres = first + (torch.arange(size, device=like.device) + 0.5) * span / size
    places = (centres - 2 * stretch + 0.5).floor() + torch.arange(count, device=like.device)[:, None]
    t = ((places + 0.5 - centres) / stretch).abs_()
    weights = torch.where(t < 1, (1.5 * t - 2.5) * t * t + 1, ((-0.5 * t + 2.5) * t - 4) * t + 2) * (t < 2)
    weights *= (places + 1 > torch.minimum(first, first + span)) & (places < torch.maximum(first, first + span))
    weights /= weights.sum(-2, keepdim=True).clamp(min=1e-6)
    return places.clamp(0, limit - 1).long().mT, weights.mT


def _matrix(places: Tensor, weights: Tensor, limit: int) -> Tensor:
    return weights.new_zeros(*places.shape[:-1], limit).scatter_add_(-1, places, weights)


def resized_crops(images: Tensor, boxes: np.ndarray, size: int) -> Tensor:
    """images: (batch, bands, H, W) floats. boxes: (batch, views, 4). Gives (batch, views, bands, size, size)."""
    _, bands, height, width = images.shape
    rows, row_weights = _taps(boxes[..., 0], boxes[..., 2], size, height, images)
    columns, column_weights = _taps(boxes[..., 1], boxes[..., 3], size, width, images)
    across = _matrix(columns, column_weights, width).mT
    if not images.is_cpu:
        widened = (images.flatten(1, 2)[:, None] @ across).unflatten(2, (bands, height))
        return _matrix(rows, row_weights, height)[:, :, None] @ widened
    # The same products without their zeros, which a GPU does not notice and a CPU does. A row is a weighted sum of a
    # few others, which is what an embedding bag computes; a block of columns reads only a narrow span.
    rows = (rows[:, :, None].int() + height * torch.arange(bands, dtype=torch.int32)[:, None, None]).flatten(2, 3)
    row_weights = row_weights.repeat(1, 1, bands, 1)
    spans = [[end.tolist() for end in block.flatten(2).aminmax(dim=2)] for block in columns.split(BLOCK, 2)]
    crops = images.new_empty(*boxes.shape[:2], bands * size, size)
    for image, view in np.ndindex(*boxes.shape[:2]):
        table = images[image].flatten(0, 1)
        tall = F.embedding_bag(rows[image, view], table, mode="sum", per_sample_weights=row_weights[image, view])
        blocks = zip(spans, across[image, view].split(BLOCK, 1), crops[image, view].split(BLOCK, 1), strict=True)
        for (lowest, highest), matrix, block in blocks:
            read = slice(lowest[image][view], highest[image][view] + 1)
            torch.mm(tall[:, read], matrix[read], out=block)
    return crops.unflatten(2, (bands, size))
