"""Fixtures. Nothing that a test starts may reach past this machine, or write into the user's home."""

import os
import tempfile
import uuid
from multiprocessing import forkserver
from pathlib import Path

_home = tempfile.mkdtemp(prefix="deo-ray-home-")
# Without this file a Ray head asks the cloud metadata address where it runs.
Path(_home, "ray_bootstrap_config.yaml").write_text("{}")
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
for _name in [name for name in os.environ if name.startswith(("AWS_", "RAY_"))] + ["DEO_RAY_TOKEN"]:
    os.environ.pop(_name, None)
os.environ.update(
    HOME=_home,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="testtest",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",  # test files run side by side, one to a core
    RAY_worker_niceness="0",
    DS_ACCELERATOR="cpu",
    HF_HUB_DISABLE_TELEMETRY="1",
    COLUMNS="200",
)

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from deo_ray import storage  # noqa: E402
from tests import helpers, ranks, servers  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("DEO_RAY_NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """Started here, before sharding can start it with fewer imports."""
    ranks.CONTEXT.set_forkserver_preload(ranks.PRELOADED)
    forkserver.ensure_running()


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("DEO_RAY_TEST_DATA", helpers.ROOT.parent / "shared" / "data")).absolute()
    if not (folder / "eurosat_ms").exists():
        pytest.skip(f"no real imagery in {folder}; set DEO_RAY_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as port:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        # One bucket, since SeaweedFS sets volumes aside for each.
        storage.retried("s3://tests", lambda: storage.filesystem("s3://").call_s3("create_bucket", Bucket="tests"))
        yield port


@pytest.fixture
def bucket(s3_server):
    return f"s3://tests/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def flaky(s3_server, monkeypatch):
    """A proxy in front of the S3 server, through which this process now goes."""
    with servers.FlakyProxy(s3_server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Gives its output, after checking its exit status."""
    from deo_ray.cli import main

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert exit_.value.code == status, output
        return output.err if status else output.out

    return run


@pytest.fixture(scope="session")
def chips(tmp_path_factory):
    """Shards of 40 small ten-band chips in two classes."""
    return helpers.classified_shards(tmp_path_factory.mktemp("chips"))


@pytest.fixture(scope="session")
def masked_chips(tmp_path_factory):
    """Shards of synthetic scenes with masks of four classes."""
    return helpers.segmented_shards(tmp_path_factory.mktemp("masked"))


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    """A bundle of each kind, with random weights."""
    folder = tmp_path_factory.mktemp("bundles")
    return {kind: helpers.random_bundle(folder / kind, kind) for kind in ("backbone", "classify", "segment", "change")}


@pytest.fixture(scope="session")
def cafe_bundle(tmp_path_factory):
    return helpers.cafe_bundle(tmp_path_factory.mktemp("cafe") / "model")
