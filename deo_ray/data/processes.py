"""Sharding's worker processes. This file imports nothing slow, so that they can start while their parent does."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver


def start_fork_server() -> None:
    """Workers are forked from a clean server: a plain fork can inherit a lock that one of GDAL's threads holds."""
    forkserver.set_forkserver_preload(["deo_ray.data.planning", "pyproj"])
    forkserver.ensure_running()


def _set_environment(environment: dict[str, str]) -> None:
    os.environ.update(environment)


def process_pool(count: int) -> ProcessPoolExecutor:
    start_fork_server()
    return ProcessPoolExecutor(count, multiprocessing.get_context("forkserver"), _set_environment, (dict(os.environ),))
