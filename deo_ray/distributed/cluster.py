"""Joining the cluster that RAY_ADDRESS names, or starting a private Ray on loopback."""

import logging
import os
import re
import secrets
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fsspec
import ray
from pyarrow.fs import FSSpecHandler, PyFileSystem

from deo_ray import storage
from deo_ray.console import say
from deo_ray.errors import InputError
from deo_ray.startup import spare_full_collections

OBJECT_STORE_BYTES = 1_000_000_000
WORKER_ENVIRONMENT = {
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # or each printed line shows twice
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",  # every report, and the end of a run, waits for the next check
}


def _set_up_private_worker() -> None:
    spare_full_collections()
    # Ray's state API would otherwise ask whichever Ray on this machine started last.
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    # Without a dashboard, Ray Train says every second that it cannot ask one about placement groups.
    cleaner = "ray.train.v2._internal.execution.controller.placement_group_cleaner"
    logging.getLogger(cleaner).addFilter(lambda record: "State API" not in record.getMessage())
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="ray")


def _start_private(scratch_home: str, dashboard: bool) -> None:
    # A Ray head asks the cloud metadata address where it runs unless $HOME holds this file. Workers get the real
    # home back, with the user's credentials and model cache.
    Path(scratch_home, "ray_bootstrap_config.yaml").write_text("{}")
    home, loopback = str(Path.home()), "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(HOME=scratch_home, RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="disabled")
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - or any other program on a laptop starves the workers
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:  # other users of this machine can reach loopback too
        own = Path(home, ".ray", "auth_token")
        os.environ.setdefault("RAY_AUTH_TOKEN", own.read_text().strip() if own.exists() else secrets.token_hex(32))
    environment = WORKER_ENVIRONMENT | {"HOME": home, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    environment["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"  # one machine gets no notice of its end
    if not dashboard:
        # Ray Train would ask the default port, and take another Ray's "no such actor" for the end of this run.
        environment["RAY_API_SERVER_ADDRESS"] = "http://127.0.0.1:0"
    try:
        context = ray.init(
            address="local",
            include_dashboard=dashboard,
            object_store_memory=OBJECT_STORE_BYTES,
            # Workers started ahead lack this environment, so none would be used; and only a dashboard reads metrics.
            _system_config={
                "enable_worker_prestart": False,
                "prestart_worker_first_driver": False,
                "enable_metrics_collection": dashboard,
            },
            logging_level=logging.ERROR,
            runtime_env={"env_vars": environment, "worker_process_setup_hook": _set_up_private_worker},
            _node_ip_address="127.0.0.1",
        )
    finally:
        os.environ["HOME"] = home
    if dashboard:
        say(
            f"Ray dashboard: http://{context.dashboard_url} (to sign in, "
            "run `ray get-auth-token --generate` beforehand)"
        )


@contextmanager
def connected(dashboard: bool = False) -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    with TemporaryDirectory(prefix="deo-ray-") as scratch_home:
        try:
            if address := os.environ.get("RAY_ADDRESS"):
                try:
                    ray.init(logging_level=logging.ERROR, runtime_env={"env_vars": WORKER_ENVIRONMENT})
                except ConnectionError as error:
                    raise InputError(f"cannot reach the Ray cluster at RAY_ADDRESS={address}: {error}") from None
            else:
                _start_private(scratch_home, dashboard)
            yield
        finally:
            ray.shutdown()


def node_resources(name: str) -> list[float]:
    """How much of a resource each living node has, for those that have any."""
    return [amount for node in ray.nodes() if node["Alive"] and (amount := node["Resources"].get(name, 0))]


def own_node() -> dict[str, Any]:
    return next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())


def gpu_nodes() -> tuple[int, int]:
    """The most GPU nodes that an autoscaler may run, and the GPUs of each. Ray does not tell a job."""
    text = os.environ.get("DEO_RAY_GPU_NODES", "0x0")
    if not (size := re.fullmatch(r"\s*(\d+)\s*[xX]\s*(\d+)\s*", text)):
        raise InputError(f"DEO_RAY_GPU_NODES is written like 16x4, for up to 16 nodes of 4 GPUs, not {text!r}")
    return int(size[1]), int(size[2])


def gpus_within_reach() -> float:
    """Those there now, or else those of one node that an autoscaler would add."""
    return sum(node_resources("GPU")) or gpu_nodes()[1]


def ray_storage(url: str) -> dict[str, Any]:
    """Ray's own records go through s3fs too, so one set of AWS settings serves both. This client retries by itself."""
    if not storage.is_remote(url):
        return {"storage_path": url}
    s3 = fsspec.filesystem("s3", use_listings_cache=False, endpoint_url=os.environ.get("AWS_ENDPOINT_URL"))
    return {"storage_path": url.removeprefix("s3://"), "storage_filesystem": PyFileSystem(FSSpecHandler(s3))}


def lasting(location: str) -> str:
    """Ray deletes a job's uploaded working directory, so a relative location there is moved under the home folder."""
    if "://" in location or Path(location).expanduser().is_absolute() or "runtime_resources" not in Path.cwd().parts:
        return location
    return str(Path.home() / "deo-ray" / location)


def cause_of(error: BaseException) -> str:
    """The last line of an error that Ray has wrapped in a traceback."""
    return str(error).strip().splitlines()[-1]
