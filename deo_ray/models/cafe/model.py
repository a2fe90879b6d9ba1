"""CAFe-DINO: cosine costs between patches and class names, aggregated, upsampled and reduced to logits."""

import math
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deo_ray.errors import InputError
from deo_ray.models.anyup import AnyUp
from deo_ray.models.anyup.chunks import in_chunks
from deo_ray.models.cafe.aggregation import Aggregation
from deo_ray.models.cafe.config import CafeConfig
from deo_ray.models.cafe.image import ImageEncoder
from deo_ray.models.cafe.reduction import Reduction
from deo_ray.models.cafe.text import TextEncoder, check_class_count
from deo_ray.models.cafe.weights import is_frozen

TRAIN_CHOICES = ("vision", "text", "both", "neither")


class CafeDino(nn.Module):
    """Built with random weights, and frozen as the paper's best model is."""

    logit_scale: Tensor  # a logarithm; only the baseline uses it

    def __init__(self, config: CafeConfig) -> None:
        super().__init__()
        self.config = config
        self.image = ImageEncoder(config)
        self.text = TextEncoder(config, self.image.width)
        self.register_buffer("logit_scale", torch.full((1,), math.log(100)))
        self.aggregation = Aggregation(config, self.image.width) if config.aggregate else None
        self.upsampler = AnyUp(config.upsampler_width) if config.aggregate or config.keep_upsampler else None
        self.reduction = Reduction(config.aggregation_width) if config.aggregate else None
        self.freeze("vision", train_upsampler=False)

    def encode_classes(self, names: Sequence[str | Sequence[str]]) -> Tensor:
        """(K, D) unit vectors. A class is a name, or several phrasings that are averaged."""
        return self.text(names)

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        """x: (B, 3, H, W), ImageNet-normalised. text: (K, D), from `encode_classes`. Returns logits (B, K, H, W).

        The logits depend a little on the order of the classes, through AnyUp's feature encoder.
        """
        self._check(x, text)
        patches = self.image(x)
        if self.training:  # batch norms need the whole batch
            return self._decode(x, patches, text)
        values_each = len(text) * x[0, 0].numel()
        return in_chunks(lambda images: self._decode(x[images], patches[images], text), len(x), values_each, patches)

    def cost_maps(self, x: Tensor, text: Tensor) -> Tensor:
        """The cosine between each patch and each class, before aggregation: (B, K, h, w)."""
        self._check(x, text)
        return _cosines(self.image(x), text)

    def freeze(self, train: str, train_upsampler: bool) -> None:
        """Choose what trains, as in the paper's Table 4. The aggregation, reduction and text projection always do."""
        if train not in TRAIN_CHOICES:
            raise InputError(f"The encoders to train are {train!r}. Choose one of: {', '.join(TRAIN_CHOICES)}.")
        self.requires_grad_(True)
        self.image.requires_grad_(False)
        self.image.last_blocks().requires_grad_(train in ("vision", "both"))
        self.text.tower.requires_grad_(train in ("text", "both"))
        self.text.forget()
        if self.upsampler is not None:
            self.upsampler.requires_grad_(train_upsampler and self.config.aggregate)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        """As in torch, except that frozen encoders and a frozen upsampler stay in eval mode."""
        super().train(mode)
        for part in (self.image.backbone, *self.image.backbone.blocks, self.image.head, self.text.tower):
            if part is not None:
                part.train(mode and not is_frozen(part))
        if self.upsampler is not None:
            self.upsampler.train(mode and not is_frozen(self.upsampler))
        return self

    def use_low_precision(self) -> None:
        """Run the ViT's blocks in int8 on a CPU, or bfloat16 on a GPU. It changes a small share of the pixels.

        For inference only, once the model is on its device: on a CPU the full-precision weights are discarded.
        """
        self.image.use_low_precision()

    def _decode(self, x: Tensor, patches: Tensor, text: Tensor) -> Tensor:
        cost = _cosines(patches, text)
        if self.aggregation is None or self.upsampler is None or self.reduction is None:
            return F.interpolate(cost * self.logit_scale.exp(), x.shape[2:], mode="bilinear")
        volume = self.aggregation(cost, patches, text)
        if self.config.reduce_first:
            return self.upsampler(x, self.reduction(volume))
        features = volume.permute(0, 4, 1, 2, 3).flatten(1, 2)  # channel d * K + k is feature d of class k
        return self.reduction(volume, self.upsampler.stencil(x, features))

    def _check(self, x: Tensor, text: Tensor) -> None:
        if x.ndim != 4 or x.shape[1] != 3 or not x.numel():
            raise InputError(f"The images have shape {tuple(x.shape)}. Give RGB as (batch, 3, height, width).")
        step = self.config.size_step
        if x.shape[2] % step or x.shape[3] % step:
            raise InputError(
                f"The images are {x.shape[2]}x{x.shape[3]} pixels. Resize or pad each side to a multiple of {step}."
            )
        if text.ndim != 2 or text.shape[1] != self.image.width:
            raise InputError(f"The classes have shape {tuple(text.shape)}. Give the result of encode_classes.")
        check_class_count(len(text))


def _cosines(patches: Tensor, text: Tensor) -> Tensor:
    return torch.einsum("bdhw,kd->bkhw", F.normalize(patches, dim=1), text)
