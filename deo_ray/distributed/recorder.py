"""What Tune hears of each trial, kept as records in storage; and the cap on GPU time."""

import math
import time
from contextlib import suppress
from typing import Any

from ray import tune

from deo_ray import storage
from deo_ray.console import say
from deo_ray.distributed.trial import CAUSE, Plan
from deo_ray.errors import DeoRayError, StorageError
from deo_ray.training.sweeps.trials import Trial

CURVE_KEYS = ("step", "percent", "loss", "feature_rank")


class Recorder(tune.Callback):
    """Keeps each trial's record in storage, and its running cost."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.trials = plan, dict(plan.earlier)
        self._running: dict[str, tuple[Trial, int, float]] = {}  # its record, its GPUs, and when they were last counted
        self._unsaved: dict[str, Trial] = {}

    def gpu_hours(self) -> float:
        for trial_id, (record, gpus, since) in self._running.items():
            record.gpu_hours += gpus * (time.time() - since) / 3600
            self._running[trial_id] = (record, gpus, time.time())
        return sum(record.gpu_hours for record in self.trials.values())

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        try:
            job, record = self.plan.trial_for(trial.config)
            gpus = (job.train.workers or 1) * bool(job.train.use_gpu)
        except DeoRayError:
            record, gpus = self.plan.blank_trial(trial.config), 0  # its driver will fail in the same way, and say why
            record = self.trials.get(storage.name(record.folder), record)
        if not record.is_over:
            record.status, record.error = "running", None
            self.trials[storage.name(record.folder)] = record
            self._running[trial.trial_id] = (record, gpus, time.time())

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
            self._save(record)

    def _save(self, record: Trial) -> None:
        """An error here would end every trial, so after an outage the record goes with the next one."""
        self._unsaved[record.folder] = record
        with suppress(StorageError):
            for waiting in list(self._unsaved.values()):
                waiting.save(self.plan.sweep.folder)
                del self._unsaved[waiting.folder]

    def _end(self, trial_id: str, status: str, error: str | None = None) -> None:
        self.gpu_hours()
        if ended := self._running.pop(trial_id, None):
            record = ended[0]
            record.status, record.error = ("done", None) if record.status == "done" else (status, error)
            self._save(record)
            outcome = record.error or (
                f"{self.plan.metric} {record.curve[-1][self.plan.metric]:.3f}" if record.curve else ""
            )
            say(f"{record.row}, seed {record.seed}: {record.status}, {outcome}")

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._end(trial.trial_id, "stopped" if self.plan.sweep.asha and not self.over_budget() else "running")

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if trial.trial_id in self._running:
            cause = "its driver died"
            with suppress(DeoRayError):
                cause = storage.read_text(f"{self._running[trial.trial_id][0].folder}/{CAUSE}")
            self._end(trial.trial_id, "failed", cause)

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        """Tune says nothing of the trials that a cap cuts short, and their GPU time must still count."""
        for trial_id in list(self._running):
            self._end(trial_id, "running")

    def over_budget(self) -> bool:
        return self.gpu_hours() >= (self.plan.sweep.max_gpu_hours or math.inf)


class Budget(tune.Stopper):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.recorder.over_budget()
