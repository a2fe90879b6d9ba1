"""The one training loop. It runs in every worker, inside a process group, and knows nothing of what it trains."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from deo_ray import storage
from deo_ray.data.stream import Steps
from deo_ray.errors import TrainingError
from deo_ray.models import CARD
from deo_ray.models.bundle import read_card, save_bundle
from deo_ray.recipes.base import Batch, sum_over_ranks
from deo_ray.training import checkpoints, schedules
from deo_ray.training.engine import Engine
from deo_ray.training.job import Job
from deo_ray.training.logs import RunLog, reportable

Report = Callable[[dict[str, float]], None]
UPLOAD_LOG_EVERY_SECONDS = 30


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _from_first_rank(value: Any) -> Any:
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]


class Run:
    def __init__(self, job: Job, report: Report) -> None:
        self.job, self.report, self.leads = job, report, dist.get_rank() == 0
        self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if job.train.use_gpu else torch.device("cpu")
        self.shards = job.open_shards()
        self.identity = job.run_identity(self.shards, dist.get_world_size())
        torch.manual_seed(job.train.seed)
        self.recipe = job.build(self.shards)
        checkpoint = _from_first_rank(checkpoints.latest(job.folder) if self.leads else None)
        checkpoints.check_unchanged(job.folder, checkpoint, self.identity)
        state = checkpoints.load_state(job.folder, checkpoint) if checkpoint else {}
        if checkpoint:
            self.recipe.load_state_dict(_under("model/", state))
            if self.recipe.untrained.averaged is not None:
                self.recipe.untrained.averaged.load_state_dict(_under("averaged/", state))
        self.engine = Engine(self.recipe, job.train, job.optim, self.device)
        if checkpoint:
            self.engine.restore_moments(state, checkpoint.updates)
        self.first_step: int = checkpoint.step if checkpoint else 0
        self.log = RunLog(job.folder, self.first_step, job.steps, job.train.batch_size) if self.leads else None
        self.best = -math.inf
        if self.leads and checkpoint:
            print(f"Resuming {job.folder} from step {checkpoint.step}", flush=True)
            if job.best_by() and storage.exists(f"{job.folder}/model/{CARD}"):
                self.best = read_card(f"{job.folder}/model").provenance["validation"][job.best_by()]
        self.waits: Counter[str] = Counter()
        self._uploader = ThreadPoolExecutor(1)  # one thread, so things reach storage in the order they were made
        self._uploads: list[Future[Any]] = []
        self._log_uploaded = -math.inf
        self._reported = reportable(self.log.rows[-1], job.steps) if self.log and self.log.rows else {}

    @contextmanager
    def _waiting_for(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.waits[name] += time.monotonic() - start  # type: ignore[assignment]

    def _upload(self, action: Callable[..., Any], *arguments: Any) -> None:
        self._finish_uploads(wait=False)
        self._uploads.append(self._uploader.submit(action, *arguments))

    def _finish_uploads(self, wait: bool = True) -> None:
        while self._uploads and (wait or self._uploads[0].done()):
            self._uploads.pop(0).result()

    def train(self) -> None:
        job, train = self.job, self.job.train
        ranks = dist.get_world_size()
        steps = Steps(
            self.shards,
            self.shards.rows(job.data.splits),
            train.seed,
            train.batch_size,
            dist.get_rank(),
            ranks,
            train.micro_batches(ranks),
        )
        processes = job.data.loader_processes
        processes = (
            (4 if train.use_gpu else int(storage.is_remote(self.shards.url))) if processes is None else processes
        )
        stream, skipped = steps.stream(range(self.first_step, job.steps), processes), 0
        try:
            for step in range(self.first_step, job.steps):
                with self._waiting_for("data_wait"):
                    batches = [batch.to(self.device) for batch in next(stream)]
                skipped = 0 if self._take_step(step, batches) else skipped + 1
                if skipped >= train.max_skipped_steps or (
                    skipped and step + 1 == job.steps and not self.engine.updates
                ):
                    raise TrainingError(
                        f"the loss or its gradient was not finite for {skipped} steps in a row, up to step {step + 1}. "
                        f"Any checkpoint in {job.folder} is intact. Lower optim.lr and start a new run"
                    )
                if step + 1 == job.steps or ((step + 1) % train.checkpoint_every == 0 and not skipped):
                    with self._waiting_for("checkpoint_wait"):
                        self._checkpoint(step + 1)
        finally:
            if self.log:
                self._uploads.append(self._uploader.submit(self.log.upload))
            self._finish_uploads()
        dist.barrier()
        self.report(self._reported)  # only now, since a sweep may end the run on hearing it

    def _take_step(self, step: int, batches: list[Batch]) -> bool:
        job, train, done = self.job, self.job.train, step + 1
        rates = {
            "lr": schedules.learning_rate(job.optim, train.batch_size, step, job.steps),
            "weight_decay": schedules.weight_decay(job.optim, step, job.steps),
        }
        torch.manual_seed(hash((train.seed, step, dist.get_rank())) % 2**63)  # dropout needs no saved state
        terms, applied = self.engine.step(batches, **rates)
        if applied and self.recipe.untrained.averaged is not None:
            with self.engine.gathered():
                self.recipe.after_update(step / job.steps)
        last = done == job.steps
        validates = bool(train.validate_every) and (last or done % (train.validate_every or 1) == 0)
        scores = self._export(done, validates) if last or validates else {}
        if last or validates or not applied or done % train.log_every == 0 or step == 0:
            values: dict[str, Any] = dict(
                zip(terms, sum_over_ranks(torch.stack(list(terms.values()))).tolist(), strict=True)
            )
            values |= self.recipe.diagnostics() | {f"val_{name}": score for name, score in scores.items()}
            values |= rates | {"skipped": not applied, "workers": dist.get_world_size()} | self.waits
            if train.log_keys:
                keys: list[Any] = [None] * dist.get_world_size()
                dist.all_gather_object(keys, [key for batch in batches for key in batch.keys])
                values["keys"] = [key for own in keys for key in own]
            self._record(done, values)
            self._reported = reportable(values | {"step": done}, job.steps)
            if validates and not last:
                self.report(self._reported)
        return applied

    def _record(self, step: int, values: dict[str, Any]) -> None:
        if self.log:
            self.log.record(step, values)
            if time.monotonic() - self._log_uploaded > UPLOAD_LOG_EVERY_SECONDS:
                self._log_uploaded = time.monotonic()
                self._upload(self.log.upload)

    def _export(self, step: int, validates: bool) -> dict[str, float]:
        """Validate the model as users will get it, and save it if it is the best so far, or else the last."""
        with self.engine.gathered():
            model, card = self.recipe.export()
        scores = self.job.validate(self.recipe, model, card, self.shards, self.device) if validates else {}
        metric = self.job.best_by()
        if self.leads and (scores[metric] > self.best if metric else step == self.job.steps):
            self.best = scores.get(metric or "", self.best)
            provenance = card.provenance | self.job.provenance(self.shards) | {"step": step, "validation": scores}
            self._finish_uploads()
            self._upload(save_bundle, f"{self.job.folder}/model", model, replace(card, provenance=provenance))
        return scores

    def _checkpoint(self, step: int) -> None:
        self._finish_uploads()  # so that one copy of the state at most is held
        state = self.engine.moments(keep=self.leads)
        networks = {"model/": self.recipe, "averaged/": self.recipe.untrained.averaged}
        with self.engine.gathered():
            for prefix, network in networks.items() if self.leads else ():
                for key, value in network.state_dict().items() if network is not None else ():
                    state[prefix + key] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if self.log:
            checkpoint = checkpoints.Checkpoint(step, self.engine.updates, self.identity)
            self._upload(self._save_checkpoint, checkpoint, state)

    def _save_checkpoint(self, checkpoint: checkpoints.Checkpoint, state: dict[str, Tensor]) -> None:
        assert self.log is not None
        self.log.upload()  # first, since a checkpoint stands for everything up to its step
        checkpoints.save(self.job.folder, checkpoint, state, self.job.train.keep_checkpoints)


def train(job: Job, report: Report = lambda _: None) -> None:
    Run(job, report).train()
