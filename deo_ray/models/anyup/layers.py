"""The encoders of AnyUp. All take and give (B, C, H, W), and are fastest with channels last in memory."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deo_ray.models.anyup.chunks import in_chunks

GROUPS = 8
KERNEL = 5


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = nn.Sequential()
        for _ in range(2):
            self.block.append(nn.GroupNorm(GROUPS, width))
            self.block.append(nn.SiLU(inplace=True))
            self.block.append(nn.Conv2d(width, width, 1, bias=False))

    def forward(self, x: Tensor, pool: tuple[int, int] | None = None) -> Tensor:
        """With `pool`, the output is averaged over cells of that many pixels."""
        *steps, last = self.block
        hidden = x
        for step in steps:
            hidden = step(hidden)
        if pool:  # the last step is linear, so it can follow the pooling
            x, hidden = F.avg_pool2d(x, pool), F.avg_pool2d(hidden, pool)
        return last(hidden).add_(x)


class Encoder(nn.Sequential):
    """A first layer and two residual blocks."""

    def __init__(self, first: nn.Module, width: int) -> None:
        super().__init__(first, Residual(width), Residual(width))

    def forward(self, x: Tensor, pool: tuple[int, int] | None = None) -> Tensor:
        first, second, third = self
        return third(second(first(x)), pool)


class FeatureBasis(nn.Module):
    """Describe features of any number of channels by their responses to `width` shared kernels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.basis = nn.Parameter(torch.randn(width, 1, KERNEL, KERNEL))

    def forward(self, features: Tensor) -> Tensor:
        batch, channels, height, width = features.shape
        kernels = self.basis.flatten(1).T
        margin = KERNEL // 2
        padded = F.pad(F.normalize(features, dim=1), (margin,) * 4)
        # (B, h, w, C, 5, 5), as a view
        neighbours = padded.permute(0, 2, 3, 1).unfold(1, KERNEL, 1).unfold(2, KERNEL, 1)
        taps = F.avg_pool2d(features.new_ones(1, height, width), KERNEL, 1, margin, divisor_override=1)[0]
        values_each = batch * channels * kernels.shape[1]

        def describe(rows: slice, columns: slice) -> Tensor:
            responses = (neighbours[:, rows, columns].flatten(-2) / taps[rows, columns, None, None]) @ kernels
            # Reinterpreted, not transposed: the published weights were trained so.
            return responses.reshape(*responses.shape[:3], -1, channels).softmax(-2).mean(-1)

        def describe_rows(rows: slice) -> Tensor:
            return in_chunks(lambda columns: describe(rows, columns), width, values_each, features, dim=2)

        return in_chunks(describe_rows, height, values_each * width, features, dim=1).permute(0, 3, 1, 2)


class Rotation(nn.Module):
    """Rotate each pixel's channels by angles that grow with its row and column."""

    freqs: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        one_axis = 2 * math.pi * torch.logspace(0, -2, width // 4)
        self.register_buffer("freqs", torch.kron(torch.eye(2), one_axis[None]).repeat(1, 2))

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        pixels = x.permute(0, 2, 3, 1)
        by_row = torch.linspace(0, 1, height, device=x.device)[:, None, None] * self.freqs[0]
        by_column = torch.linspace(0, 1, width, device=x.device)[:, None] * self.freqs[1]

        def rotate(rows: slice) -> Tensor:
            angle = by_row[rows] + by_column
            first, second = pixels[:, rows].chunk(2, -1)
            turned = torch.cat([-second, first], -1)
            return torch.addcmul(pixels[:, rows] * angle.cos(), turned, angle.sin()).to(x.dtype)

        return in_chunks(rotate, height, 4 * batch * width * channels, x, dim=1).permute(0, 3, 1, 2)
