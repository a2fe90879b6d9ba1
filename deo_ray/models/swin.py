"""The Swin student: the function of torchvision's Swin v1."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from deo_ray.models.backbone import BackboneConfig, Encoded, Student, initialise_linear
from deo_ray.models.linear import Linear
from deo_ray.models.stochastic_depth import Kept, add_branch
from deo_ray.models.window_attention import WindowAttention, WindowPlan, plan_windows


class Block(nn.Module):
    """A pre-norm transformer block. Whatever follows the kept rows is passed to its attention."""

    def __init__(self, width: int, attention: nn.Module) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = attention
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(Linear(width, 4 * width), nn.GELU(), nn.Identity(), Linear(4 * width, width))

    def forward(self, tokens: Tensor, attending: Kept | None, mixing: Kept | None, *plan: WindowPlan) -> Tensor:
        tokens = add_branch(tokens, lambda rows: self.attn(self.norm1(rows), *plan), attending)
        return add_branch(tokens, lambda rows: self.mlp(self.norm2(rows)), mixing)


class PatchMerging(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = Linear(4 * width, 2 * width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        _, height, width, _ = tokens.shape
        if height % 2 or width % 2:
            tokens = F.pad(tokens, (0, 0, 0, width % 2, 0, height % 2))
        quads = tokens.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 4, 2, 5)
        return self.reduction(self.norm(quads.flatten(3))).float()


class SwinStudent(Student):
    mid_stage = 2

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__(config)
        self.widths = [config.width << stage for stage in range(4)]
        self.stride = 8 * config.patch
        self.stages = nn.ModuleList(
            nn.ModuleList(Block(width, WindowAttention(width, heads, config.window)) for _ in range(depth))
            for width, depth, heads in zip(self.widths, config.depths, config.heads, strict=True)
        )
        self.merges = nn.ModuleList(PatchMerging(width) for width in self.widths[:-1])
        self.norm = nn.LayerNorm(self.widths[-1])
        self.apply(initialise_linear)

    def trunk(self, tokens: Tensor, kept: Sequence[Kept | None] | None = None) -> Encoded:
        branches = iter(kept or [None] * len(self.drop_rates))
        window, stages = self.config.window, []
        for stage, blocks in enumerate(self.stages):
            if stage:
                tokens = self.merges[stage - 1](tokens)
            height, width = tokens.shape[1:3]
            tokens = tokens.flatten(1, 2)
            for position, block in enumerate(blocks.children()):
                plan = plan_windows(height, width, window, position % 2 * (window // 2), tokens.device)
                tokens = self.run_block(block, tokens, next(branches), next(branches), plan)
            tokens = tokens.unflatten(1, (height, width))
            stages.append(tokens)
        return Encoded(stages, self.norm(tokens).mean((1, 2)))

    def dense(self, x: Tensor) -> Tensor:
        return self.norm(self.encode(x).stages[-1]).permute(0, 3, 1, 2)
