"""Giving back the workers' reservations that stopped trials leave behind.

Ray Train's controller outlives its stopped trial by a moment, sees its workers die, and reserves room for new ones. Its
own cleaner never hears of that reservation, and a cluster that fits one trial would then wait for ever.
"""

import time
from contextlib import suppress
from typing import Any

import ray
from ray import tune
from ray.util.placement_group import PlacementGroup
from ray.util.state import list_actors
from ray.util.state.exception import RayStateApiException

LOOK_EVERY_SECONDS = 4


def _reservations() -> dict[str, str]:
    """The state of each of this job's placement groups for workers. Those of trials' drivers hold no CPU."""
    job = ray.get_runtime_context().get_job_id()
    return {
        key: group["state"]
        for key, group in ray.util.placement_group_table().items()
        if key.endswith(job)
        and group["state"] != "REMOVED"
        and any(own.get("CPU") for own in group["bundles"].values())
    }


def _release(keys: set[str]) -> None:
    for key in keys:
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))


class Releaser(tune.Callback):
    def __init__(self) -> None:
        self._earlier, self._empty, self._looked = set(_reservations()), set[str](), time.monotonic()

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        """A live run puts its workers in at once, so a group that is empty at two looks has no owner."""
        if time.monotonic() - self._looked < LOOK_EVERY_SECONDS:
            return
        context = ray.get_runtime_context()
        granted = {key for key, state in _reservations().items() if state == "CREATED"} - self._earlier
        with suppress(RayStateApiException, ConnectionError):
            living = [("job_id", "=", context.get_job_id()), ("state", "!=", "DEAD")]
            actors = list_actors(context.gcs_address, living, limit=10_000, timeout=5, detail=True)
            empty = granted - {actor.placement_group_id for actor in actors}
            _release(empty & self._empty)
            self._empty = empty
        self._looked = time.monotonic()

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        if _reservations().keys() - self._earlier:
            time.sleep(LOOK_EVERY_SECONDS)  # for the last controllers to die
            _release(_reservations().keys() - self._earlier)
