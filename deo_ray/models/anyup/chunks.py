"""Split work so that its intermediate values stay small."""

from collections.abc import Callable

import torch
from torch import Tensor

# A CPU is fastest when a chunk stays in its cache, a GPU when there are few launches.
CPU_VALUES = 2**19
GPU_VALUES = 2**24


def chunk_length(values_each: int, device: torch.device) -> int:
    """How many items to take at once, when the largest intermediate value of one has `values_each` elements."""
    return max(1, (CPU_VALUES if device.type == "cpu" else GPU_VALUES) // values_each)


def in_chunks(work: Callable[[slice], Tensor], count: int, values_each: int, source: Tensor, dim: int = 0) -> Tensor:
    """Run `work` on slices of range(count) and join the results along `dim`. `source` is what `work` reads."""
    step = chunk_length(values_each, source.device)
    # Autograd would keep every chunk, and build a full-size gradient of the source for each.
    if step >= count or (source.requires_grad and torch.is_grad_enabled()):
        return work(slice(0, count))
    first = work(slice(0, step))
    joined = first.new_empty(*first.shape[:dim], count, *first.shape[dim + 1 :])
    for start in range(0, count, step):
        part = work(slice(start, start + step)) if start else first
        joined.narrow(dim, start, part.shape[dim]).copy_(part)
    return joined
