"""Stochastic depth that does no work on the rows it drops."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Each run of this many rows keeps a fixed number. Shapes are then the same at every step wherever a device holds
# whole runs, and the choice does not depend on how the rows are shared among devices.
RUN = 64


class Kept(NamedTuple):
    rows: Tensor
    scale: Tensor


def draw_kept(rates: Sequence[float], first_row: int, rows: int, seed: Sequence[int]) -> np.ndarray:
    """Which of the global rows [first_row, first_row + rows) each residual branch keeps: (branches, rows)."""
    runs = range(first_row // RUN, -(-(first_row + rows) // RUN))
    places = np.tile(np.arange(RUN), (len(rates), 1))
    ranks = np.concatenate([np.random.default_rng([*seed, run]).permuted(places, axis=1) for run in runs], axis=1)
    return (ranks < _kept_in_run(rates)[:, None])[:, first_row % RUN :][:, :rows]


def _kept_in_run(rates: Sequence[float]) -> np.ndarray:
    return np.rint(RUN * (1 - np.asarray(rates))).clip(min=1)


def kept_rows(mask: np.ndarray, rates: Sequence[float], device: torch.device) -> list[Kept | None]:
    """A mask from draw_kept as indices, counted on the host so that the device is never waited for."""
    indices = torch.from_numpy(np.nonzero(mask)[1].copy()).to(device, non_blocking=True).split(mask.sum(1).tolist())
    scales = (RUN / _kept_in_run(rates)).astype(np.float32)
    on_device = torch.from_numpy(scales).to(device, non_blocking=True)
    return [None if scales[i] == 1 else Kept(rows, on_device[i]) for i, rows in enumerate(indices)]


def add_branch(tokens: Tensor, branch: Callable[[Tensor], Tensor], kept: Kept | None) -> Tensor:
    if kept is None:
        return tokens + branch(tokens)
    return tokens.index_add(0, kept.rows, branch(tokens.index_select(0, kept.rows)).to(tokens.dtype) * kept.scale)
