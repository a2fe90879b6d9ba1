"""Classes named in words, as evaluation, mapping and serving all put them to CAFe-DINO."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deo_ray.classes import Prompts, check_threshold


def encode_prompts(model: Any, prompts: Prompts) -> Tensor:
    with torch.no_grad():
        return model.encode_classes([prompts.phrasings[index] for index in prompts.in_fixed_order()])


def in_prompt_order(scores: Tensor, prompts: Prompts) -> Tensor:
    """From the model's order of classes back to the user's. scores: (batch, classes, h, w)."""
    return scores[:, torch.tensor(prompts.in_fixed_order()).argsort().tolist()]


def with_other(probabilities: Tensor, threshold: float, axis: int = 1) -> Tensor:
    """One more class, last, which wins wherever no other reaches the threshold."""
    check_threshold(threshold)
    return torch.cat([probabilities, torch.full_like(probabilities.narrow(axis, 0, 1), threshold)], dim=axis)


def sliding_logits(run: Callable[[Tensor], Tensor], x: Tensor, window: int, stride: int) -> Tensor:
    """The plain mean of overlapping windows' logits, as CAFe-DINO's paper scores it.

    The last window ends at the edge.
    """
    height, width = x.shape[2:]
    x = F.pad(x, (0, max(0, window - width), 0, max(0, window - height)))
    tops, lefts = (sorted({*range(0, side - window, stride), side - window}) for side in x.shape[2:])
    total, count = torch.zeros(()), x.new_zeros(x.shape[2:])
    for top in tops:
        row = run(torch.cat([x[..., top : top + window, left : left + window] for left in lefts])).float()
        total = total if total.ndim else row.new_zeros(len(x), row.shape[1], *x.shape[2:])
        for left, logits in zip(lefts, row.chunk(len(lefts)), strict=True):
            total[..., top : top + window, left : left + window] += logits
            count[top : top + window, left : left + window] += 1
    return (total / count)[..., :height, :width]
