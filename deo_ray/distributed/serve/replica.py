"""One replica of one model. Each request runs the mapping engine in a thread, and their tiles share batches."""

import asyncio
import base64
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from ray import serve
from torch import Tensor

from deo_ray.classes import Prompts
from deo_ray.distributed.serve.loopback import keep_replica_on_loopback
from deo_ray.errors import DeoRayError
from deo_ray.imagery import pictures
from deo_ray.imagery.opening import open_scene
from deo_ray.mapping import previews
from deo_ray.mapping.batch import SceneTask, run_task
from deo_ray.mapping.maps import map_scene
from deo_ray.mapping.options import Extras, MapOptions
from deo_ray.mapping.predictor import Forward, batch_pixels, bind, device_of
from deo_ray.models.bundle import open_bundle

CACHED_CLASS_LISTS = 64
MAX_ONGOING = 4
Tiles = tuple[Forward, Sequence[Tensor]]


class _AbandonedError(Exception):
    """Nobody waits for this map any more."""


def run_together(requests: Sequence[Tiles], most_pixels: int) -> list[Any]:
    """Each request's scores, or its own exception. Only tiles for the same classes can share a batch."""
    results: list[Any] = [None] * len(requests)
    batches: dict[tuple[Forward, int], list[int]] = defaultdict(list)
    pixels: dict[Forward, int] = defaultdict(int)
    for position, (forward, inputs) in enumerate(requests):
        batches[forward, pixels[forward] // most_pixels].append(position)
        pixels[forward] += inputs[0][:, 0].numel()
    for (forward, _), members in batches.items():
        try:
            scores = forward([torch.cat(images) for images in zip(*(requests[n][1] for n in members), strict=True)])
            parts = list(scores.split([len(requests[n][1][0]) for n in members]))
        except Exception as error:
            parts = [error] if len(members) == 1 else [run_together([requests[n]], most_pixels)[0] for n in members]
        for position, part in zip(members, parts, strict=True):
            results[position] = part
    return results


class ModelReplica:
    def __init__(self, url: str, on_gpu: bool, threads: int, low_precision: bool) -> None:
        keep_replica_on_loopback()
        torch.set_num_threads(threads)
        self.bundle = open_bundle(url, "cuda" if on_gpu else "cpu", low_precision)
        self._bound = lru_cache(CACHED_CLASS_LISTS)(partial(bind, self.bundle))
        self._model_thread, self._map_threads = ThreadPoolExecutor(1), ThreadPoolExecutor(MAX_ONGOING)

    @serve.batch(max_batch_size=MAX_ONGOING, batch_wait_timeout_s=0)
    async def _scores(self, requests: list[Tiles]) -> list[Any]:
        most = batch_pixels(device_of(self.bundle.model))
        return await asyncio.wrap_future(self._model_thread.submit(run_together, requests, most))

    async def _in_engine(self, options: MapOptions, work: Callable[..., Any]) -> Any:
        """work(forward=...) in a thread, which stops at its next tiles if the request is cancelled."""
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        prompts = Prompts.parse(options.classes) if options.classes else None
        bound = await asyncio.wrap_future(self._model_thread.submit(self._bound, prompts))

        def forward(inputs: Sequence[Tensor]) -> Tensor:
            if abandoned.is_set():
                raise _AbandonedError
            scores = asyncio.run_coroutine_threadsafe(self._scores((bound, inputs)), loop).result()
            if isinstance(scores, Exception):
                raise scores
            return scores

        try:
            return await asyncio.wrap_future(self._map_threads.submit(work, forward=forward))
        finally:
            abandoned.set()

    async def map_upload(self, files: list[tuple[str, bytes]], options: MapOptions, layout: str) -> bytes | DeoRayError:
        """An error comes back as a value, so that it keeps its type and gains no traceback."""
        try:
            return await self._in_engine(options, partial(self._map_upload, files, options, layout))
        except DeoRayError as error:
            return type(error)(str(error))

    async def map_task(self, task: SceneTask, options: MapOptions) -> dict[str, Any]:
        try:
            return await self._in_engine(options, partial(run_task, task, self.bundle, options, False))
        except DeoRayError as error:
            return {"status": "failed", "error": str(error)}

    def _map_upload(self, files: list[tuple[str, bytes]], options: MapOptions, layout: str, forward: Forward) -> bytes:
        with TemporaryDirectory(prefix="deo-ray-") as folder:
            # Each in a folder of its own, so that neither can pose as the other's sidecar.
            paths = [Path(folder, place, name) for place, (name, _) in zip(("image", "after"), files, strict=False)]
            for path, (_, content) in zip(paths, files, strict=True):
                path.parent.mkdir()
                path.write_bytes(content)
            options = replace(options, reading=replace(options.reading, roots=(folder,)))
            raster, vectors = Path(folder, "map.tif"), Path(folder, "map.geojson")
            extras = Extras(vectors=str(vectors) if layout == "geojson" else None)
            try:
                result = map_scene(
                    self.bundle,
                    paths[0],
                    raster,
                    options,
                    after=paths[1] if paths[1:] else None,
                    extras=extras,
                    forward=forward,
                )
            except DeoRayError as error:
                raise type(error)(str(error).replace(f"{folder}/image/", "").replace(f"{folder}/", "")) from None
            if layout == "png":
                return pictures.png_bytes(previews.map_picture(raster, result.legend, side=2**20))
            if layout != "json":
                return (vectors if layout == "geojson" else raster).read_bytes()
            with open_scene(paths[0], options.reading) as scene:
                drawn = {
                    "scene": pictures.scene_picture(scene, 1024),
                    "overlay": previews.map_picture(raster, result.legend, 1024),
                }
            contents = {name: pictures.png_bytes(picture) for name, picture in drawn.items()} | {
                "cog": raster.read_bytes()
            }
            return json.dumps(
                result.summary() | {name: base64.b64encode(content).decode() for name, content in contents.items()}
            ).encode()
