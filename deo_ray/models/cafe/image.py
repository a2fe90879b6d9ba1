"""The image side: a timm ViT and DINOv3.txt's vision head."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Self

import timm
import torch
from timm.models.eva import EvaBlock
from torch import Tensor, nn

from deo_ray.errors import InputError
from deo_ray.models.cafe.config import CafeConfig
from deo_ray.models.cafe.int8 import quantise_blocks
from deo_ray.models.cafe.weights import persist_buffers
from deo_ray.models.linear import with_own_linears

TRAINED_BLOCKS = 2


class VisionHead(nn.Module):
    """The blocks that DINOv3.txt adds to align tokens (B, N, D) with text."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        norm = partial(nn.LayerNorm, eps=1e-5)
        swiglu = {"swiglu_mlp": True, "mlp_ratio": 8 / 3, "swiglu_align_to": 64}
        self.blocks = nn.Sequential(
            *(EvaBlock(width, width // 64, False, init_values=1e-5, norm_layer=norm, **swiglu) for _ in range(depth))
        )
        self.ln_final = norm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.ln_final(self.blocks(tokens))


class ImageEncoder(nn.Module):
    def __init__(self, config: CafeConfig) -> None:
        super().__init__()
        if not timm.is_model(config.image_encoder):
            raise InputError(f"timm has no model named {config.image_encoder!r}. Set image_encoder to one of its ViTs.")
        self.backbone = timm.create_model(
            config.image_encoder, depth=config.image_depth, num_classes=0, dynamic_img_size=True
        )
        self.width: int = self.backbone.embed_dim
        self.patch = config.patch
        self.head = VisionHead(self.width, config.head_depth) if config.head_depth else None
        self.reads_head = config.tokens == "head"
        self.bfloat16_backbone = False
        persist_buffers(with_own_linears(self))

    def forward(self, x: Tensor) -> Tensor:
        """(B, 3, H, W) to unnormalised patches (B, D, h, w)."""
        with torch.autocast(x.device.type, torch.bfloat16) if self.bfloat16_backbone else nullcontext():
            tokens = self.backbone.forward_features(x)
        tokens = tokens.to(x.dtype)
        if self.head is not None and self.reads_head:
            tokens = self.head(tokens)
        patches = tokens[:, self.backbone.num_prefix_tokens :]
        return patches.unflatten(1, (x.shape[2] // self.patch, -1)).permute(0, 3, 1, 2)

    def last_blocks(self) -> nn.Module:
        """The part that is fine-tuned."""
        return self.head if self.head is not None and self.reads_head else self.backbone.blocks[-TRAINED_BLOCKS:]

    def use_low_precision(self) -> None:
        if next(self.parameters()).device.type == "cpu":
            quantise_blocks(self.backbone.blocks)
        else:
            self.bfloat16_backbone = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # On a cast to half precision timm would replace the checkpoint's periods and drop them from the state dict.
        rope = getattr(self.backbone, "rope", None)
        periods = getattr(rope, "periods", None)
        super()._apply(fn, recurse)
        if rope is not None and periods is not None and not periods.is_meta:
            rope.register_buffer("periods", periods.to(rope.periods.device), persistent=True)
        return self
