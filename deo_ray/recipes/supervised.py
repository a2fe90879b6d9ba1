"""Training a head for classification, segmentation or change."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deo_ray.classes import UNLABELLED
from deo_ray.models.backbone import Backbone
from deo_ray.models.card import ModelCard
from deo_ray.models.heads import HeadConfig, TaskModel, build_backbone, build_head, head_features
from deo_ray.recipes.base import Batch, Recipe, Untrained, on_device, twin


def flipped(batch: Batch, flips: np.ndarray) -> Batch:
    """flips: (batch, 2), whether to turn each sample upside down and left to right."""

    def flip(values: Tensor | None) -> Tensor | None:
        if values is None or values.ndim < 3:
            return values
        values = values.int() if values.dtype == torch.uint16 else values  # few operations take uint16
        for axis, chosen in zip((-2, -1), flips.T, strict=True):
            values = torch.where(
                on_device(chosen, values).view(-1, *[1] * (values.ndim - 1)), values.flip(axis), values
            )
        return values

    return replace(batch, **{name: flip(getattr(batch, name)) for name in ("image", "valid", "target", "after")})  # type: ignore[arg-type]


def pixel_loss(logits: Tensor, target: Tensor, smoothing: float = 0.0, weight: Tensor | None = None) -> Tensor:
    """Cross-entropy, with unlabelled pixels counted as zero.

    A mean over the labelled ones alone would change with how the batch is shared out.
    """
    return F.cross_entropy(
        logits.float(), target.long(), weight, ignore_index=UNLABELLED, reduction="none", label_smoothing=smoothing
    ).mean()


class FeatureCache:
    """A frozen trunk's features of each sample, for as many samples as fit."""

    def __init__(self, budget_bytes: float) -> None:
        self.room = budget_bytes
        self.features: dict[Hashable, list[Tensor]] = {}

    def get(self, keys: Sequence[Hashable], compute: Callable[[list[int]], list[Tensor]]) -> list[Tensor]:
        rows = [self.features.get(key) for key in keys]
        if missing := [position for position, row in enumerate(rows) if row is None]:
            for position, *row in zip(missing, *compute(missing), strict=True):
                rows[position] = row
                if (size := sum(stage.nbytes for stage in row)) <= self.room and keys[position] not in self.features:
                    self.room -= size
                    self.features[keys[position]] = [stage.clone() for stage in row]
        stages = [torch.stack(stage) for stage in zip(*rows, strict=True)]  # type: ignore[misc]
        return [stage.contiguous(memory_format=torch.channels_last) if stage.ndim == 4 else stage for stage in stages]


class HeadTraining(Recipe):
    def __init__(
        self,
        backbone: Backbone,
        card: ModelCard,
        *,
        train_backbone: bool,
        flips: bool = True,
        cache_bytes: float = 0,
        class_weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.card, self.flips, self.config = card, flips, HeadConfig(**card.architecture["head"])
        self.head = build_head(backbone, self.config)
        self.class_weights = None if class_weights is None else np.array(class_weights)
        self.trained_backbone = backbone if train_backbone else None
        self.untrained = Untrained(frozen=None if train_backbone else backbone.requires_grad_(False).eval())
        self.cache = FeatureCache(cache_bytes)
        if train_backbone:
            self._freeze_unused(backbone)

    def _freeze_unused(self, backbone: Backbone) -> None:
        """DeepSpeed expects a gradient for every parameter, and the other stem or the last norm may get none."""
        x = torch.zeros(1, len(self.card.inputs[0].bands), 32, 32)
        torch.stack([stage.sum() for stage in head_features(backbone, self.config.task, x)]).sum().backward()
        for parameter in backbone.parameters():
            parameter.requires_grad_(parameter.grad is not None).grad = None

    def features(self, batch: Batch, keys: Sequence[Hashable]) -> list[Tensor]:
        task, frozen = self.config.task, self.untrained.frozen
        if self.trained_backbone is not None:
            return head_features(self.trained_backbone, task, *batch.model_inputs(self.card.inputs[0]))

        @torch.no_grad()
        def compute(rows: list[int]) -> list[Tensor]:
            assert isinstance(frozen, Backbone)
            index = on_device(np.array(rows), batch.valid)
            return head_features(frozen, task, *(x[index] for x in batch.model_inputs(self.card.inputs[0])))

        return self.cache.get(keys, compute)

    def forward(self, batch: Batch, survey: bool = False) -> dict[str, Tensor]:
        flips = (batch.uniform(2) < 0.5) & self.flips
        batch = flipped(batch, flips)
        logits = self.head(
            self.features(batch, list(zip(batch.keys, map(tuple, flips), strict=True))), batch.valid.shape[1:]
        )
        assert batch.target is not None
        if self.card.multilabel:
            return {"loss": F.binary_cross_entropy_with_logits(logits.float(), batch.target.float())}
        weight = None if self.class_weights is None else on_device(self.class_weights, logits)
        return {"loss": pixel_loss(logits, batch.target, weight=weight)}

    def export(self) -> tuple[nn.Module, ModelCard]:
        backbone = self.untrained.frozen
        if (trained := self.trained_backbone) is not None:
            backbone = twin(trained, lambda: build_backbone(trained.config))
        assert isinstance(backbone, Backbone)
        model = TaskModel(backbone, self.config)
        model.head = twin(self.head, lambda: model.head)
        return model.eval(), self.card

    def predictor(self, model: TaskModel) -> Callable[[Batch], Tensor] | None:
        """Validation through the cache, where the trunk is frozen."""
        if self.trained_backbone is not None:
            return None
        return lambda batch: model.head(self.features(batch, batch.keys), batch.valid.shape[1:])
