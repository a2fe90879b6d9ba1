"""Joining the cluster that RAY_ADDRESS names, or starting a private Ray on loopback."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from pyarrow.fs import FSSpecHandler, PyFileSystem

from deo_ray import storage
from deo_ray.errors import InputError

OBJECT_STORE_BYTES = 1_000_000_000


def _start_private(scratch_home: str) -> None:
    # A Ray head asks the cloud metadata address where it runs unless $HOME holds this file. Workers get the real
    # home back, with the user's credentials and model cache.
    Path(scratch_home, "ray_bootstrap_config.yaml").write_text("{}")
    home = str(Path.home())
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["HOME"] = scratch_home
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": {"HOME": home, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}},
        )
    finally:
        os.environ["HOME"] = home


@contextmanager
def connected() -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    with TemporaryDirectory(prefix="deo-ray-") as scratch_home:
        try:
            if not os.environ.get("RAY_ADDRESS"):
                _start_private(scratch_home)
            else:
                try:
                    ray.init(logging_level=logging.ERROR)
                except ConnectionError as error:
                    raise InputError(f"cannot reach the Ray cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {error}") from None
            yield
        finally:
            ray.shutdown()


def node_resources(name: str) -> list[float]:
    """How much of a resource each living node has, for those that have any."""
    return [amount for node in ray.nodes() if node["Alive"] and (amount := node["Resources"].get(name, 0))]


def can_grow() -> bool:
    """Whether an autoscaler can add nodes. It reports its node types only where it has some to start."""
    from ray._private.state import state

    config = state.get_cluster_config()
    return bool(config and any(group.max_count for group in config.node_group_configs))


def ray_storage(url: str) -> dict[str, Any]:
    """Ray's own records go through the same S3 client as ours, so one set of AWS settings serves both."""
    if not storage.is_remote(url):
        return {"storage_path": url}
    return {"storage_path": url.removeprefix("s3://"), "storage_filesystem": PyFileSystem(FSSpecHandler(storage.filesystem(url)))}


def lasting(location: str) -> str:
    """Ray deletes a job's uploaded working directory, so a relative location there is moved under the home folder."""
    if "://" in location or Path(location).expanduser().is_absolute() or "runtime_resources" not in Path.cwd().parts:
        return location
    return str(Path.home() / "deo-ray" / location)
