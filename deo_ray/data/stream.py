"""The order of samples: a function of the seed and the step alone, whatever the number of workers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from deo_ray.data.shards import Shards
from deo_ray.errors import DeoRayError
from deo_ray.recipes.base import Batch


@lru_cache(maxsize=2)
def _epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def sample_order(count: int, seed: int, start: int, stop: int) -> np.ndarray:
    """Which samples stand at these places of the run. Epochs follow each other with no remainder."""
    return np.array([_epoch_order(count, seed, place // count)[place % count] for place in range(start, stop)])


def shares(start: int, stop: int, parts: int) -> list[tuple[int, int]]:
    return list(pairwise(start + (stop - start) * part // parts for part in range(parts + 1)))


@dataclass
class Steps(Dataset[list[Batch] | DeoRayError]):
    """One rank's micro-batches of each step."""

    shards: Shards
    rows: np.ndarray
    seed: int
    batch_size: int
    rank: int = 0
    ranks: int = 1
    micro_batches: int = 1

    def __getitem__(self, step: int) -> list[Batch] | DeoRayError:
        batches, origin = [], step * self.batch_size
        for start, stop in shares(*shares(0, self.batch_size, self.ranks)[self.rank], self.micro_batches):
            try:
                batch = self.shards.batch(
                    self.rows[sample_order(len(self.rows), self.seed, origin + start, origin + stop)]
                )
            except DeoRayError as error:
                return error  # a loader process would wrap it in its traceback
            batches.append(replace(batch, seed=self.seed, step=step, first=start, total=self.batch_size))
        return batches

    def stream(self, steps: range, processes: int) -> Iterator[list[Batch]]:
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=processes,
            pin_memory=torch.cuda.is_available(),
            generator=torch.Generator(),
        )
        for batches in loader:
            if isinstance(batches, DeoRayError):
                raise batches
            yield batches


def in_order(shards: Shards, rows: np.ndarray, device: torch.device, pixels: int = 2**18) -> Iterator[Batch]:
    """Each of these samples once, in batches of about this many pixels on a CPU."""
    size = max(1, pixels * (1 if device.type == "cpu" else 8) // int(np.prod(shards.manifest.shape)))
    for start in range(0, len(rows), size):
        yield shards.batch(rows[start : start + size]).to(device)


def own_share(rows: np.ndarray) -> np.ndarray:
    """This rank's part. The parts cover every row once, and some may be empty."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return rows[slice(*shares(0, len(rows), ranks)[rank])]
