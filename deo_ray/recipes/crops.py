"""Random resized crops of a whole batch, as one resampling matrix on each side."""

import math

import numpy as np
import torch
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


def _resampling(start: np.ndarray, length: np.ndarray, size: int, limit: int, like: Tensor) -> Tensor:
    """Antialiased bicubic resampling of spans of an axis of `limit` pixels to `size`: (..., size, limit)."""
    count = int(np.ceil(4 * max(1, np.abs(length).max() / size)))
    first, span = on_device(start, like)[..., None, None], on_device(length, like)[..., None, None]
    stretch = (span.abs() / size).clamp(min=1)
    centres = first + (torch.arange(size, device=like.device) + 0.5) * span / size
    places = (centres - 2 * stretch + 0.5).floor() + torch.arange(count, device=like.device)[:, None]
    t = ((places + 0.5 - centres) / stretch).abs_()
    weights = torch.where(t < 1, (1.5 * t - 2.5) * t * t + 1, ((-0.5 * t + 2.5) * t - 4) * t + 2) * (t < 2)
    weights *= (places + 1 > torch.minimum(first, first + span)) & (places < torch.maximum(first, first + span))
    weights /= weights.sum(-2, keepdim=True).clamp(min=1e-6)
    return like.new_zeros(*start.shape, size, limit).scatter_add_(-1, places.clamp(0, limit - 1).long().mT, weights.mT)


def resized_crops(images: Tensor, boxes: np.ndarray, size: int) -> Tensor:
    """images: (batch, bands, H, W) floats. boxes: (batch, views, 4). Gives (batch, views, bands, size, size)."""
    down = _resampling(boxes[..., 0], boxes[..., 2], size, images.shape[2], images)
    across = _resampling(boxes[..., 1], boxes[..., 3], size, images.shape[3], images).mT
    if not images.is_cpu:
        return down[:, :, None] @ (images.flatten(1, 2)[:, None] @ across).unflatten(2, images.shape[1:3])
    # The same products without their zeros, which a GPU does not notice and a CPU does.
    crops = images.new_empty(*boxes.shape[:2], images.shape[1], size, size)
    ends = np.sort([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=0).clip(min=0)
    for image, view in np.ndindex(*boxes.shape[:2]):
        rows, columns = (slice(int(low), math.ceil(high)) for low, high in ends[:, image, view].T)
        widened = images[image, :, rows, columns].contiguous() @ across[image, view, columns]
        torch.bmm(down[image, view, :, rows].expand(len(widened), -1, -1), widened, out=crops[image, view])
    return crops
