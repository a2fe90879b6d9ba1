"""Sweeps on Ray Tune. Each trial is a Ray Train run; a rerun trains only what is not over."""

import importlib.util
import os
import time
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater

from deo_ray import storage
from deo_ray.console import say
from deo_ray.distributed import cluster
from deo_ray.distributed.recorder import Budget, Recorder
from deo_ray.distributed.train import fit_to_cluster
from deo_ray.distributed.trial import Plan, run_trial
from deo_ray.errors import TrainingError
from deo_ray.training.config import require
from deo_ray.training.job import Job
from deo_ray.training.sweeps import report
from deo_ray.training.sweeps.definition import Sweep
from deo_ray.training.sweeps.trials import ranked, read_trials

# A trial's driver only waits. Were it to reserve a CPU, a cluster that fits one trial could never start its workers.
DRIVER_RESOURCES = {"CPU": 0, "memory": 2**27}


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
                stop=Budget(recorder),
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
