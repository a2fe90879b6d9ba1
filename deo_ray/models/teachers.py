"""The frozen optical teachers."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deo_ray.models.backbone import BackboneConfig
from deo_ray.models.card import IMAGENET
from deo_ray.models.vit import PlainViT


class OpticalTargets(NamedTuple):
    vector: Tensor  # (batch, width)
    mid: Tensor  # (batch, h, w, width)
    late: Tensor


def distilled_layers(depth: int) -> list[int]:
    return [8 if depth == 12 else depth * 2 // 3 - 1, depth - 1]


class OpticalTeacher(nn.Module):
    """Takes RGB from 0 to 1, resized to `size` where one is given."""

    vector_width: int
    token_width: int

    def __init__(self, size: int | None) -> None:
        super().__init__()
        self.size = size

    def train(self, mode: bool = True) -> "OpticalTeacher":
        return super().train(False)

    def targets(self, rgb: Tensor) -> OpticalTargets:
        raise NotImplementedError

    @torch.no_grad()
    def forward(self, rgb: Tensor) -> OpticalTargets:
        if self.size and rgb.shape[-1] != self.size:
            rgb = F.interpolate(rgb, (self.size, self.size), mode="bilinear", antialias=True)
        return self.targets(rgb)


class TimmTeacher(OpticalTeacher):
    """DINOv2 or DINOv3, with random weights until they are loaded."""

    def __init__(self, name: str, size: int | None = None) -> None:
        super().__init__(size)
        self.backbone = PlainViT(BackboneConfig("timm", name=name))
        self.backbone.config.layers = distilled_layers(len(self.backbone.vit.blocks))
        self.vector_width = self.token_width = self.backbone.widths[-1]
        self.requires_grad_(False).eval()

    def targets(self, rgb: Tensor) -> OpticalTargets:
        (mid, late), vector = self.backbone.encode(IMAGENET.standardise(rgb))
        return OpticalTargets(vector, mid, late)


class RadioTeacher(OpticalTeacher):
    """NVIDIA's RADIO as torch.hub gives it. It normalises its own input, and its summary is wider than its tokens."""

    def __init__(self, radio: Any, size: int | None = None) -> None:
        super().__init__(size)
        self.radio = radio
        self.requires_grad_(False).eval()
        example = self(torch.zeros(1, 3, 224, 224))
        self.vector_width, self.token_width = example.vector.shape[-1], example.late.shape[-1]

    def targets(self, rgb: Tensor) -> OpticalTargets:
        rgb = F.interpolate(rgb, self.radio.get_nearest_supported_resolution(*rgb.shape[2:]), mode="bilinear")
        final, layers = self.radio.forward_intermediates(
            rgb, indices=distilled_layers(len(self.radio.blocks)), norm=True, output_fmt="NCHW"
        )
        return OpticalTargets(final.summary, *(layer.permute(0, 2, 3, 1) for layer in layers))
