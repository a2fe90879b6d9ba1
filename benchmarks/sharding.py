"""Sharding beside only reading the same files with rasterio, in as many processes; and its peak memory.

python -m benchmarks.sharding [--data FOLDER_WITH_EUROSAT] [--side 4096]
"""

import argparse
import os
import shutil
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import rasterio

from deo_ray.data.datasets import read_dataset
from deo_ray.data.own_files import own_source
from deo_ray.data.sharding import write_shards
from deo_ray.imagery.catalogue import is_raster
from deo_ray.imagery.grid import Grid


def read_rows(job: tuple[Path, int, int]) -> None:
    path, part, parts = job
    with rasterio.open(path) as file:
        for window in list(Grid(file.width, file.height).blocks(1024, file.width))[part::parts]:
            file.read(window=window)


def only_read(folder: Path) -> None:
    files, workers = [path for path in sorted(folder.rglob("*")) if is_raster(str(path))], os.cpu_count() or 1
    parts = workers if len(files) < workers else 1
    jobs = [(path, part, parts) for path in files for part in range(parts)]
    with ProcessPoolExecutor(workers) as pool:
        list(pool.map(read_rows, jobs, chunksize=1 + len(jobs) // (8 * workers)))


def compare(name: str, folder: Path, dataset: str | None, scratch: Path) -> None:
    def shard() -> None:
        write_shards(read_dataset(dataset, [folder]) if dataset else own_source([folder]), scratch / "shards")

    times: list[list[float]] = [[], []]
    for _ in range(4):
        for own, work in zip(times, (partial(only_read, folder), shard), strict=True):
            start = time.perf_counter()
            work()
            own.append(time.perf_counter() - start)
        shutil.rmtree(scratch / "shards")
    reading, sharding = (statistics.median(own[1:]) for own in times)
    print(
        f"{name}: reading {reading:.2f} s, sharding {sharding:.2f} s, {reading / sharding:.0%} of the speed", flush=True
    )


def _write_scene(path: Path, side: int) -> None:
    from benchmarks.scenes import write_scene  # it imports torch, which must stay out of the measured process

    path.parent.mkdir()
    write_scene(path, side)


def shard_peak(folder: Path) -> float:
    """Megabytes of the command's largest process."""
    command, peak = psutil.Popen([sys.executable, "-m", "deo_ray", "shard", folder, f"{folder}-shards"]), 0
    while command.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, *(process.memory_info().rss for process in (command, *command.children(recursive=True))))
        time.sleep(0.02)
    return peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("DEO_RAY_TEST_DATA"))
    parser.add_argument("--side", type=int, default=4096)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ.pop("AWS_ACCESS_KEY_ID", None)  # with it, rasterio builds an AWS session for every file that it opens
    with TemporaryDirectory() as name:
        scratch = Path(name)
        for kind in ("eurosat_ms", "eurosat_rgb") if arguments.data else ():
            compare(kind, arguments.data / kind, "eurosat", scratch)
        for side in (arguments.side, 2 * arguments.side):
            with ProcessPoolExecutor(1) as pool:
                pool.submit(_write_scene, scratch / str(side) / "scene.tif", side).result()
            peak = shard_peak(scratch / str(side))
            print(f"one ten-band scene of {side} pixels: the largest worker peaks at {peak:.0f} MB")
        compare(f"one deflated scene of {arguments.side} pixels", scratch / str(arguments.side), None, scratch)


if __name__ == "__main__":
    main()
