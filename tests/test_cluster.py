"""Jobs on a real Ray cluster of two nodes, with a real S3 server, and what happens when parts of it die."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from ray.cluster_utils import Cluster

import deo_ray
from deo_ray import storage
from deo_ray.training import checkpoints
from deo_ray.training.logs import read_metrics
from tests import helpers
from tests.ranks import on_ranks
from tests.servers import FlakyProxy, free_ports, wait_for
from tests.test_training import NO_TEACHER, RUN, assert_same_run, job_for, train

BIN = Path(sys.executable).parent
NODE = {"num_cpus": 1, "object_store_memory": 100 * 2**20}


@pytest.fixture(scope="module")
def proxy(s3_server):
    with FlakyProxy(s3_server) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def cluster(proxy):
    """Its nodes reach S3 through the proxy, and its head is started in the checkout."""
    port, head_agent, node_agent = free_ports(3)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(helpers.ROOT)
        patch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
        patch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "20")
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", os.environ.get("RAY_AUTH_TOKEN", "only-for-these-tests"))
        direct = os.environ["AWS_ENDPOINT_URL"]
        patch.setenv("AWS_ENDPOINT_URL", proxy.url)
        quick = {
            "health_check_period_ms": 1000,
            "health_check_initial_delay_ms": 1000,
            "health_check_failure_threshold": 4,
        }
        cluster = Cluster(
            initialize_head=True,
            head_node_args=NODE
            | {
                "include_dashboard": True,
                "dashboard_port": port,
                "dashboard_agent_listen_port": head_agent,
                "_system_config": quick,
            },
        )
        cluster.add_node(**NODE, dashboard_agent_listen_port=node_agent)
        cluster.environment = os.environ | {"RAY_ADDRESS": cluster.address}
        cluster.dashboard = f"http://127.0.0.1:{port}"
        patch.setenv("AWS_ENDPOINT_URL", direct)
        yield cluster
        cluster.shutdown()


def submit(cluster, *words):
    command = [BIN / "ray", "job", "submit", *map(str, words)]
    done = subprocess.run(
        command,
        env=cluster.environment | {"RAY_ADDRESS": cluster.dashboard},
        cwd=helpers.ROOT,
        capture_output=True,
        text=True,
        timeout=400,
    )
    return done.returncode, done.stdout + done.stderr


def test_real_imagery_in_s3_is_pretrained_through_ray_job_submit(cluster, data, bucket, cli):
    cli("shard", data / "eurosat_ms", f"{bucket}/shards", "--dataset", "eurosat")
    settings = [
        f"data.url={bucket}/shards",
        f"run.storage={bucket}/runs",
        "train.workers=2",
        "train.steps=8",
        "train.log_every=1",
    ]
    status, output = submit(cluster, "--working-dir", ".", "--", "python", "jobs/pretrain.py", *settings)
    assert status == 0 and "time left" in output, output
    assert deo_ray.load(f"{bucket}/runs/pretrain-small/model").card.provenance["step"] == 8
    rows = read_metrics(f"{bucket}/runs/pretrain-small")
    assert rows[-1]["optical_cls"] > rows[0]["optical_cls"] + 0.1


def test_the_bare_job_trains_on_synthetic_scenes_and_says_so(cluster, tmp_path):
    status, output = submit(cluster, "--", "python", "jobs/pretrain.py", f"run.storage={tmp_path}", "train.steps=1")
    assert status == 0 and "synthetic scenes" in output, output
    assert (tmp_path / "pretrain-synthetic/model/model.json").exists()


def test_a_batch_maps_around_a_bad_scene_and_a_rerun_does_only_what_changed(cluster, bucket, bundles, tmp_path):
    for name in ("a", "deep/b", "c"):
        storage.write_bytes(
            f"{bucket}/in/{name}.tif",
            helpers.ten_band_file(tmp_path / "scene.tif", 70).read_bytes()[: 99 if name == "c" else None],
        )

    def run(*options):
        command = [
            sys.executable,
            "jobs/map.py",
            f"model={bundles['segment']}",
            f"src={bucket}/in",
            f"dest={bucket}/out",
            "outputs=vectors",
            *options,
        ]
        done = subprocess.run(
            command, env=cluster.environment, cwd=helpers.ROOT, capture_output=True, text=True, timeout=200
        )
        print(done.stderr)
        return done.returncode, done.stdout.strip().rpartition(": ")[2]

    assert run() == (2, "2 mapped, 0 already done, 1 failed")
    assert "c.tif is damaged" in storage.read_json(f"{bucket}/out/c.result.json")["error"]
    storage.write_bytes(f"{bucket}/in/c.tif", (tmp_path / "scene.tif").read_bytes())
    storage.remove(f"{bucket}/out/deep/b.gpkg")
    assert run() == (0, "2 mapped, 1 already done, 0 failed")


class Driver:
    """A long run whose steps can be held back at the proxy, so that a fault lands where the test means it to."""

    def __init__(self, cluster, proxy, shards, bucket, log, **changes):
        self.cluster, self.proxy, self.folder, self.log = cluster, proxy, f"{bucket}/pretrain-small", log
        self.settings = LONG | {"data.url": shards, "run.storage": bucket, "train.workers": 2} | changes

    @contextmanager
    def running(self):
        command = [sys.executable, "jobs/pretrain.py", *(f"{key}={value}" for key, value in self.settings.items())]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, env=self.cluster.environment, cwd=helpers.ROOT, stdout=log, stderr=log
            )
        try:
            yield self.process
        finally:
            self.process.kill()
            self.proxy.fault = lambda *_: None
            self.proxy.released.set()

    @contextmanager
    def stalled_uploading(self, step):
        """Entered once the checkpoint of this step has begun to upload. That upload never ends."""
        self.proxy.released.clear()
        faults = self.proxy.faults
        self.proxy.fault = lambda method, path: (
            "hold" if method == "PUT" and f"step-{step:09d}/checkpoint.json" in path else None
        )
        wait_for(lambda: self.proxy.faults > faults or self.process.poll() is not None, 200, f"step {step}")
        assert self.process.poll() is None, self.log.read_text()
        yield
        assert checkpoints.latest(self.folder).step == step - 2
        self.proxy.fault = lambda *_: None

    def workers(self):
        """Only descendants of this test's own nodes."""
        raylets = [
            psutil.Process(node.all_processes["raylet"][0].process.pid) for node in self.cluster.list_all_nodes()
        ]
        return [
            child
            for raylet in raylets
            for child in raylet.children()
            if child.is_running() and child.status() != "zombie" and "RayTrainWorker" in " ".join(child.cmdline())
        ]


LONG = RUN | NO_TEACHER | {"train.steps": 16}


@pytest.fixture(scope="module")
def remote_chips(s3_server, tmp_path_factory):
    return helpers.classified_shards(tmp_path_factory.mktemp("remote"), "s3://tests/cluster-chips")


@pytest.fixture(scope="module")
def unbroken(remote_chips, tmp_path_factory):
    return on_ranks(2, train, job_for(remote_chips, tmp_path_factory.mktemp("unbroken"), LONG))[0]


def test_an_elastic_run_outlives_its_node_and_grows_again(cluster, proxy, remote_chips, bucket, unbroken, tmp_path):
    elastic = {"train.min_workers": 1, "train.grow_every_seconds": 1}
    driver = Driver(cluster, proxy, remote_chips, bucket, tmp_path / "log", **elastic)
    with driver.running() as process:
        with driver.stalled_uploading(6):
            assert len(driver.workers()) == 2
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        with driver.stalled_uploading(10), pytest.MonkeyPatch.context() as patch:
            # Rank 0 may land on this node next, and only the proxy can stall its uploads.
            patch.setenv("AWS_ENDPOINT_URL", proxy.url)
            cluster.add_node(**NODE)
            # Ray looks for nodes every 20 seconds, and a stalled upload is retried sooner.
            wait_for(lambda: len(driver.workers()) == 2, 120, "a second worker")
        assert process.wait(300) == 0, driver.log.read_text()
    assert [row["workers"] for row in read_metrics(driver.folder)] == [2] * 4 + [1] * 4 + [2] * 8
    assert_same_run(driver.folder, unbroken, tolerance=1e-4)
    assert json.loads(storage.read_bytes(f"{driver.folder}/model/model.json"))["provenance"]["step"] == 16


# Last, since Ray keeps a killed driver's reservation from elastic runs for three minutes.
def test_a_killed_worker_an_outage_and_a_killed_driver_cost_nothing(
    cluster, proxy, remote_chips, bucket, unbroken, tmp_path
):
    driver = Driver(cluster, proxy, remote_chips, bucket, tmp_path / "log")
    with driver.running() as process:
        with driver.stalled_uploading(4):
            driver.workers()[-1].kill()
        # Three seconds in which every request fails, once the restarted workers are under way.
        wait_for(lambda: "Resuming" in driver.log.read_text(), 120, "the restart")
        faults, proxy.fault = proxy.faults, lambda *_: "503"
        wait_for(lambda: proxy.faults > faults + 30, 60, "the outage")
        with driver.stalled_uploading(12):
            process.kill()
            wait_for(lambda: not driver.workers(), 60, "the end of the workers")
    with driver.running() as process:
        assert process.wait(200) == 0, driver.log.read_text()
    assert_same_run(driver.folder, unbroken, tolerance=0)
