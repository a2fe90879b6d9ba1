"""Reusing memory in inference, where fresh pages cost a CPU as much as the arithmetic."""

from collections import defaultdict

from torch import Tensor


class Spares:
    """Used-up tensors, kept for the `out` argument of later steps. Autograd and autocast cannot use them."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._by_shape: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)

    def take(self, *shape: int) -> Tensor | None:
        spares = self._by_shape[shape]
        return spares.pop() if spares else None

    def give(self, *tensors: Tensor) -> None:
        if self.enabled:
            for tensor in tensors:
                self._by_shape[tuple(tensor.shape)].append(tensor)
