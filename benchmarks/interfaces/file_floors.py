"""The least that a program must do with the files: read them with rasterio."""

import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import rasterio
from rasterio.windows import Window

ROWS = 1024


def thumbnail(path: str) -> None:
    with rasterio.open(path) as file:
        file.read(out_shape=(file.count, 512, 512))


def _read_rows(job: tuple[Path, int, int]) -> None:
    path, part, parts = job
    with rasterio.open(path) as file:
        for top in range(part * ROWS, file.height, parts * ROWS):
            file.read(window=Window(0, top, file.width, min(ROWS, file.height - top)))


def read_all(location: str | Path) -> None:
    """In as many processes as sharding uses."""
    os.environ.pop("AWS_ACCESS_KEY_ID", None)  # with it, rasterio builds an AWS session for every file that it opens
    os.environ["GDAL_DISABLE_READDIR_ON_OPEN"] = "TRUE"
    found = sorted(Path(location).rglob("*")) or [Path(location)]
    files, workers = [path for path in found if path.suffix in (".tif", ".jpg")], os.cpu_count() or 1
    parts = workers if len(files) < workers else 1
    jobs = [(path, part, parts) for path in files for part in range(parts)]
    with ProcessPoolExecutor(workers) as pool:
        list(pool.map(_read_rows, jobs, chunksize=1 + len(jobs) // (8 * workers)))
