"""The HTTP routes."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from html import escape
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Form, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from rasterio.io import MemoryFile

from deo_ray import __version__, errors
from deo_ray.distributed.serve.config import ServeConfig
from deo_ray.distributed.serve.guard import Guard, Metrics
from deo_ray.distributed.serve.jobs import Jobs
from deo_ray.distributed.serve.requests import JobRequest, Upload
from deo_ray.imagery.raster import GDAL_ERRORS, PLAIN_DRIVERS, RASTER_SUFFIXES, gdal_environment

PAGE = Path(__file__).parent / "page"
STATUSES = {  # the first that fits
    errors.NotFoundError: 404,
    errors.ForbiddenError: 403,
    errors.InputError: 422,
    errors.BusyError: 429,
    errors.DeoRayError: 503,
}
RESPONSES = {
    "cog": ("image/tiff; application=geotiff; profile=cloud-optimized", "tif"),
    "png": ("image/png", "png"),
    "geojson": ("application/geo+json", "geojson"),
    "json": ("application/json", "json"),
}


def _read_upload(upload: UploadFile, config: ServeConfig) -> tuple[str, bytes]:
    """Checked from its header alone, before any replica wakes. The name is kept, since it can hold the baseline."""
    name, content = (
        re.sub(r"[^A-Za-z0-9_.-]", "_", re.split(r"[/\\]", upload.filename or "")[-1])[-150:].lstrip("."),
        upload.file.read(),
    )
    name = name if name.lower().endswith(RASTER_SUFFIXES) else f"{name or 'image'}.tif"
    try:
        if not content:
            raise errors.InputError(f"{name} is empty")
        with gdal_environment(), MemoryFile(content) as memory, memory.open(driver=PLAIN_DRIVERS) as file:
            width, height, bands = file.width, file.height, file.count
            block = max(rows * columns for rows, columns in file.block_shapes)
    except GDAL_ERRORS:
        raise errors.InputError(f"{name} is damaged, or is not a GeoTIFF, JPEG 2000, PNG or JPEG file") from None
    if max(width * height, block) > config.max_upload_pixels or bands > config.max_bands:
        raise errors.LimitError(
            f"{name} is {width} x {height} pixels in {bands} bands; an upload may have {config.max_upload_pixels:,} "
            f"pixels and {config.max_bands} bands. Map large scenes with a job"
        )
    return name, content


def _docs_page(schema: dict[str, Any]) -> str:
    """Swagger's page would load its scripts from another site."""
    parts = [
        f"<h2>{method.upper()} {escape(path)}</h2><p>{escape(operation.get('description', ''))}</p>"
        for path, operations in schema["paths"].items()
        for method, operation in operations.items()
    ]
    for name in ("Upload", "JobRequest"):
        fields = schema["components"]["schemas"][name]["properties"]
        rows = "".join(
            f"<tr><th>{escape(key)}<td>{escape(field.get('description', ''))}" for key, field in fields.items()
        )
        parts.append(f"<h2>Fields of {name}</h2><table>{rows}</table>")
    head = (
        '<!doctype html><meta charset="utf-8"><title>deo-ray API</title><link rel="stylesheet" href="static/page.css">'
    )
    return (
        f'{head}<h1>deo-ray API</h1><p>The full schema is <a href="openapi.json">openapi.json</a>.</p>{"".join(parts)}'
    )


def build_api(
    config: ServeConfig,
    cards: dict[str, dict[str, Any]],
    token: str | None,
    metrics: Metrics,
    jobs: Jobs,
    map_upload: Callable[..., Awaitable[Any]],
) -> FastAPI:
    api = FastAPI(title="deo-ray", version=__version__, docs_url=None, redoc_url=None)
    api.add_middleware(Guard, config=config, token=token, metrics=metrics)
    api.mount("/static", StaticFiles(directory=PAGE))

    @api.exception_handler(errors.DeoRayError)
    async def refuse(_: Request, error: errors.DeoRayError) -> Response:
        return JSONResponse(
            {"detail": str(error)}, next(status for kind, status in STATUSES.items() if isinstance(error, kind))
        )

    @api.exception_handler(RequestValidationError)
    async def refuse_fields(_: Request, error: RequestValidationError) -> Response:
        problems = (
            f"{'.'.join(map(str, problem['loc'][1:])) or 'body'}: {problem['msg']}" for problem in error.errors()[:5]
        )
        return JSONResponse({"detail": "; ".join(problems)}, 422)

    @api.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(PAGE / "index.html")

    @api.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(_docs_page(api.openapi()))

    @api.get("/healthz")
    async def health() -> dict[str, str]:
        """Answers while the server is up. It needs no token, and wakes no model."""
        return {"status": "ok"}

    @api.get("/metrics")
    async def prometheus() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @api.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """Each model's kind, classes, bands and resolution."""
        shown = ("kind", "classes", "inputs", "resolution", "weights_sha256")
        return {"models": [{"name": name} | {key: card[key] for key in shown} for name, card in cards.items()]}

    @api.post("/v1/models/{name}/map", response_class=Response)
    async def map_image(name: str, upload: Annotated[Upload, Form(media_type="multipart/form-data")]) -> Response:
        """Map an uploaded image, or a pair for change. Takes the fields of Upload, and gives a COG by default."""
        if name not in cards:
            raise errors.NotFoundError(f"there is no model {name!r}; this server has {', '.join(cards)}")
        options = upload.options((), config.max_upload_pixels)
        options.prompts_for(cards[name]["kind"], upload.after is not None)
        files = [await asyncio.to_thread(_read_upload, file, config) for file in (upload.image, upload.after) if file]
        content = await map_upload(name, files, options, upload.format)
        if isinstance(content, errors.DeoRayError):
            raise content
        media_type, suffix = RESPONSES[upload.format]
        disposition = f'attachment; filename="{Path(files[0][0]).stem}-{name}.{suffix}"'
        return Response(content, media_type=media_type, headers={"content-disposition": disposition})

    @api.post("/v1/jobs", status_code=202)
    async def submit_job(request: JobRequest) -> dict[str, Any]:
        """Start mapping many scenes. Takes a JobRequest; the same one again gives the same job."""
        return (await jobs.submit(request)).view()

    @api.get("/v1/jobs")
    async def list_jobs() -> dict[str, Any]:
        """The newest 200 jobs, each with at most five of its errors."""
        views = [record.view() for record in list(reversed(jobs.records.values()))[:200]]
        return {"jobs": [view | {"request": None, "errors": dict(list(view["errors"].items())[:5])} for view in views]}

    @api.get("/v1/jobs/{job_id}")
    async def get_job(job_id: str) -> dict[str, Any]:
        """A job's progress, and the error of each scene that failed."""
        return jobs.get(job_id).view()

    @api.delete("/v1/jobs/{job_id}")
    async def cancel_job(job_id: str) -> dict[str, Any]:
        """Cancel a job. Its finished maps stay."""
        return (await jobs.cancel(jobs.get(job_id))).view()

    @api.post("/v1/jobs/{job_id}/retry", status_code=202)
    async def retry_job(job_id: str) -> dict[str, Any]:
        """Map only a job's failed, missing and changed scenes."""
        return (await jobs.enqueue(jobs.get(job_id))).view()

    return api
