"""Batch jobs. A job's record and each scene's result are in storage, so a restart goes on where it left off."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from deo_ray import storage
from deo_ray.distributed.serve.config import ServeConfig
from deo_ray.distributed.serve.requests import JobRequest
from deo_ray.errors import BusyError, DeoRayError, ForbiddenError, InputError, LimitError, NotFoundError, StorageError
from deo_ray.mapping.batch import SceneTask, plan_tasks
from deo_ray.mapping.options import MapOptions

FORMAT_VERSION = 1
ACTIVE = ("queued", "running")
SAVE_EVERY_SECONDS, OUTAGE_WAIT_SECONDS = 2, 10
MapTask = Callable[[str, SceneTask, MapOptions], Awaitable[dict[str, Any]]]
logger = logging.getLogger("ray.serve")


@dataclass
class JobRecord:
    id: str
    request: dict[str, Any]
    created: float
    status: str = "queued"  # then running, and done, failed or cancelled
    total: int | None = None
    done: int = 0
    errors: dict[str, str] = field(default_factory=dict)  # by scene
    error: str | None = None  # of the job as a whole
    format_version: int = FORMAT_VERSION

    def view(self) -> dict[str, Any]:
        return asdict(self) | {
            "model": self.request["model"],
            "output": self.request["output"],
            "failed": len(self.errors),
        }


class Jobs:
    """Jobs run one at a time, each across all of its model's replicas."""

    def __init__(self, config: ServeConfig, cards: dict[str, dict[str, Any]], map_task: MapTask) -> None:
        self.config, self.cards, self.map_task, self.roots = config, cards, map_task, tuple(config.roots)
        self.records: dict[str, JobRecord] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._turn, self._saving = asyncio.Lock(), asyncio.Lock()

    async def resume(self) -> None:
        def read() -> list[JobRecord]:
            files = storage.list_files(self.config.state) if self.config.state else {}
            urls = [url for url in files if url.endswith(".job.json") and "/.partial-" not in url]
            return [storage.read_record(url, JobRecord, FORMAT_VERSION) for url in urls]

        for record in sorted(await asyncio.to_thread(read), key=lambda record: record.created):
            self.records[record.id] = record
            if record.status in ACTIVE:
                self._start(record)

    def get(self, job_id: str) -> JobRecord:
        if job_id not in self.records:
            raise NotFoundError(f"there is no job {job_id!r}")
        return self.records[job_id]

    def _checked(self, request: JobRequest) -> JobRequest:
        if request.model not in self.cards:
            raise NotFoundError(f"there is no model {request.model!r}; this server has {', '.join(self.cards)}")
        if not self.config.state:
            raise ForbiddenError("this server runs no jobs, since it was started with no --root")
        if not request.sources:
            raise InputError("give scenes or a prefix to map")
        if len(request.sources) > self.config.max_job_sources:
            raise LimitError(f"a job lists at most {self.config.max_job_sources:,} scenes. Give their prefix instead")

        def inside(location: str) -> str:
            url = location if "://" in location and not storage.is_remote(location) else storage.absolute(location)
            storage.check_inside(url, self.roots)
            if storage.is_inside(url, (self.config.state or "",)):
                raise ForbiddenError(f"{url} is where this server keeps its job records")
            return url

        request.options(self.roots).prompts_for(self.cards[request.model]["kind"], request.after is not None)
        places = {"scenes": sorted(set(map(inside, request.sources))), "output": inside(request.output)}
        return request.model_copy(
            update=places
            | {
                "prefix": None,
                "after": request.after and inside(request.after),
                "outputs": sorted(set(request.outputs)),
            }
        )

    async def submit(self, request: JobRequest) -> JobRecord:
        """The id is made of the request, so the same request is the same job."""
        content = (await asyncio.to_thread(self._checked, request)).model_dump(mode="json", exclude_defaults=True)
        job_id = storage.digest(content, self.cards[request.model]["weights_sha256"])[:20]
        known = self.records.get(job_id)
        if known and known.status != "cancelled":
            return known
        return await self.enqueue(known or JobRecord(job_id, content, time.time()))

    async def enqueue(self, record: JobRecord) -> JobRecord:
        """Run a job, or run it again: only its failed and missing scenes are mapped."""
        if record.id in self.records and record.status in ACTIVE:
            return record
        if sum(other.status in ACTIVE for other in self.records.values()) >= self.config.max_jobs:
            raise BusyError(f"{self.config.max_jobs} jobs are already waiting. Try again later")
        record.status, self.records[record.id] = "queued", record
        try:
            await self._save(record)
        except DeoRayError:
            record.status = "cancelled"  # it was never accepted, so the same request may try again
            raise
        if record.status == "queued":
            self._start(record)
        return record

    async def cancel(self, record: JobRecord) -> JobRecord:
        if record.status in ACTIVE:
            record.status = "cancelled"
            if task := self._running.pop(record.id, None):
                task.cancel()
            await self._save(record)
        return record

    async def _save(self, record: JobRecord) -> None:
        async def write() -> None:
            async with self._saving:
                await asyncio.to_thread(storage.write_json, f"{self.config.state}/{record.id}.job.json", asdict(record))

        await asyncio.shield(write())  # a write that outlived its lock could land after a later one

    def _start(self, record: JobRecord) -> None:
        self._running[record.id] = asyncio.create_task(self._run(record))

    async def _run(self, record: JobRecord) -> None:
        async with self._turn:
            while True:
                record.status, record.done, record.errors, record.error = "running", 0, {}, None
                try:
                    await self._map_scenes(record)
                except Exception as error:
                    cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                    logger.warning("job %s: %s", record.id, cause, exc_info=not isinstance(cause, DeoRayError))
                    record.error = str(cause)
                    if isinstance(cause, StorageError):  # an outage is waited out, until the job is cancelled
                        await asyncio.sleep(OUTAGE_WAIT_SECONDS)
                        continue
                break
            record.status = "failed" if record.error or record.errors else "done"
            self._running.pop(record.id, None)
            await self._save(record)

    async def _map_scenes(self, record: JobRecord) -> None:
        # Checked again, since the roots and models may have changed since the record was written.
        request = await asyncio.to_thread(self._checked, JobRequest(**record.request))
        options, card = request.options(self.roots), self.cards[request.model]
        model = card["weights_sha256"] + "-low" * self.config.is_low_precision(card["kind"])
        tasks = await asyncio.to_thread(
            plan_tasks, model, request.sources, request.output, options, request.outputs, request.after
        )
        record.total, waiting, saved = len(tasks), iter(tasks), 0.0

        async def work() -> None:
            nonlocal saved
            for task in waiting:
                is_done = storage.is_inside(task.result_url, self.roots) and await asyncio.to_thread(task.is_done)
                result = {} if is_done else await self.map_task(request.model, task, options)
                if "error" in result:
                    record.errors[task.source] = result["error"]
                else:
                    record.done += 1
                if time.monotonic() - saved > SAVE_EVERY_SECONDS:
                    saved = time.monotonic()
                    await self._save(record)

        async with asyncio.TaskGroup() as group:
            for _ in range(2 * self.config.max_replicas):
                group.create_task(work())
