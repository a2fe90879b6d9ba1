"""Sweeps on Ray Tune. Each trial is a Ray Train run; a rerun trains only what is not over."""

import copy
import importlib.util
import math
import os
import time
from dataclasses import dataclass
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater
from ray.tune.search.repeater import TRIAL_INDEX

from deo_ray import storage
from deo_ray.console import say
from deo_ray.distributed import cluster
from deo_ray.distributed.train import fit_to_cluster
from deo_ray.distributed.trial import CAUSE, run_trial
from deo_ray.errors import DeoRayError, InputError, TrainingError
from deo_ray.training.config import TrainConfig, require
from deo_ray.training.job import Job
from deo_ray.training.sweeps import report
from deo_ray.training.sweeps.definition import Settings, Sweep, label
from deo_ray.training.sweeps.trials import Trial, ranked, read_trials

# A trial's driver only waits. Were it to reserve a CPU, a cluster that fits one trial could never start its workers.
DRIVER_RESOURCES = {"CPU": 0, "memory": 2**27}
CURVE_KEYS = ("step", "percent", "loss", "feature_rank")


@dataclass
class Plan:
    sweep: Sweep
    metric: str
    jobs: dict[str, Job]  # each row's, checked, for the first seed
    earlier: dict[str, Trial]
    size: TrainConfig  # for rows that a searcher has yet to propose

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


class Recorder(tune.Callback):
    """Keeps each trial's record in storage, and its running cost."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.trials = plan, dict(plan.earlier)
        self._running: dict[str, tuple[Trial, int, float]] = {}  # its record, its GPUs, and when they were last counted

    def gpu_hours(self) -> float:
        for trial_id, (record, gpus, since) in self._running.items():
            record.gpu_hours += gpus * (time.time() - since) / 3600
            self._running[trial_id] = (record, gpus, time.time())
        return sum(record.gpu_hours for record in self.trials.values())

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        try:
            job, record = self.plan.trial_for(trial.config)
        except DeoRayError as error:
            say(f"{label(trial.config)}: {error}")  # a searcher proposed settings that do not go together
            return
        if not record.is_over:
            record.status, record.error = "running", None
            self.trials[storage.name(record.folder)] = record
            self._running[trial.trial_id] = (record, (job.train.workers or 1) * bool(job.train.use_gpu), time.time())

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        if trial.trial_id in self._running and self.plan.metric in result:
            record = self._running[trial.trial_id][0]
            point = {
                k: v
                for k, v in result.items()
                if (k in CURVE_KEYS or k.startswith("val_")) and v is not None and math.isfinite(v)
            }
            record.curve = [*(earlier for earlier in record.curve if earlier["step"] < point["step"]), point]
            record.status = "done" if point["percent"] == 100 else "running"
            self.gpu_hours()
            record.save(self.plan.sweep.folder)

    def _end(self, trial: Any, status: str, error: str | None = None) -> None:
        self.gpu_hours()
        if ended := self._running.pop(trial.trial_id, None):
            record = ended[0]
            record.status, record.error = ("done", None) if record.status == "done" else (status, error)
            record.save(self.plan.sweep.folder)
            outcome = record.error or (
                f"{self.plan.metric} {record.curve[-1][self.plan.metric]:.3f}" if record.curve else ""
            )
            say(f"{record.row}, seed {record.seed}: {record.status}, {outcome}")

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._end(trial, "stopped" if self.plan.sweep.asha and not self.over_budget() else "running")

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if trial.trial_id in self._running:
            note = f"{self._running[trial.trial_id][0].folder}/{CAUSE}"
            self._end(trial, "failed", storage.read_text(note) if storage.exists(note) else "its driver died")

    def over_budget(self) -> bool:
        return self.gpu_hours() >= (self.plan.sweep.max_gpu_hours or math.inf)


class _Budget(tune.Stopper):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.recorder.over_budget()


def _check(sweep: Sweep) -> dict[str, Job]:
    """Every row as a job, refused now if it would be refused later."""
    for key in ("run.storage", "data.url"):
        if sweep.settings.get(key):
            sweep.settings[key] = storage.absolute(
                cluster.lasting(sweep.settings[key]) if key == "run.storage" else sweep.settings[key]
            )
    for name in sweep.loggers:
        require(
            importlib.util.find_spec(name) is not None,
            f"sweep.loggers names {name}, which is not installed: pip install {name}",
        )
    return {} if sweep.search == "optuna" else {row: sweep.trial_job(own, 0) for row, own in sweep.points().items()}


def _size_trials(jobs: list[Job]) -> int:
    """Give each trial one worker unless it asks for more, and say how many trials fit at once."""
    for job in jobs:
        job.train.workers = job.train.workers or 1
        asked = job.train.cpus_per_worker
        fit_to_cluster(job.train)
        job.train.cpus_per_worker = asked or min(1.0, job.train.cpus_per_worker or 1)
    fits = []
    for train in (job.train for job in jobs):
        places = sum(cores // (train.cpus_per_worker or 1) for cores in cluster.node_resources("CPU"))
        fits.append(
            min(places, sum(cluster.node_resources("GPU")) if train.use_gpu else places) // (train.workers or 1)
        )
    return max(1, int(min(fits)))


def _loggers(sweep: Sweep) -> list[Any]:
    callbacks, name = [], sweep.settings["run.name"]
    if "mlflow" in sweep.loggers:
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        callbacks.append(MLflowLoggerCallback(experiment_name=name))
    if "wandb" in sweep.loggers:
        from ray.air.integrations.wandb import WandbLoggerCallback

        callbacks.append(WandbLoggerCallback(project=os.environ.get("WANDB_PROJECT", "deo-ray"), group=name))
    return callbacks


def _search(plan: Plan, at_once: int) -> tuple[dict[str, Any], Any, int]:
    """Tune's space, searcher and number of trials. The searcher holds the limit: Tune ignores its own for a grid."""
    sweep = plan.sweep
    if sweep.search == "optuna":
        from ray.tune.search.optuna import OptunaSearch

        ranges = {"log": tune.loguniform, "uniform": tune.uniform, "int": lambda low, high: tune.randint(low, high + 1)}
        space = {
            key: tune.choice(values) if kind == "choice" else ranges[kind](*values)
            for key, (kind, values) in sweep.space.items()
        }
        known = list({trial.row: trial.own for trial in plan.earlier.values()}.values())
        searcher = OptunaSearch(space, plan.metric, "max", points_to_evaluate=known or None, seed=len(known))
        return {}, ConcurrencyLimiter(Repeater(searcher, sweep.seeds), at_once), sweep.trial_count
    # Seed by seed, so that a sweep that is cut short has tried every row. The row's settings show in TensorBoard.
    configs = [{"row": row, "seed": seed, **own} for seed in range(sweep.seeds) for row, own in sweep.points().items()]
    waiting = [config for config in configs if not plan.trial_for({"trial": config})[1].is_over]
    configs = [config for config in configs if config not in waiting] * bool(sweep.asha and waiting) + waiting
    return {"trial": tune.grid_search(configs)}, BasicVariantGenerator(max_concurrent=at_once), int(bool(configs))


def run_sweep(sweep: Sweep) -> str:
    """Run what is left of a sweep, and give the location of its report."""
    jobs = _check(sweep)
    checked = [*jobs.values(), *(sweep.trial_job(own, 0) for own in sweep.extremes())]
    metric = sweep.metric or checked[0].scores()[0]
    require(
        metric in checked[0].scores(),
        f"sweep.metric is a held-out score, one of {', '.join(checked[0].scores())}; never the loss",
    )
    os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")
    with cluster.connected(dashboard=True):
        fits = _size_trials(checked)
        plan = Plan(sweep, f"val_{metric}", jobs, read_trials(sweep.folder), checked[0].train)
        at_once = (sweep.concurrent or fits) if cluster.can_grow() else min(sweep.concurrent or fits, fits)
        recorder, (space, searcher, samples) = Recorder(plan), _search(plan, at_once)
        if samples and not recorder.over_budget():
            say(
                f"{sweep.trial_count} trials, {sum(t.is_over for t in plan.earlier.values())} already over, "
                f"{at_once} at a time, in {sweep.folder}"
            )
            settings = tune.TuneConfig(
                search_alg=searcher,
                scheduler=ASHAScheduler("percent", plan.metric, "max", max_t=199, grace_period=24, reduction_factor=2)
                if sweep.asha
                else None,
                num_samples=samples,
                time_budget_s=sweep.max_hours and 3600 * sweep.max_hours,
                trial_dirname_creator=lambda trial: trial.trial_id,
            )
            run = tune.RunConfig(
                name=time.strftime("%Y%m%d-%H%M%S"),
                callbacks=[recorder, *_loggers(sweep)],
                stop=_Budget(recorder),
                verbose=0,
                **cluster.ray_storage(f"{sweep.folder}/tune"),
            )
            trainable = tune.with_resources(
                tune.with_parameters(run_trial, plan=plan), tune.PlacementGroupFactory([DRIVER_RESOURCES])
            )
            tune.Tuner(trainable, param_space=space, tune_config=settings, run_config=run).fit()
    trials = [
        trial
        for trial in recorder.trials.values()
        if sweep.search == "optuna" or (trial.row in jobs and trial.seed < sweep.seeds)
    ]
    baselines = {name: scores[metric] for name, scores in checked[0].baselines(checked[0].open_shards()).items()}
    url = report.write_report(sweep, trials, plan.metric, baselines)
    for line in report.table(ranked(trials, plan.metric)):
        print("  ".join(line))
    if failed := sum(trial.status == "failed" for trial in trials):
        raise TrainingError(
            f"{failed} of {len(trials)} trials failed; {url} has their causes. The same command tries them again"
        )
    return url
