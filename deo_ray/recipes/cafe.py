"""Training CAFe-DINO on masks and their class names."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deo_ray.classes import UNLABELLED, Prompts
from deo_ray.models.cafe.model import CafeDino
from deo_ray.models.card import IMAGENET, ModelCard, select_bands, to_display
from deo_ray.recipes import colour
from deo_ray.recipes.base import Batch, Recipe, Untrained, full_precision, on_device, twin
from deo_ray.recipes.supervised import flipped, pixel_loss

CHANCES = {"brightness": 0.5, "noise": 0.2, "blur": 0.2, "gamma": 0.3, "cut_out": 0.3}


def _windows(values: Tensor, corners: np.ndarray, side: int, fill: float) -> Tensor:
    values = F.pad(values, (0, max(0, side - values.shape[-1]), 0, max(0, side - values.shape[-2])), value=fill)
    return torch.stack(
        [
            own[..., top : top + side, left : left + side]
            for own, (top, left) in zip(values, corners.tolist(), strict=True)
        ]
    )


def augment(rgb: Tensor, random: np.ndarray) -> Tensor:
    """Brightness and contrast, noise, blur, gamma and cut-out. rgb: from 0 to 1. random: (batch, 12)."""
    lit, noisy, blurred, bent, cut = (random[:, :5] < list(CHANCES.values())).T

    def each(values: np.ndarray) -> Tensor:
        return on_device(values, rgb).view(-1, 1, 1, 1)

    colour.change_some(
        rgb,
        lit,
        lambda some: colour.contrast(colour.brightness(some, 0.8 + 0.4 * random[lit, 5]), 0.8 + 0.4 * random[lit, 6]),
    )
    colour.change_some(
        rgb, noisy, lambda some: (some + each(0.03 * random[noisy, 7]) * torch.randn_like(some)).clamp_(0, 1)
    )
    colour.change_some(rgb, blurred, lambda some: colour.blur(some, 0.1 + 1.1 * random[blurred, 8]))
    colour.change_some(rgb, bent, lambda some: some.clamp_(min=0) ** each(0.8 + 0.4 * random[bent, 9]))
    places = torch.linspace(0, 1, rgb.shape[-1], device=rgb.device)
    hole = ((places[:, None] - each(random[:, 10])).abs() < 0.07) & ((places - each(random[:, 11])).abs() < 0.07)
    return rgb.masked_fill(hole & each(cut), 0)


class CafeTraining(Recipe):
    def __init__(
        self,
        model: CafeDino,
        card: ModelCard,
        classes: Sequence[str],
        trained: Sequence[str],
        smoothing: float,
        augments: bool,
    ) -> None:
        """classes: those of the shards. trained: the ones among them to learn; the rest count as unlabelled."""
        super().__init__()
        self.model, self.card, self.smoothing, self.augments, self.untrained = (
            model,
            card,
            smoothing,
            augments,
            Untrained(),
        )
        self.names = [trained[index] for index in Prompts.parse(trained).in_fixed_order()]
        self.relabel = np.full(UNLABELLED + 1, UNLABELLED)
        self.relabel[[classes.index(name) for name in self.names]] = range(len(self.names))

    def forward(self, batch: Batch, survey: bool = False) -> dict[str, Tensor]:
        random, side = batch.uniform(15), self.card.tile
        assert batch.target is not None
        corners = (random[:, :2] * (batch.extent - side + 1).clip(min=1)).astype(int)
        rgb = to_display(select_bands(batch.image.float(), batch.bands, IMAGENET.bands), batch.units)
        parts = zip(("image", "valid", "target"), (rgb, batch.valid, batch.target), (0, 0, UNLABELLED), strict=True)
        batch = replace(batch, **{name: _windows(values, corners, side, fill) for name, values, fill in parts})  # type: ignore[arg-type]
        if self.augments:
            batch = flipped(batch, np.c_[np.zeros(len(batch), bool), random[:, 2] < 0.5])
            with full_precision(rgb):
                batch.image = augment(batch.image, random[:, 3:])
        x = IMAGENET.standardise(batch.image).masked_fill_(~batch.valid[:, None], 0)
        logits = self.model(x, self.model.encode_classes(self.names))
        assert batch.target is not None
        return {"loss": pixel_loss(logits, on_device(self.relabel, x)[batch.target.long()], self.smoothing)}

    def export(self) -> tuple[nn.Module, ModelCard]:
        def build() -> CafeDino:
            with torch.device("meta"):
                return CafeDino(self.model.config)

        return twin(self.model, build), self.card
