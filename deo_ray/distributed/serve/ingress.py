"""The deployment that clients talk to. It holds no model, and imports no torch."""

import asyncio
from typing import Any

from fastapi import FastAPI
from ray.exceptions import RayActorError, RayError

from deo_ray.distributed.cluster import cause_of
from deo_ray.distributed.serve.api import build_api
from deo_ray.distributed.serve.config import ServeConfig
from deo_ray.distributed.serve.guard import Metrics
from deo_ray.distributed.serve.jobs import Jobs
from deo_ray.distributed.serve.loopback import keep_replica_on_loopback
from deo_ray.errors import DeoRayError
from deo_ray.mapping.batch import SceneTask
from deo_ray.mapping.options import MapOptions

ATTEMPTS = 4


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, cards: dict[str, Any], token: str | None, models: dict[str, Any]
    ) -> None:
        keep_replica_on_loopback()
        self.models, self.metrics = models, Metrics()
        jobs = Jobs(config, cards, self._map_task)
        self.api = build_api(config, cards, token, self.metrics, jobs, self._map_upload)
        await jobs.resume()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self.api

    async def _call(self, method: Any, *arguments: Any) -> Any:
        """Mapping can be repeated safely, so the work of a replica that dies goes to another."""
        for attempt in range(ATTEMPTS):
            try:
                return await method.remote(*arguments)
            except RayActorError:
                await asyncio.sleep(attempt)
        raise DeoRayError(
            f"{ATTEMPTS} replicas in a row died while mapping this. It may need more memory than they have"
        )

    async def _map_upload(self, name: str, *arguments: Any) -> Any:
        return await self._call(self.models[name].map_upload, *arguments)

    async def _map_task(self, name: str, task: SceneTask, options: MapOptions) -> dict[str, Any]:
        try:
            result = await self._call(self.models[name].map_task, task, options)
        except (DeoRayError, RayError) as error:
            result = {"status": "failed", "error": cause_of(error)}
        self.metrics.scenes.labels(name, result["status"]).inc()
        return result
