"""serve."""

from typing import Annotated

from typer import Argument, Option

from deo_ray.cli import options as o
from deo_ray.errors import InputError


def serve(
    models: Annotated[list[str], Argument(metavar="NAME=MODEL...")],
    port: int = 8000,
    host: Annotated[str, Option(help="Any address but loopback needs DEO_RAY_TOKEN.")] = "127.0.0.1",
    root: Annotated[
        list[str] | None, Option(help="A folder or bucket that jobs may read and write. Repeat it for more.")
    ] = None,
    state: Annotated[str | None, Option(help="Where job records are kept; by default under the first root.")] = None,
    min_replicas: int = 0,
    max_replicas: int = 2,
    idle_seconds: Annotated[float, Option(min=0, help="Before an unused replica is let go.")] = 300,
    max_upload_mb: Annotated[float, Option(min=0)] = 256,
    max_queue: Annotated[int, Option(min=1, help="Uploads waiting or running.")] = 32,
    low_precision: o.LowPrecision = False,
) -> None:
    """Serve models over HTTP, with batch jobs and a web page."""
    from deo_ray.distributed.serve.app import serve_until_stopped
    from deo_ray.distributed.serve.config import ServeConfig

    pairs = [entry.partition("=")[::2] for entry in models]
    if not all(url for _, url in pairs) or len(dict(pairs)) < len(pairs):
        raise InputError("give each model its own name: deo-ray serve landcover=runs/segment/model")
    config = ServeConfig(
        dict(pairs),
        root or [],
        state,
        min_replicas,
        max_replicas,
        idle_seconds,
        low_precision=low_precision,
        max_upload_mb=max_upload_mb,
        max_queue=max_queue,
    )
    serve_until_stopped(config, host, port)
