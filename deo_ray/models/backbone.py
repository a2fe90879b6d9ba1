"""What every backbone offers, and the two-stem student that DEO trains."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from deo_ray.errors import InputError
from deo_ray.models.stochastic_depth import Kept


@dataclass
class BackboneConfig:
    family: str  # "swin" and "vit" are DEO students; "timm" is a plain pretrained ViT
    width: int = 0
    depths: list[int] = field(default_factory=list)
    heads: list[int] = field(default_factory=list)
    patch: int = 4
    window: int = 12
    stochastic_depth: float = 0.0
    layers: list[int] = field(default_factory=list)  # the blocks of a ViT that count as its stages
    name: str = ""  # timm's


STUDENTS = {
    "swin_b": BackboneConfig("swin", 128, [2, 2, 18, 2], [4, 8, 16, 32], stochastic_depth=0.5),
    "swin_t": BackboneConfig("swin", 96, [2, 2, 6, 2], [3, 6, 12, 24], stochastic_depth=0.2),
    "swin_small": BackboneConfig("swin", 32, [1, 1, 2, 1], [1, 2, 4, 8], window=4),
    "vit_s8": BackboneConfig("vit", 384, [12], [6], patch=8, stochastic_depth=0.1, layers=[3, 5, 8, 11]),
    "vit_b8": BackboneConfig("vit", 768, [12], [12], patch=8, stochastic_depth=0.1, layers=[3, 5, 8, 11]),
}


class Encoded(NamedTuple):
    stages: list[Tensor]  # each (batch, height, width, channels)
    vector: Tensor  # (batch, channels)


class Backbone(nn.Module):
    config: BackboneConfig
    widths: list[int]  # of each stage
    stride: int  # pixels to a token of the last stage

    def encode(self, x: Tensor) -> Encoded:
        raise NotImplementedError

    def features(self, x: Tensor) -> list[Tensor]:
        """x: (batch, 3 or 10, H, W), normalised. Four stages of (batch, channels, h, w)."""
        return [stage.permute(0, 3, 1, 2) for stage in self.encode(x).stages]

    def dense(self, x: Tensor) -> Tensor:
        """The last stage through the final norm: (batch, channels, h, w)."""
        return self.features(x)[-1]

    def forward(self, x: Tensor) -> Tensor:
        """The global vector: (batch, channels)."""
        return self.encode(x).vector


class Stem(nn.Module):
    def __init__(self, bands: int, width: int, patch: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(bands, width, patch, patch)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x).permute(0, 2, 3, 1))


class Student(Backbone):
    """One trunk behind a ten-band stem and an RGB stem."""

    mid_stage: int  # the stage that learns the optical teacher's middle layer

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.config = config
        self.multispectral_stem = Stem(10, config.width, config.patch)
        self.rgb_stem = Stem(3, config.width, config.patch)
        self.recompute_activations = False

    @property
    def drop_rates(self) -> list[float]:
        """For each residual branch. The two of a block share a rate, which rises with depth."""
        blocks = sum(self.config.depths)
        return [self.config.stochastic_depth * (branch // 2) / max(1, blocks - 1) for branch in range(2 * blocks)]

    def embed(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1] not in (3, 10):
            raise InputError(f"DEO takes (batch, 3 or 10, height, width), not {tuple(x.shape)}")
        return self.rgb_stem(x) if x.shape[1] == 3 else self.multispectral_stem(x)

    def trunk(self, tokens: Tensor, kept: Sequence[Kept | None] | None = None) -> Encoded:
        """tokens: (batch, h, w, width), from either stem or both. kept: an entry for each residual branch."""
        raise NotImplementedError

    def encode(self, x: Tensor) -> Encoded:
        return self.trunk(self.embed(x))

    def run_block(self, block: nn.Module, *arguments: Any) -> Tensor:
        if self.recompute_activations and self.training:
            return checkpoint(block, *arguments, use_reentrant=False)
        return block(*arguments)


def initialise_linear(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
