"""One trial's driver: a real Ray Train run, or a replay of one that is already over."""

from typing import Any

from ray import tune

from deo_ray import storage

CAUSE = "error.txt"  # Tune tells its callbacks that a trial failed before it knows why


def run_trial(config: dict[str, Any], plan: Any) -> None:
    from ray.tune.integration.ray_train import TuneReportCallback

    from deo_ray.distributed.train import fit, is_finished
    from deo_ray.training.logs import read_metrics, reportable

    job, trial = plan.trial_for(config)
    curve = trial.curve
    if not trial.is_over:
        if not is_finished(job):
            storage.remove(f"{job.folder}/{CAUSE}")
            try:
                fit(job, [TuneReportCallback()])
            except Exception as error:
                storage.write_bytes(f"{job.folder}/{CAUSE}", str(error).encode())
                raise
            return
        # It finished while no driver was listening.
        curve = [reportable(row, job.steps) for row in read_metrics(job.folder) if plan.metric in row]
    # The searcher and ASHA learn of earlier trials by hearing their results again.
    for point in curve:
        tune.report(dict(point))
