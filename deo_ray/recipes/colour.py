"""Photometric changes to a batch of RGB images (count, 3, H, W) from 0 to 1, each with its own strength."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deo_ray.recipes.base import on_device


def _each(values: np.ndarray, like: Tensor) -> Tensor:
    return on_device(values, like).view(-1, 1, 1, 1)


def grey(rgb: Tensor) -> Tensor:
    return (0.2989 * rgb[:, :1]).add_(rgb[:, 1:2], alpha=0.587).add_(rgb[:, 2:], alpha=0.114)


def brightness(rgb: Tensor, factor: np.ndarray) -> Tensor:
    return rgb.mul_(_each(factor, rgb)).clamp_(0, 1)


def contrast(rgb: Tensor, factor: np.ndarray) -> Tensor:
    mean = grey(rgb.mean((2, 3), keepdim=True))
    return rgb.mul_(_each(factor, rgb)).add_(mean * _each(1 - factor, rgb)).clamp_(0, 1)


def saturation(rgb: Tensor, factor: np.ndarray) -> Tensor:
    washed = grey(rgb).mul_(_each(1 - factor, rgb))
    return rgb.mul_(_each(factor, rgb)).add_(washed).clamp_(0, 1)


def hue(rgb: Tensor, turn: np.ndarray) -> Tensor:
    """Turn the hue by at most a sixth of the circle, keeping each pixel's least and greatest value."""
    low = torch.minimum(torch.minimum(rgb[:, :1], rgb[:, 1:2]), rgb[:, 2:])
    high = torch.maximum(torch.maximum(rgb[:, :1], rgb[:, 1:2]), rgb[:, 2:])
    chroma = high - low
    # A channel is a clipped triangle wave of the hue. Its distance from its own peak, in sixths of the circle times
    # chroma, follows from the other two channels, so no division and no branch on the sector is needed.
    lead = rgb.roll(-1, 1).sub_(rgb.roll(1, 1))
    apart = lead.abs()
    distance = (high - rgb).add_(chroma).addcmul_(apart - chroma, (rgb - high).sign_().mul_(2).add_(1))
    moved = distance.copysign_(lead).addcmul_(chroma, _each(6 * turn, rgb)).abs_()
    return moved.neg_().add_(high + chroma).clamp_(low, high)


def blur(rgb: Tensor, sigma: np.ndarray) -> Tensor:
    """A Gaussian of nine taps with reflected edges."""
    kernel = np.exp(-0.5 * (np.arange(-4, 5) / sigma[:, None]) ** 2)
    kernel = np.where(kernel < 1e-12, 0, kernel)  # denormal numbers slow a CPU a hundredfold
    weights = on_device((kernel / kernel.sum(1, keepdims=True)).T, rgb)[..., None, None, None]
    rgb = F.pad(rgb, (4, 4, 4, 4), mode="reflect")
    for axis in (2, 3):  # on a CPU, shifted sums take a third of a grouped convolution's time
        first, *others = rgb.unfold(axis, 9, 1).unbind(-1)
        rgb = first * weights[0]
        for shifted, weight in zip(others, weights[1:], strict=True):
            rgb.addcmul_(shifted, weight)
    return rgb


def solarise(rgb: Tensor) -> Tensor:
    return torch.minimum(rgb, 1 - rgb)


def jitter(rgb: Tensor, random: np.ndarray, order: Sequence[int], strength: float) -> Tensor:
    """Brightness, contrast, saturation and hue in the given order. random: (count, 4) from 0 to 1."""
    amounts = (2 * random - 1) * strength * [0.4, 0.4, 0.2, 0.1] + [1, 1, 1, 0]
    for change in order:
        rgb = (brightness, contrast, saturation, hue)[change](rgb, amounts[:, change])
    return rgb


def change_some(rgb: Tensor, chosen: np.ndarray, change: Callable[[Tensor], Tensor]) -> None:
    """Apply a change in place to the chosen images only."""
    if chosen.any():
        rows = on_device(np.flatnonzero(chosen), rgb)
        rgb.index_copy_(0, rows, change(rgb.index_select(0, rows)))
