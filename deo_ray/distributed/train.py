"""Ray Train starts the workers, restarts them after a loss, and resizes the group. The loop does the rest."""

import logging
import math
import os
import uuid
from collections.abc import Sequence
from typing import Any

import ray.train
from ray.train.torch import TorchTrainer

from deo_ray import errors, storage
from deo_ray.console import say
from deo_ray.distributed import cluster
from deo_ray.errors import ChecksumError, DeoRayError, InputError, TrainingError
from deo_ray.training import checkpoints
from deo_ray.training.config import TrainConfig
from deo_ray.training.job import Job

FAILURE = "failure.json"


def _worker(launch: dict[str, Any]) -> None:
    job: Job = ray.cloudpickle.loads(launch["job"])
    os.environ["DS_ACCELERATOR"] = "cuda" if job.train.use_gpu else "cpu"
    import torch

    from deo_ray.training.loop import train

    for name in ("", "ray.train"):  # Ray Train turns on every library's chatter
        logging.getLogger(name).setLevel(logging.WARNING)
    torch.set_num_threads(max(1, int(job.train.cpus_per_worker or 1)))
    if job.train.use_gpu:
        os.environ["LOCAL_RANK"] = str(ray.train.torch.get_device().index)
    if not storage.exists(f"{job.folder}/ray/{launch['id']}"):  # or the run would be lost with this node's disk
        raise InputError(f"a worker's node does not see {job.folder}. Put run.storage in a bucket or on a shared disk")
    # Ray restarts the group after any exception. One that a restart cannot cure is left as a note, which ends the
    # next try.
    if _failure(job, launch["id"]):
        return
    try:
        train(job, ray.train.report)
    except (InputError, ChecksumError, TrainingError) as error:
        storage.write_json(
            f"{job.folder}/{FAILURE}", {"launch": launch["id"], "kind": type(error).__name__, "message": str(error)}
        )
        if ray.train.get_context().get_world_size() > 1 and not isinstance(error, TrainingError):
            raise  # the other ranks know nothing of it, and would wait for this one


def _failure(job: Job, launch: str) -> DeoRayError | None:
    note = storage.read_json(f"{job.folder}/{FAILURE}") if storage.exists(f"{job.folder}/{FAILURE}") else {}
    return getattr(errors, note["kind"])(note["message"]) if note.get("launch") == launch else None


def fit_to_cluster(train: TrainConfig) -> None:
    """Fill in the workers and their resources from what the cluster has, and refuse what it can never give."""
    cpus, reachable, most = cluster.node_resources("CPU"), cluster.gpus_within_reach(), math.prod(cluster.gpu_nodes())
    gpus = max(sum(cluster.node_resources("GPU")), most)
    train.use_gpu = bool(reachable) if train.use_gpu is None else train.use_gpu
    train.workers = train.workers or (max(1, int(reachable)) if train.use_gpu else 1)
    train.check_workers(train.workers)
    needed = train.min_workers or train.workers
    cure = "Lower train.workers; or, where an autoscaler adds GPU nodes, set DEO_RAY_GPU_NODES"
    if train.use_gpu and needed > gpus:
        raise InputError(f"{needed} workers need a GPU each, and the cluster can have {gpus:g}. {cure}")
    if not (cpus or train.use_gpu):
        raise InputError(f"the cluster has no node that takes work. {cure}")
    if train.cpus_per_worker is None:
        share = 1.0 if train.use_gpu else min(cpus) / math.ceil(train.workers / len(cpus))
        train.cpus_per_worker = math.floor(share) if share >= 1 else math.floor(share * 100) / 100
    if sum(node // train.cpus_per_worker for node in cpus) < needed and not (train.use_gpu and most):
        raise InputError(
            f"{needed} workers of {train.cpus_per_worker:g} CPUs do not fit a cluster whose nodes have {cpus}"
        )


def is_finished(job: Job) -> bool:
    checkpoint = checkpoints.latest(job.folder)
    checkpoints.check_unchanged(job.folder, checkpoint, job.run_identity(job.open_shards()))
    return bool(checkpoint and checkpoint.step == job.steps)


def fit(job: Job, callbacks: Sequence[Any] = ()) -> None:
    """Run a prepared job on the connected cluster. Restarts count against it only while it makes no progress."""
    while True:
        before = checkpoints.latest(job.folder)
        if (cause := _launch(job, callbacks)) is None:
            return
        if checkpoints.latest(job.folder) == before:
            raise TrainingError(f"the workers kept failing, last with: {cause}. The same command resumes the run")


def _launch(job: Job, callbacks: Sequence[Any]) -> str | None:
    """Gives the last cause where Ray gave up restarting the workers."""
    train, launch = job.train, uuid.uuid4().hex[:12]
    scaling = ray.train.ScalingConfig(
        num_workers=(train.min_workers, train.workers) if train.min_workers else train.workers,
        use_gpu=train.use_gpu,
        elastic_resize_monitor_interval_s=train.grow_every_seconds,
        resources_per_worker={"CPU": train.cpus_per_worker} | ({"GPU": 1} if train.use_gpu else {}),
    )
    run = ray.train.RunConfig(
        name=f"{job.run.name}-{launch}",
        failure_config=ray.train.FailureConfig(max_failures=train.max_restarts),
        callbacks=list(callbacks),
        **cluster.ray_storage(f"{job.folder}/ray"),
    )
    storage.remove(f"{job.folder}/{FAILURE}")
    storage.write_bytes(f"{job.folder}/ray/{launch}", b"")
    # As bytes, or Ray's controller would spend seconds importing every network only to pass the job on.
    config = {"job": ray.cloudpickle.dumps(job), "id": launch}
    trainer = TorchTrainer(_worker, train_loop_config=config, scaling_config=scaling, run_config=run)
    cause = None
    try:
        trainer.fit()
    except ray.train.TrainingFailedError as error:
        cause = cluster.cause_of(error)
    if failure := _failure(job, launch):
        raise failure
    return cause


def run_job(job: Job) -> str:
    """Check a job, train or resume it, and give the location of its bundle."""
    job.run.storage = cluster.lasting(job.run.storage)
    job.prepare()
    if is_finished(job):
        say(f"{job.folder} has already taken its {job.steps} steps")
    else:
        storage.write_bytes(f"{job.folder}/ray/.writable", b"")
        with cluster.connected():
            fit_to_cluster(job.train)
            say(
                f"{job.name}: {job.steps} steps of {job.train.batch_size} images on {job.train.workers} "
                f"{'GPU' if job.train.use_gpu else 'CPU'} worker(s), in {job.folder}"
            )
            fit(job)
    return f"{job.folder}/model"
