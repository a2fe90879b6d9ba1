"""Sweeps on Ray Tune. Each trial is a Ray Train run; a rerun trains only what is not over."""

import importlib.util
import math
import os
import time
from dataclasses import replace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler

from deo_ray import storage
from deo_ray.console import say
from deo_ray.distributed import cluster
from deo_ray.distributed.recorder import Budget, Recorder
from deo_ray.distributed.reservations import Releaser
from deo_ray.distributed.search import plan_search
from deo_ray.distributed.train import fit_to_cluster
from deo_ray.distributed.trial import Plan, run_trial
from deo_ray.errors import TrainingError
from deo_ray.training.config import require
from deo_ray.training.job import Job
from deo_ray.training.sweeps import report
from deo_ray.training.sweeps.definition import Sweep
from deo_ray.training.sweeps.trials import Trial, ranked, read_trials

DRIVER_BYTES = 1.5e9  # of a trial's driver and Ray Train's controller


def _driver_resources() -> dict[str, float]:
    """A trial's driver only waits. It stays beside the sweep's, since the workers' nodes come and go.

    Were it to reserve a CPU, a cluster that fits one trial could never start its workers.
    """
    node = cluster.own_node()
    return {f"node:{node['NodeManagerAddress']}": 0.001, "memory": int(min(DRIVER_BYTES, node["Resources"]["memory"]))}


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
        if train.use_gpu:
            places = max(min(places, sum(cluster.node_resources("GPU"))), math.prod(cluster.gpu_nodes()))
        fits.append(places // (train.workers or 1))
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


def _write_report(plan: Plan, trials: list[Trial], jobs: list[Job]) -> str:
    trials = [replace(trial, row=row) for trial in trials if (row := plan.row_of(trial))]
    url = report.write_report(plan.sweep, trials, plan.metric, {})  # first, since the baselines can take minutes
    for line in report.table(ranked(trials, plan.metric)):
        print("  ".join(line))
    scorers = {name: score for job in reversed(jobs) for name, score in job.baselines(job.open_shards()).items()}
    baselines = {name: score()[plan.metric.removeprefix("val_")] for name, score in scorers.items()}
    report.write_report(plan.sweep, trials, plan.metric, baselines)
    if note := report.unfinished(plan.sweep, trials):
        say(note)
    if failed := sum(trial.status == "failed" for trial in trials):
        raise TrainingError(
            f"{failed} of {len(trials)} trials failed; {url} has their causes. The same command tries them again"
        )
    return url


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
        at_once = min(sweep.concurrent or fits, fits)
        recorder, (space, searcher, samples) = Recorder(plan), plan_search(plan, at_once)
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
                callbacks=[recorder, Releaser(), *_loggers(sweep)],
                stop=Budget(recorder),
                verbose=0,
                **cluster.ray_storage(f"{sweep.folder}/tune"),
            )
            trainable = tune.with_resources(
                tune.with_parameters(run_trial, plan=plan), tune.PlacementGroupFactory([_driver_resources()])
            )
            tune.Tuner(trainable, param_space=space, tune_config=settings, run_config=run).fit()
    return _write_report(plan, list(recorder.trials.values()), checked)
