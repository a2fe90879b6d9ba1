"""Vision transformers: the ViT student, and timm's pretrained ones as teachers and baseline backbones."""

from collections.abc import Sequence

import timm
import torch
import torch.nn.functional as F
from timm.layers import Attention, resample_abs_pos_embed
from torch import Tensor, nn

from deo_ray.errors import InputError
from deo_ray.models.backbone import Backbone, BackboneConfig, Encoded, Student, initialise_linear
from deo_ray.models.linear import with_own_linears
from deo_ray.models.stochastic_depth import Kept
from deo_ray.models.swin import Block

POSITION_GRID = 28
STAGE_LAYERS = {12: [3, 5, 8, 11], 24: [7, 11, 15, 23]}


class ViTStudent(Student):
    mid_stage = 1

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__(config)
        width = config.width
        self.widths, self.stride = [width] * 4, config.patch
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, POSITION_GRID**2, width))
        self.blocks = nn.ModuleList(
            Block(width, with_own_linears(Attention(width, config.heads[0], qkv_bias=True)))
            for _ in range(config.depths[0])
        )
        self.norm = nn.LayerNorm(width)
        self.apply(initialise_linear)

    def trunk(self, tokens: Tensor, kept: Sequence[Kept | None] | None = None) -> Encoded:
        branches = iter(kept or [None] * len(self.drop_rates))
        grid, stages = tokens.shape[1:3], []
        tokens = tokens.flatten(1, 2) + resample_abs_pos_embed(self.positions, list(grid), num_prefix_tokens=0)
        tokens = torch.cat([self.class_token.expand(len(tokens), -1, -1), tokens], dim=1)
        for layer, block in enumerate(self.blocks):
            tokens = self.run_block(block, tokens, next(branches), next(branches))
            if layer in self.config.layers:
                stages.append(self.norm(tokens))
        return Encoded([stage[:, 1:].unflatten(1, grid) for stage in stages], stages[-1][:, 0])


class PlainViT(Backbone):
    """A ViT of timm's, such as DINOv2 or DINOv3, with random weights until they are loaded. It takes RGB."""

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        if not config.name.startswith("vit_") or not timm.is_model(config.name):
            raise InputError(f"{config.name!r} is not a ViT that timm knows, such as vit_small_patch14_dinov2.lvd142m")
        try:
            self.vit = with_own_linears(timm.create_model(config.name, num_classes=0, dynamic_img_size=True))
        except RuntimeError as error:
            raise InputError(f"{config.name!r}: {error}") from None
        depth = len(self.vit.blocks)
        config.layers = config.layers or STAGE_LAYERS.get(depth) or [depth * i // 4 - 1 for i in (1, 2, 3, 4)]
        self.config = config
        self.widths, self.stride = [self.vit.embed_dim] * 4, self.vit.patch_embed.patch_size[0]

    def encode(self, x: Tensor) -> Encoded:
        size = [max(1, round(side / self.stride)) * self.stride for side in x.shape[2:]]
        if size != list(x.shape[2:]):
            x = F.interpolate(x, size, mode="bilinear")
        outputs = self.vit.forward_intermediates(
            x, self.config.layers, return_prefix_tokens=True, norm=True, intermediates_only=True
        )
        return Encoded([patches.permute(0, 2, 3, 1) for patches, _ in outputs], outputs[-1][1][:, 0])
