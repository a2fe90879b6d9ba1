"""Split work so that its intermediate values stay small."""

from collections.abc import Callable

import torch
from torch import Tensor

# A CPU is fastest when a chunk stays in its cache, a GPU when there are few launches.
CPU_VALUES = 2**19
GPU_VALUES = 2**26


def in_chunks(work: Callable[[slice], Tensor], count: int, values_each: int, source: Tensor, dim: int = 0) -> Tensor:
    """Run `work` on slices of range(count) and join the results along `dim`.

    `values_each` is the size of the largest intermediate value for one item, and `source` is what `work` reads.
    """
    budget = CPU_VALUES if source.device.type == "cpu" else GPU_VALUES
    step = max(1, budget // values_each)
    # Autograd would keep every chunk, and build a full-size gradient of the source for each.
    if step >= count or (source.requires_grad and torch.is_grad_enabled()):
        return work(slice(0, count))
    first = work(slice(0, step))
    joined = first.new_empty(*first.shape[:dim], count, *first.shape[dim + 1 :])
    for start in range(0, count, step):
        part = work(slice(start, start + step)) if start else first
        joined.narrow(dim, start, part.shape[dim]).copy_(part)
    return joined
