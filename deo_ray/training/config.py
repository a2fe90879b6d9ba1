"""The settings that every training job shares."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from deo_ray.errors import InputError


def require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


@dataclass
class DataConfig:
    url: str | None = None
    splits: list[str] = field(default_factory=lambda: ["train"])  # "all" takes every split
    validation: str | None = "val"
    validation_url: str | None = None  # other shards to validate on, such as a benchmark for CAFe-DINO
    loader_processes: int | None = None  # for each worker; by default 4 beside a GPU, 1 for S3 and otherwise 0
    cache: str | None = None  # a folder on each node's own disk
    cache_gb: float = 50.0

    def __post_init__(self) -> None:
        require(bool(self.splits), "data.splits names no split")
        require(
            (self.loader_processes or 0) >= 0 and self.cache_gb >= 0,
            "data.loader_processes and data.cache_gb cannot be negative",
        )


@dataclass
class RunConfig:
    storage: str = "runs"
    name: str | None = None

    def __post_init__(self) -> None:
        plain = self.name is None or re.fullmatch(r"\w[\w.+=, -]*", self.name)
        require(bool(plain), f"run.name {self.name!r} must be a plain folder name")


@dataclass
class TrainConfig:
    steps: int | None = None  # overrides epochs
    epochs: float = 100
    batch_size: int = 1024  # over all workers
    micro_batch_size: int | None = None  # the most images that a worker holds at once
    workers: int | None = None  # by default one for each GPU, or one
    min_workers: int | None = None  # set it to go on with fewer when nodes are lost
    grow_every_seconds: float = 60  # how often a run that is short of workers looks for more
    cpus_per_worker: float | None = None
    use_gpu: bool | None = None  # by default, where the cluster has any or can add some
    zero_stage: int = 2
    seed: int = 0
    checkpoint_every: int = 500
    keep_checkpoints: int = 2
    log_every: int = 10
    log_keys: bool = False  # put the keys of each logged step's samples in metrics.jsonl
    validate_every: int | None = None  # steps; see each job for its default
    max_restarts: int = 10
    max_skipped_steps: int = 5  # in a row
    compile: bool = True  # on a GPU
    activation_checkpointing: bool = False

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if isinstance(value, int | float) and not isinstance(value, bool):
                least_is_zero = key in ("seed", "max_restarts")
                require(
                    math.isfinite(value) and (value >= 0 if least_is_zero else value > 0),
                    f"train.{key} cannot be {value}",
                )
        require(self.zero_stage in (1, 2, 3), f"train.zero_stage is 1, 2 or 3, not {self.zero_stage}")
        require(
            not self.min_workers or self.min_workers <= (self.workers or 0),
            "train.min_workers needs train.workers, at least as large",
        )

    def check_workers(self, workers: int) -> None:
        shareable = self.batch_size >= workers if self.min_workers else self.batch_size % workers == 0
        require(
            shareable,
            f"{workers} workers cannot share train.batch_size={self.batch_size}. Make it a multiple of {workers}",
        )
        for count in range(self.min_workers or workers, workers + 1):
            require(
                self.batch_size // count >= self.micro_batches(count),
                f"train.micro_batch_size={self.micro_batch_size} is too small for {count} workers with uneven shares",
            )

    def micro_batches(self, workers: int) -> int:
        return math.ceil(math.ceil(self.batch_size / workers) / (self.micro_batch_size or self.batch_size))


@dataclass
class OptimConfig:
    """AdamW, with a linear warm-up and then cosine schedules."""

    lr: float = 5e-4
    lr_batch: int | None = 256  # lr is for this batch size, and scales in proportion; None leaves it alone
    first_lr_share: float = 0.0
    final_lr: float = 1e-6
    warmup: float = 0.1  # share of the run
    weight_decay: float = 0.04
    final_weight_decay: float = 0.4
    clip: float = 3.0  # 0 turns it off
    clip_each_tensor: bool = False

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            require(value is None or 0 <= value < math.inf, f"optim.{key} cannot be {value}")
        require(self.warmup < 1, "optim.warmup is a share of the run, below 1")


def flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
