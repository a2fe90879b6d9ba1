"""One trial: which job it is, and its driver, a real Ray Train run or a replay of one that is already over."""

import copy
from contextlib import chdir
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.integration.ray_train import TuneReportCallback
from ray.tune.search.repeater import TRIAL_INDEX

from deo_ray import storage
from deo_ray.distributed.train import fit, is_finished
from deo_ray.errors import InputError
from deo_ray.training.config import TrainConfig
from deo_ray.training.job import Job
from deo_ray.training.logs import read_metrics, reportable
from deo_ray.training.sweeps.definition import Settings, Sweep, label, settings_name
from deo_ray.training.sweeps.trials import Trial

CAUSE = "error.txt"  # Tune tells its callbacks that a trial failed before it knows why


@dataclass
class Plan:
    sweep: Sweep
    metric: str
    jobs: dict[str, Job]  # each row's, checked, for the first seed
    earlier: dict[str, Trial]
    size: TrainConfig  # for rows that a searcher has yet to propose
    folder: Path = field(default_factory=Path.cwd)  # where relative paths start; Tune runs a trial elsewhere

    def row_of(self, trial: Trial) -> str | None:
        """What the sweep, as it is now, calls a recorded trial. None where it has no such trial."""
        if trial.seed >= self.sweep.seeds:
            return None
        if self.sweep.search == "optuna":
            return trial.row if trial.own.keys() == self.sweep.space.keys() else None
        return self._rows_by_settings.get(settings_name(trial.own))

    @cached_property
    def _rows_by_settings(self) -> dict[str, str]:
        return {settings_name(own): row for row, own in self.sweep.points().items()}

    def blank_trial(self, config: dict[str, Any]) -> Trial:
        row, own, seed = self._row(config)
        settings = self.sweep.trial_settings(own, seed)
        return Trial(row, own, seed, f"{settings['run.storage']}/{settings['run.name']}", "")

    def _row(self, config: dict[str, Any]) -> tuple[str, Settings, int]:
        if listed := config.get("trial"):
            return listed["row"], self.sweep.points()[listed["row"]], listed["seed"]
        own = {key: config[key] for key in self.sweep.space}
        return label(own), own, config[TRIAL_INDEX]

    def trial_for(self, config: dict[str, Any]) -> tuple[Job, Trial]:
        row, own, seed = self._row(config)
        if row not in self.jobs:
            self.jobs[row] = job = self.sweep.trial_job(own, 0)
            job.train.use_gpu, job.train.cpus_per_worker = self.size.use_gpu, self.size.cpus_per_worker
            job.train.workers = job.train.workers or self.size.workers
        job, settings = copy.deepcopy(self.jobs[row]), self.sweep.trial_settings(own, seed)
        job.run.name, job.train.seed = settings["run.name"], settings["train.seed"]
        identity = storage.digest(job.identity(job.open_shards()))
        trial = self.earlier.get(job.run.name or "")
        if trial and trial.identity != identity and trial.status != "failed":
            raise InputError(
                f"{self.sweep.folder} holds a sweep with other settings. Restore them to resume it, "
                "or give another run.name"
            )
        return job, trial if trial and trial.identity == identity else Trial(row, own, seed, job.folder, identity)


def run_trial(config: dict[str, Any], plan: Plan) -> None:
    note = f"{plan.blank_trial(config).folder}/{CAUSE}"
    storage.remove(note)
    try:
        _run_or_replay(config, plan)
    except Exception as error:
        storage.write_bytes(note, str(error).encode())
        raise


def _run_or_replay(config: dict[str, Any], plan: Plan) -> None:
    with chdir(plan.folder):
        job, trial = plan.trial_for(config)
    curve = trial.curve
    if not trial.is_over:
        if not is_finished(job):
            fit(job, [TuneReportCallback()])
            return
        # It finished while no driver was listening.
        curve = [reportable(row, job.steps) for row in read_metrics(job.folder) if plan.metric in row]
    # The searcher and ASHA learn of earlier trials by hearing their results again.
    for point in curve:
        tune.report(dict(point))
