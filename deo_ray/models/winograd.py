"""A 3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3), as given by Lavin and Gray."""

import torch
from torch import Tensor

from deo_ray.models.linear import linear, takes_onednn
from deo_ray.models.spares import Spares

TILE = 4
_READ = TILE + 2

_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL_TIMES_24 = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


class Winograd:
    """For float32 on a CPU: half precision cannot bear its rounding, and cuDNN has its own."""

    def __init__(self, weight: Tensor) -> None:
        """weight: (out, in, 3, 3)."""
        one_axis = (weight.new_tensor(rows) for rows in (_INPUT, _KERNEL_TIMES_24, _OUTPUT))
        self.before, kernel, self.after = (torch.kron(matrix, matrix) for matrix in one_axis)
        self.kernels = ((kernel / 24**2) @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(
            -1, weight.shape[1], len(weight)
        )

    def __call__(self, padded: Tensor, spares: Spares) -> Tensor:
        """(B, H + 2, W + 2, in) to (B, H, W, out), where H and W are multiples of TILE."""
        tiles = padded.unfold(1, _READ, TILE).unfold(2, _READ, TILE).permute(4, 5, 0, 1, 2, 3)
        grid, channels = tiles.shape[2:5], self.kernels.shape[-1]
        gathered = spares.take(*tiles.shape)
        gathered = tiles.contiguous() if gathered is None else gathered.copy_(tiles)
        points = gathered.view(_READ**2, -1)
        points = torch.mm(self.before, points, out=spares.take(*points.shape))
        by_channel = points.view(_READ**2, grid.numel(), -1)
        spare = spares.take(_READ**2, grid.numel(), channels)
        if takes_onednn(by_channel[0], self.kernels[0].T):
            products = torch.stack([linear(x, w.T) for x, w in zip(by_channel, self.kernels, strict=True)], out=spare)
        else:
            products = torch.bmm(by_channel, self.kernels, out=spare)
        pixels = (self.after @ products.flatten(1)).view(TILE, TILE, *grid, channels)
        spares.give(gathered, points, products)
        return pixels.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)
