"""The layers of AnyUp's encoders. Channels come last."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deo_ray.models.anyup.bands import Bands, group_norm, pointwise
from deo_ray.models.anyup.chunks import in_chunks
from deo_ray.models.linear import Linear
from deo_ray.models.spares import Spares

GROUPS = 8
KERNEL = 5


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first_norm = nn.GroupNorm(GROUPS, width)
        self.first = Linear(width, width, bias=False)
        self.second_norm = nn.GroupNorm(GROUPS, width)
        self.second = Linear(width, width, bias=False)

    def forward(self, bands: Bands, spares: Spares, pool: tuple[int, int] | None = None) -> Bands:
        """Uses up `bands`. With `pool`, the output is averaged over cells of that many pixels."""
        normalise = group_norm(self.first_norm, bands, spares)
        inner = []
        for band in bands:
            hidden = F.silu(normalise(band), inplace=True)
            inner.append(pointwise(self.first, hidden, spares))
            spares.give(hidden)
        normalise = group_norm(self.second_norm, inner, spares)
        output = []
        while bands:
            band, inner_band = bands.pop(0), inner.pop(0)
            hidden = F.silu(normalise(inner_band), inplace=True)
            spares.give(inner_band)
            if pool:  # the last step is linear, so it can follow the pooling
                output.append(self.second(_average(hidden, pool)).add_(_average(band, pool)))
            else:
                output.append(pointwise(self.second, hidden, spares).add_(band))
            spares.give(band, hidden)
        return output


def _average(band: Tensor, cell: tuple[int, int]) -> Tensor:
    return band.unflatten(1, (-1, cell[0])).mean(2).unflatten(2, (-1, cell[1])).mean(3)


class Encoder(nn.Sequential):
    """A first layer and two residual blocks. It leaves its input as it is."""

    def __init__(self, first: nn.Module, width: int) -> None:
        super().__init__(first, Residual(width), Residual(width))

    def forward(self, bands: Bands, spares: Spares, pool: tuple[int, int] | None = None) -> Bands:  # type: ignore[override]
        first, second, third = self
        bands = [pointwise(first, band, spares) if isinstance(first, nn.Linear) else first(band) for band in bands]
        return third(second(bands, spares), spares, pool)


class GridConv(nn.Conv2d):
    """A 3x3 convolution of a whole grid (B, h, w, C)."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__(channels, width, 3, padding=1, padding_mode="reflect", bias=False)

    def forward(self, grid: Tensor) -> Tensor:
        return super().forward(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class FeatureBasis(nn.Module):
    """Describe a whole grid (B, h, w, C), for any C, by its channels' responses to `width` shared kernels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.basis = nn.Parameter(torch.randn(width, 1, KERNEL, KERNEL))

    def forward(self, features: Tensor) -> Tensor:
        batch, height, width, channels = features.shape
        kernels = self.basis.flatten(1).T * math.log2(math.e)  # for a softmax in base 2, which is twice as fast
        margin = KERNEL // 2
        padded = F.pad(F.normalize(features, dim=-1), (0, 0, margin, margin, margin, margin)).contiguous()
        neighbours = padded.unfold(1, KERNEL, 1).unfold(2, KERNEL, 1).movedim(3, -1)  # a view: (B, h, w, 5, 5, C)
        taps = F.avg_pool2d(features.new_ones(1, height, width), KERNEL, 1, margin, divisor_override=1)[0]
        values_each = batch * channels * kernels.shape[1]

        def describe(rows: slice, columns: slice) -> Tensor:
            near = neighbours[:, rows, columns].flatten(3, 4) / taps[rows, columns, None, None]
            # Reinterpreted, not transposed: the published weights were trained so.
            responses = (near.mT @ kernels).reshape(*near.shape[:3], -1, channels)
            powers = (responses - responses.detach().amax(-2, keepdim=True)).exp2_()
            # One product divides by the softmax's sums and averages over the channels.
            return (powers @ (channels * powers.sum(-2)).reciprocal()[..., None])[..., 0]

        def describe_rows(rows: slice) -> Tensor:
            return in_chunks(lambda columns: describe(rows, columns), width, values_each, features, dim=2)

        return in_chunks(describe_rows, height, values_each * width, features, dim=1)


class Rotation(nn.Module):
    """Rotate each pixel's channels by angles that grow with its row and column."""

    freqs: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        one_axis = 2 * math.pi * torch.logspace(0, -2, width // 4)
        self.register_buffer("freqs", torch.kron(torch.eye(2), one_axis[None]).repeat(1, 2))

    def forward(self, bands: Bands, spares: Spares) -> Bands:
        """Uses up `bands`."""
        heights, device = [band.shape[1] for band in bands], self.freqs.device
        down = torch.linspace(0, 1, sum(heights), device=device)[:, None, None] * self.freqs[0]
        across = torch.linspace(0, 1, bands[0].shape[2], device=device)[:, None] * self.freqs[1]
        cos_across, sin_across = across.cos(), across.sin()
        output = []
        for band, angle in zip(bands, down.split(heights), strict=True):
            # The formulas for a sum of angles spare a sine and a cosine at every pixel.
            cos = (angle.cos() * cos_across).addcmul_(angle.sin(), sin_across, value=-1)
            sin = (angle.sin() * cos_across).addcmul_(angle.cos(), sin_across)
            first, second = band.chunk(2, -1)
            rotated = torch.mul(band, cos, out=spares.take(*band.shape))
            output.append(rotated.addcmul_(torch.cat([-second, first], -1), sin).to(band.dtype))
            spares.give(band)
        return output
