"""Classes named in words, as evaluation, mapping and serving all put them to CAFe-DINO."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deo_ray.classes import check_names, fold, tidy
from deo_ray.errors import InputError

MAX_PROMPTED_CLASSES = 1024
MAX_PHRASINGS = 16


@dataclass(frozen=True)
class Prompts:
    names: tuple[str, ...]
    phrasings: tuple[tuple[str, ...], ...]

    @staticmethod
    def parse(entries: Sequence[str]) -> "Prompts":
        """Each entry is a class: "road", or "road|street|highway", which is named by its first phrasing."""
        phrasings = tuple(tuple(tidy(phrase) for phrase in entry.split("|")) for entry in entries)
        names = check_names([own[0] for own in phrasings], MAX_PROMPTED_CLASSES)
        for own in phrasings:
            if "" in own or len(own) > MAX_PHRASINGS:
                raise InputError(f"the class {own[0]!r} has a blank phrasing, or more than {MAX_PHRASINGS}")
        return Prompts(tuple(names), phrasings)

    def in_fixed_order(self) -> list[int]:
        """AnyUp's output depends on the order of the classes, so the model always sees them sorted."""
        return sorted(range(len(self.names)), key=lambda index: sorted(map(fold, self.phrasings[index])))

    def encode(self, model: Any) -> Tensor:
        with torch.no_grad():
            return model.encode_classes([self.phrasings[index] for index in self.in_fixed_order()])

    def restore_order(self, logits: Tensor) -> Tensor:
        return logits[:, torch.tensor(self.in_fixed_order()).argsort().tolist()]

    def bind(self, model: Any) -> Callable[[Tensor], Tensor]:
        """From normalised images to logits for these classes, in their order."""
        text = self.encode(model)
        return lambda x: self.restore_order(model(x, text))


def with_other(probabilities: Tensor, threshold: float, axis: int = 1) -> Tensor:
    """One more class, last, which wins wherever no other reaches the threshold."""
    if not 0 < threshold < 1:
        raise InputError(f"--threshold is a probability between 0 and 1, not {threshold}")
    return torch.cat([probabilities, torch.full_like(probabilities.narrow(axis, 0, 1), threshold)], dim=axis)


def sliding_logits(run: Callable[[Tensor], Tensor], x: Tensor, window: int, stride: int) -> Tensor:
    """The plain mean of overlapping windows' logits, as CAFe-DINO's paper scores it. The last window ends at the edge."""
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
