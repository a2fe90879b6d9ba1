"""From each class's aggregated channels to one logit."""

import torch.nn.functional as F
from torch import Tensor, nn

from deo_ray.models.anyup import Stencil
from deo_ray.models.linear import Linear


class RowNorm(nn.BatchNorm1d):
    """Batch norm of (N, C) that stays accurate over millions of rows."""

    def forward(self, rows: Tensor) -> Tensor:
        if self.training and rows.is_cpu:
            # For (N, C), torch adds the rows up one by one in float32, and is 0.1% out by two million.
            return super().forward(rows.T[None])[0].T
        return super().forward(rows)


class Reduction(nn.Module):
    """Three pointwise layers, shared by the classes: width to a half, to a quarter, to one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = Linear(width, width // 2)
        self.first_norm = RowNorm(width // 2)
        self.second = Linear(width // 2, width // 4)
        self.second_norm = RowNorm(width // 4)
        self.last = Linear(width // 4, 1)

    def forward(self, volume: Tensor, stencil: Stencil | None = None) -> Tensor:
        """volume: (B, K, h, w, width). Returns (B, K, h, w), or the logits (B, K, H, W) of the upsampled volume."""
        # A stencil's weights sum to one, so an affine step gives the same result before it, on far fewer values.
        # The first norm is such a step unless it is training, when it needs the statistics of every pixel.
        x = self.first(volume.permute(0, 2, 3, 1, 4))
        channels = x.shape[-1]
        if not self.training:
            x = self.first_norm(x.view(-1, channels)).view(x.shape)

        def finish(pixels: Tensor) -> Tensor:
            """(..., K * channels) to (..., K)."""
            hidden = pixels.reshape(-1, channels)
            if self.training:
                hidden = self.first_norm(hidden)
            hidden = self.second_norm(self.second(F.gelu(hidden)))
            return self.last(F.gelu(hidden)).view(*pixels.shape[:-1], -1)

        if stencil is None:
            return finish(x.flatten(3)).permute(0, 3, 1, 2)
        return stencil.upsample(x.flatten(3), then=finish, whole=self.training)
