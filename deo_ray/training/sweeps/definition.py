"""A sweep: which job, which of its settings vary, and how they are searched."""

import math
import random
from dataclasses import dataclass, field
from importlib import resources
from itertools import product
from typing import Any

import yaml
from omegaconf import OmegaConf

from deo_ray import storage
from deo_ray.errors import InputError
from deo_ray.training.config import flattened, require
from deo_ray.training.job import Job
from deo_ray.training.presets import apply_settings, compose_job, preset_names

MAX_TRIALS = 10_000
VALIDATIONS = 4
Settings = dict[str, Any]


@dataclass
class Sweep:
    job: str = "pretrain"
    about: str = ""
    settings: Any = None  # of every trial
    variants: Any = None  # a row's name: its settings
    grid: Any = None  # key: values; every combination is tried in every variant
    space: Any = None  # key: {log: [low, high]}, {uniform: [low, high]}, {int: [low, high]} or {choice: [...]}
    search: str = "random"  # of the space: random or optuna
    samples: int = 8  # drawn from the space
    seeds: int = 3
    asha: bool = False  # stop the worse half of the trials at a quarter and a half of their steps
    metric: str | None = None  # a held-out score; by default the linear probe, or the job's own
    max_hours: float | None = None
    max_gpu_hours: float | None = None
    concurrent: int | None = None  # by default as many trials as fit
    loggers: list[str] = field(default_factory=list)  # mlflow, wandb
    name: str = ""  # as it was asked for

    def __post_init__(self) -> None:
        self.job, self.search = self.job.lower(), self.search.lower()
        for part in ("settings", "variants", "grid", "space"):
            setattr(self, part, getattr(self, part) or {})
            require(isinstance(getattr(self, part), dict), f"a sweep's {part} is a mapping of keys to values")
        require(
            all(isinstance(own, dict | None) for own in self.variants.values()),
            "each variant is a mapping of keys to values",
        )
        self.settings, self.grid = flattened(self.settings), flattened(self.grid)
        self.variants = {str(name): flattened(own or {}) for name, own in self.variants.items()}
        require(
            len(set(map(settings_name, self.variants.values()))) == len(self.variants),
            "two of the sweep's variants have the same settings",
        )
        for key, values in self.grid.items():
            require(isinstance(values, list) and bool(values), f"the grid's {key} needs a list of values")
        self.space = {key: _checked_range(key, spec) for key, spec in self.space.items()}
        require(bool(self.variants or self.grid or self.space), "a sweep needs variants, a grid or a space")
        require(
            self.search in ("random", "optuna"),
            f"sweep.search is random or optuna, not {self.search!r}. A grid needs neither",
        )
        require(
            self.search != "optuna" or bool(self.space and not self.variants and not self.grid),
            "Optuna searches a space, with no variants or grid",
        )
        require(set(self.loggers) <= {"mlflow", "wandb"}, "sweep.loggers may hold mlflow and wandb")
        for key in ("samples", "seeds", "max_hours", "max_gpu_hours", "concurrent"):
            require(getattr(self, key) is None or getattr(self, key) > 0, f"sweep.{key} must be above 0")
        require(
            self.trial_count <= MAX_TRIALS,
            f"this sweep has {self.trial_count:,} trials, and the limit is {MAX_TRIALS:,}",
        )
        require("train.seed" not in self.swept_keys, "seeds are repeated by sweep.seeds, so train.seed is not swept")

    @property
    def trial_count(self) -> int:
        """At most: a draw that repeats another is left out."""
        rows = max(1, len(self.variants)) * math.prod(map(len, self.grid.values()))
        return rows * (self.samples if self.space else 1) * self.seeds

    @property
    def swept_keys(self) -> list[str]:
        return list(dict.fromkeys([*(key for own in self.variants.values() for key in own), *self.grid, *self.space]))

    @property
    def folder(self) -> str:
        return f"{self.settings['run.storage']}/{self.settings['run.name']}"

    def points(self) -> dict[str, Settings]:
        """Each row's name and own settings. Draws are seeded, so a rerun meets the same ones."""
        draws = random.Random(0)
        drawn = [
            {key: _draw(draws, *spec) for key, spec in self.space.items()}
            for _ in range(self.samples if self.space else 1)
        ]
        rows = {}
        for (name, own), values, sample in product(
            (self.variants or {"": {}}).items(), product(*self.grid.values()), drawn
        ):
            varied = dict(zip(self.grid, values, strict=True)) | sample
            rows[" ".join(filter(None, [name, label(varied)]))] = own | varied
        return rows

    def extremes(self) -> list[Settings]:
        """The ends of every range and each choice, to be checked before any is drawn."""
        return [{key: value} for key, (_, values) in self.space.items() for value in values]

    def trial_settings(self, own: Settings, seed: int) -> Settings:
        """A relative data.url in a variant names a shard set beside the sweep's."""
        if isinstance(url := own.get("data.url"), str) and url.startswith("../") and self.settings.get("data.url"):
            own = own | {"data.url": storage.parent(self.settings["data.url"]) + url[2:]}
        settings = self.settings | own | {"train.seed": int(self.settings.get("train.seed", 0)) + seed}
        return settings | {"run.storage": f"{self.folder}/trials", "run.name": f"{settings_name(own)}-seed{seed}"}

    def trial_job(self, own: Settings, seed: int) -> Job:
        job: Job = compose_job(self.job, self.trial_settings(own, seed))
        require(job.data.validation is not None, "trials are ranked on held-out data, so a sweep needs data.validation")
        job.locate()
        job.train.validate_every = job.train.validate_every or max(1, job.steps // VALIDATIONS)
        job.prepare()
        return job


def settings_name(settings: Settings) -> str:
    return storage.digest(sorted((key, str(value)) for key, value in settings.items()))[:10]


def label(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def _checked_range(key: str, spec: Any) -> tuple[str, list[Any]]:
    kind, values = next(iter(spec.items())) if isinstance(spec, dict) and len(spec) == 1 else (None, None)
    is_range = (
        isinstance(values, list)
        and len(values) == 2
        and all(isinstance(v, int | float) for v in values)
        and values[0] < values[1]
        and (kind != "int" or all(value == int(value) for value in values))
    )
    if not (
        isinstance(values, list)
        and values
        and (kind == "choice" or (kind in ("uniform", "int", "log") and is_range and (kind != "log" or values[0] > 0)))
    ):
        raise InputError(
            f"the space's {key} must be like {{log: [1e-4, 1e-2]}}, {{uniform: [0, 1]}}, "
            f"{{int: [1, 4]}} or {{choice: [a, b]}}"
        )
    return str(kind), list(map(int, values)) if kind == "int" else values


def _draw(draws: random.Random, kind: str, values: list[Any]) -> Any:
    if kind in ("choice", "int"):
        return draws.choice(values) if kind == "choice" else draws.randint(*values)
    return float(f"{math.exp(draws.uniform(*map(math.log, values))) if kind == 'log' else draws.uniform(*values):.3g}")


def _read_definition(name: str) -> Settings:
    if name.lower().endswith((".yaml", ".yml")):
        text = storage.read_text(storage.absolute(name))
    elif name in preset_names("sweep"):
        text = (resources.files("deo_ray.conf") / "sweep" / f"{name}.yaml").read_text()
    else:
        raise InputError(f"give sweep=<a .yaml file, or one of {', '.join(preset_names('sweep'))}>")
    try:
        content = OmegaConf.to_container(OmegaConf.create(text))
    except (yaml.YAMLError, AssertionError) as error:
        raise InputError(f"{name} is not a YAML mapping: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{name} is not a YAML mapping")
    return {str(key): value for key, value in content.items()}


def compose_sweep(settings: Settings) -> Sweep:
    """sweep=<name>; sweep.<key> sets the sweep's own keys, and every other key is the job's."""
    name = str(settings.get("sweep") or "")
    own = _read_definition(name) | {
        key.removeprefix("sweep."): value for key, value in settings.items() if key.startswith("sweep.")
    }
    sweep: Sweep = apply_settings(OmegaConf.structured(Sweep), own | {"name": name})
    given = {key: value for key, value in settings.items() if key.split(".")[0] != "sweep"}
    if fixed := [key for key in given if key in sweep.swept_keys and key != "data.url"]:
        raise InputError(f"{fixed[0]} is what this sweep varies, so it cannot be set too")
    sweep.settings = (
        {"run.storage": "runs", "run.name": "sweep-" + storage.name(name).rsplit(".", 1)[0]} | sweep.settings | given
    )
    require(str(sweep.settings.get("train.seed", 0)).isdigit(), "train.seed is a whole number")
    return sweep
