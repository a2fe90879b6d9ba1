"""Reusing memory, since fresh pages cost a CPU as much as the arithmetic."""

import ctypes
import platform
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


def keep_freed_memory() -> None:
    """For a process that trains on a CPU. glibc returns large blocks to the kernel, which must then zero them again
    in every step: a tenth of the time.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
