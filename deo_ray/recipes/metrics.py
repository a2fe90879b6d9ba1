"""Scores, all from counts that add up over batches and ranks."""

from typing import Any

import torch
from torch import Tensor

from deo_ray.classes import UNLABELLED

METRICS = ("accuracy", "macro_iou", "micro_iou", "macro_f1", "micro_f1", "change_f1")


def confusion(predicted: Tensor, target: Tensor, classes: int) -> Tensor:
    """Counts (true, predicted), without the unlabelled."""
    counted = target != UNLABELLED
    return torch.bincount(target[counted].long() * classes + predicted[counted], minlength=classes**2).view(classes, -1)


def count(logits: Tensor, target: Tensor, multilabel: bool) -> Tensor:
    """A confusion matrix, or with several labels an image one of 2 x 2 for each class."""
    if multilabel:
        return torch.stack(
            [confusion((own > 0).long(), flags.long(), 2) for own, flags in zip(logits.T, target.T, strict=True)]
        )
    return confusion(logits.argmax(1), target, logits.shape[1])


def scores(counts: Tensor, classes: list[str]) -> dict[str, Any]:
    """A class that is neither present nor predicted has no score, and is left out of the macro means."""
    counts = counts.double().cpu()
    if counts.ndim == 3:
        hits, true, predicted = counts[:, 1, 1], counts[:, 1].sum(1), counts[:, :, 1].sum(1)
        accuracy = counts.diagonal(dim1=1, dim2=2).sum() / counts.sum()
    else:
        hits, true, predicted = counts.diagonal(), counts.sum(1), counts.sum(0)
        accuracy = hits.sum() / counts.sum()
    iou, f1 = hits / (true + predicted - hits), 2 * hits / (true + predicted)

    def number(value: Tensor) -> float | None:
        return None if value.isnan() else float(value)

    overall = {
        "accuracy": accuracy,
        "macro_iou": iou.nanmean(),
        "micro_iou": hits.sum() / (true + predicted - hits).sum(),
        "macro_f1": f1.nanmean(),
        "micro_f1": 2 * hits.sum() / (true + predicted).sum(),
    }
    by_class = {
        name: {"iou": number(iou[k]), "f1": number(f1[k]), "accuracy": number(hits[k] / true[k]), "count": int(true[k])}
        for k, name in enumerate(classes)
    }
    return {name: number(value) for name, value in overall.items()} | {"classes": by_class}


def change_f1(counts: Tensor) -> float:
    """F1 of any change against class 0, which is no change."""
    return float(2 * counts[1:, 1:].sum() / (counts[1:].sum() + counts[:, 1:].sum()).clamp(min=1))


def majority_counts(counts: Tensor, commonest: int) -> Tensor:
    """What the counts would be for a model that always names one class."""
    constant = torch.zeros_like(counts)
    if counts.ndim == 3:
        constant[:, :, 0] = counts.sum(2)
        constant[commonest] = constant[commonest].flip(1)
    else:
        constant[:, commonest] = counts.sum(1)
    return constant
