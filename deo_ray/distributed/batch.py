"""Scenes spread over Ray workers, each of which holds the model."""

from collections.abc import Iterator, Sequence
from typing import Any

import ray

from deo_ray.distributed import cluster
from deo_ray.errors import InputError
from deo_ray.mapping.batch import SceneTask, run_task
from deo_ray.mapping.options import MapOptions


class Mapper:
    def __init__(self, model: str, low_precision: bool) -> None:
        from deo_ray.models.bundle import best_device, open_bundle

        self.bundle = open_bundle(model, best_device(), low_precision)

    def map(self, task: SceneTask, options: MapOptions, overwrite: bool) -> dict[str, Any]:
        return run_task(task, self.bundle, options, overwrite)


def map_tasks(
    model: str,
    tasks: Sequence[SceneTask],
    options: MapOptions,
    *,
    overwrite: bool = False,
    workers: int | None = None,
    low_precision: bool = False,
) -> Iterator[tuple[SceneTask, dict[str, Any]]]:
    """Each scene's result as it finishes. A worker that dies is restarted, and its scene tried again."""
    if workers is not None and workers < 1:
        raise InputError(f"--workers is at least 1, not {workers}")
    with cluster.connected():
        gpus, cpus = cluster.gpus_within_reach(), cluster.node_resources("CPU") or [1.0]
        count = min(len(tasks), workers or int(gpus or sum(cpus)) or 1)
        threads = 1 if gpus else max(1, min(int(min(cpus)), int(sum(cpus)) // count))
        actor = ray.remote(num_cpus=threads, num_gpus=int(bool(gpus)), max_restarts=-1, max_task_retries=2)(Mapper)
        mappers, waiting = [actor.remote(model, low_precision) for _ in range(count)], list(reversed(tasks))
        # A worker gets scenes only once it has started, so one that the cluster has no room for holds up nothing.
        running: dict[Any, tuple[Any, SceneTask | None]] = {
            mapper.__ray_ready__.remote(): (mapper, None) for mapper in mappers
        }
        while waiting or any(task for _, task in running.values()):
            [finished], _ = ray.wait(list(running))
            mapper, task = running.pop(finished)
            try:
                result = ray.get(finished)
            except ray.exceptions.RayError as error:
                cause = cluster.cause_of(error)
                if task is None:
                    raise InputError(f"a worker could not load {model}: {cause}") from error
                result = task.record("failed", task.owned_files(), error=cause)
            if waiting:
                following = waiting.pop()
                running[mapper.map.remote(following, options, overwrite)] = (mapper, following)
            if task:
                yield task, result
