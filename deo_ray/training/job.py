"""A job is a recipe's settings together with the data, the optimiser and the place where the run is kept."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from deo_ray import __version__, storage
from deo_ray.data.shards import Shards
from deo_ray.errors import InputError
from deo_ray.models.card import ModelCard
from deo_ray.recipes.base import Recipe
from deo_ray.training.config import DataConfig, OptimConfig, RunConfig, TrainConfig, flattened, require

# These decide how a run is carried out, not what it computes, so they may change when it resumes.
FREE_SETTINGS = (
    "run.",
    "data.url",
    "data.loader_processes",
    "data.cache",
    "train.epochs",  # train.steps is derived from it
    "train.micro_batch_size",
    "train.workers",
    "train.min_workers",
    "train.grow_every_seconds",
    "train.cpus_per_worker",
    "train.use_gpu",
    "train.zero_stage",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.log_",
    "train.max_",
    "train.compile",
    "train.activation_checkpointing",
    "teacher.weights",  # its checksum counts instead
    "head.cache_gb",
)


@dataclass
class Job:
    name: ClassVar[str]

    preset: str = "small"
    data: DataConfig = field(default_factory=DataConfig)
    run: RunConfig = field(default_factory=RunConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)

    @property
    def folder(self) -> str:
        return f"{self.run.storage}/{self.run.name}"

    @property
    def steps(self) -> int:
        assert self.train.steps is not None, "prepare() sets it"
        return self.train.steps

    def open_shards(self) -> Shards:
        require(
            self.data.url is not None, f"preset={self.preset} needs data.url: the place that `deo-ray shard` wrote to"
        )
        return Shards(self.data.url or "", self.data.cache, self.data.cache_gb * 1e9)

    def prepare(self) -> Shards:
        """On the driver: refuse whatever cannot work, weights included, before a worker is reserved."""
        shards = self.locate()
        self.check(shards)
        return shards

    def locate(self) -> Shards:
        """Make locations absolute, and fill in what follows from the data."""
        self.run.storage, self.run.name = (
            storage.absolute(self.run.storage),
            self.run.name or f"{self.name}-{self.preset}",
        )
        storage.check_bucket(self.run.storage)
        self.data.url = self.data.url and storage.absolute(self.data.url)
        self.data.validation_url = self.data.validation_url and storage.absolute(self.data.validation_url)
        self.data.cache = self.data.cache and storage.absolute(self.data.cache)
        shards = self.open_shards()
        shards.check_complete()
        if self.train.workers:
            self.train.check_workers(self.train.workers)
        samples = len(shards.rows(self.data.splits))
        self.train.steps = self.train.steps or math.ceil(self.train.epochs * samples / self.train.batch_size)
        return shards

    def validation_set(self, shards: Shards) -> tuple[Shards, np.ndarray]:
        """The shards that validate, and their held-out rows."""
        assert self.data.validation is not None
        if self.data.validation_url not in (None, self.data.url):
            shards = Shards(self.data.validation_url or "")
        elif {"all", self.data.validation} & set(self.data.splits):
            raise InputError(
                f"data.splits includes {self.data.validation!r}, which validates. Set data.validation=null"
            )
        return shards, shards.rows([self.data.validation])

    def identity(self, shards: Shards) -> dict[str, Any]:
        """The settings and samples that decide the scores."""
        settings = {key: value for key, value in flattened(asdict(self)).items() if not key.startswith(FREE_SETTINGS)}
        samples = shards.content_hash(shards.rows(self.data.splits))
        return json.loads(json.dumps({"job": self.name, "samples": samples, **settings}))

    def run_identity(self, shards: Shards, workers: int | None = None) -> dict[str, Any]:
        """Everything that decides the model, on these workers where they are known. Resuming needs it unchanged."""
        return self.identity(shards)

    def provenance(self, shards: Shards) -> dict[str, Any]:
        return {"deo_ray": __version__, "data": shards.url, "settings": self.identity(shards)}

    def check(self, shards: Shards) -> None:
        """The job's own part of prepare()."""
        raise NotImplementedError

    def build(self, shards: Shards) -> Recipe:
        raise NotImplementedError

    def best_by(self) -> str | None:
        """The validation score that chooses the exported model. None exports the last."""
        return None

    def scores(self) -> tuple[str, ...]:
        """The names of what validate() gives, the usual one first."""
        raise NotImplementedError

    def baselines(self, shards: Shards) -> dict[str, Callable[[], dict[str, float]]]:
        """Ways to the validation scores that training has to beat. Jobs that share a baseline give it one name."""
        return {"untrained": partial(self.untrained_scores, shards)}

    def untrained_scores(self, shards: Shards) -> dict[str, float]:
        torch.manual_seed(self.train.seed)
        recipe = self.build(shards)
        return self.validate(recipe, *recipe.export(), shards, torch.device("cpu"))

    def validate(
        self, recipe: Recipe, model: nn.Module, card: ModelCard, shards: Shards, device: torch.device
    ) -> dict[str, float]:
        """Scores of an exported model. Every rank calls it, and gets the same."""
        raise NotImplementedError
