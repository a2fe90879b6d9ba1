"""Sharding real files beside only reading them with rasterio, in as many processes. Starting Python is not counted.

python -m benchmarks.sharding FOLDER [--dataset NAME]
"""

import argparse
import shutil
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.interfaces.file_floors import read_all
from deo_ray.data.datasets import read_dataset
from deo_ray.data.own_files import own_source
from deo_ray.data.sharding import write_shards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dataset")
    arguments, rounds = parser.parse_args(), []
    folders = [arguments.folder]
    with TemporaryDirectory() as scratch:
        for _ in range(6):
            start = time.perf_counter()
            read_all(arguments.folder)
            middle = time.perf_counter()
            write_shards(
                read_dataset(arguments.dataset, folders) if arguments.dataset else own_source(folders), scratch
            )
            rounds.append((middle - start, time.perf_counter() - middle))
            shutil.rmtree(scratch)
    reading, sharding = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"reading {reading:.2f} s, sharding {sharding:.2f} s, {reading / sharding:.0%} of the speed")


if __name__ == "__main__":
    main()
