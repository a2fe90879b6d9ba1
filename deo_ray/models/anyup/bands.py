"""Images held as bands of rows.

A band stays in the processor's cache from one step to the next, and its memory can be reused at once. With whole
images at AnyUp's width, as much time goes to fetching fresh pages as to arithmetic.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from deo_ray.models.linear import takes_onednn
from deo_ray.models.spares import Spares

# Each is (B, rows, W, C), from the top down.
Bands = list[Tensor]


def pointwise(layer: nn.Linear, band: Tensor, spares: Spares) -> Tensor:
    """A linear layer that has no bias."""
    spare = spares.take(*band.shape[:-1], layer.out_features)  # also where it cannot be used, or spares pile up
    return layer(band) if takes_onednn(band, layer.weight) else torch.matmul(band, layer.weight.T, out=spare)


def group_norm(norm: nn.GroupNorm, bands: Bands, spares: Spares) -> Callable[[Tensor], Tensor]:
    """A function that normalises any one band by the statistics of them all."""
    if len(bands) == 1 and not spares.enabled:  # torch's own has a faster backward pass
        return lambda band: norm(band.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    sums = []
    for band in bands:
        squares = torch.mul(band, band, out=spares.take(*band.shape))
        sums.append(torch.stack([x.sum((1, 2), dtype=torch.float32) for x in (band, squares)]))
        spares.give(squares)
    pixels = sum(band.shape[1] * band.shape[2] for band in bands)
    moments = torch.stack(sums).sum(0).unflatten(-1, (norm.num_groups, -1)).mean(-1) / pixels
    mean, mean_square = moments.repeat_interleave(norm.num_channels // norm.num_groups, -1)[:, :, None, None]
    scale = norm.weight * ((mean_square - mean.square()).clamp(min=0) + norm.eps).rsqrt()
    shift = norm.bias - mean * scale
    return lambda band: torch.addcmul(shift, band, scale, out=spares.take(*band.shape)).to(band.dtype)


def with_margins(bands: Bands, index: int) -> Tensor:
    """A band with one more pixel on every side: its neighbours' rows, or zeros past the image's edge."""
    batch, rows, width, channels = bands[index].shape
    padded = bands[index].new_zeros(batch, rows + 2, width + 2, channels)
    padded[:, 1:-1, 1:-1] = bands[index]
    if index > 0:
        padded[:, 0, 1:-1] = bands[index - 1][:, -1]
    if index + 1 < len(bands):
        padded[:, -1, 1:-1] = bands[index + 1][:, 0]
    return padded
