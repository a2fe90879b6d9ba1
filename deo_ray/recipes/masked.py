"""SimMIM's masked-image objective, for the ablation that puts it in place of the contrastive one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deo_ray.models.backbone import Student
from deo_ray.models.linear import Linear
from deo_ray.recipes.base import Batch, on_device
from deo_ray.recipes.views import GLOBAL_VIEWS

BLOCK = 32  # pixels a side
HIDDEN_SHARE = 0.6


def _hidden(batch: Batch, pixels: int, side: int, like: Tensor) -> Tensor:
    """Which places of a side x side grid over each global view are hidden: (batch * 2, 1, side, side)."""
    blocks = max(2, -(-pixels // BLOCK))
    ranks = batch.uniform(GLOBAL_VIEWS, blocks**2, stream=4).argsort(-1).reshape(-1, 1, blocks, blocks)
    return F.interpolate(on_device(ranks < round(HIDDEN_SHARE * blocks**2), like).float(), (side, side))


class MaskedImageModelling(nn.Module):
    def __init__(self, student: Student) -> None:
        super().__init__()
        self.patch, self.stride = student.config.patch, student.stride
        self.mask_token = nn.Parameter(0.02 * torch.randn(student.config.width))
        self.decoder = nn.Sequential(nn.LayerNorm(student.widths[-1]), Linear(student.widths[-1], 10 * self.stride**2))

    def hide(self, tokens: Tensor, batch: Batch) -> Tensor:
        side = tokens.shape[1]
        return torch.where(
            _hidden(batch, side * self.patch, side, tokens).permute(0, 2, 3, 1) > 0, self.mask_token, tokens
        )

    def forward(self, last_stage: Tensor, pixels: Tensor, batch: Batch) -> Tensor:
        """The mean absolute error of the hidden pixels."""
        side = pixels.shape[-1] // self.patch * self.patch
        drawn = F.pixel_shuffle(self.decoder(last_stage).permute(0, 3, 1, 2), self.stride)[..., :side, :side]
        hidden = F.interpolate(_hidden(batch, side, side // self.patch, pixels), (side, side))
        errors = (drawn - pixels[..., :side, :side]).abs().mean(1, keepdim=True)
        return ((errors * hidden).sum((1, 2, 3)) / hidden.sum((1, 2, 3))).mean()
