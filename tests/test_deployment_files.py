"""cluster/ and infra/, against the schemas that can be checked offline."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import hcl2
import pytest
import yaml
from kubernetes_validate import validate

from deo_ray.distributed.serve.app import build
from deo_ray.distributed.serve.config import ServeConfig
from deo_ray.distributed.train import fit_to_cluster
from deo_ray.errors import InputError
from deo_ray.training.presets import compose_job, parse_words
from tests.helpers import ROOT
from tests.servers import local_cluster


def read(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


def test_the_aws_config_fits_rays_schema_and_is_private():
    from ray.autoscaler._private.util import validate_config

    validate_config(config := {"cluster_synced_files": []} | read("aws.yaml"))  # `ray up` fills that in
    assert (
        config["provider"]["use_internal_ips"] and "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    )
    assert config["available_node_types"]["gpu_spot"]["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}


@pytest.mark.parametrize(("name", "key"), [("rayjob.yaml", "rayClusterSpec"), ("rayservice.yaml", "rayClusterConfig")])
def test_kuberay_pods_fit_the_kubernetes_schema_and_hold_no_secret(name, key):
    cluster, policy = read(name)["spec"][key], read("network-policy.yaml")
    validate(policy, "1.32", strict=True)
    assert cluster["authOptions"] == {"mode": "token"}
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        validate({"apiVersion": "v1", "kind": "Pod", **group["template"]}, "1.32", strict=True)
        assert group["template"]["metadata"]["labels"] == policy["spec"]["podSelector"]["matchLabels"]
        assert all(
            "value" not in entry or entry["name"] == "DEO_RAY_GPU_NODES"
            for container in group["template"]["spec"]["containers"]
            for entry in container.get("env", [])
        )
    assert (
        cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
        and f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text()
    )


def test_jobs_are_sized_for_the_gpus_that_the_autoscalers_can_add(monkeypatch):
    spec, aws = read("rayjob.yaml")["spec"], read("aws.yaml")
    [head] = spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    [group], spot = spec["rayClusterSpec"]["workerGroupSpecs"], aws["available_node_types"]["gpu_spot"]
    gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert head["env"] == [{"name": "DEO_RAY_GPU_NODES", "value": f"{group['maxReplicas']}x{gpus}"}]
    assert f"--env DEO_RAY_GPU_NODES={spot['max_workers']}x{spot['resources']['GPU']}" in aws["docker"]["run_options"]

    def sized(*words):
        fit_to_cluster(train := compose_job("pretrain", parse_words(words)).train)
        return train.use_gpu, train.min_workers, train.workers

    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {}}])  # a head alone
    with pytest.raises(InputError, match="DEO_RAY_GPU_NODES"):
        sized()
    monkeypatch.setenv("DEO_RAY_GPU_NODES", head["env"][0]["value"])
    assert sized() == (True, None, 4) and sized(*shlex.split(spec["entrypoint"])[2:]) == (True, 8, 16)
    with pytest.raises(InputError, match="can have 16"):
        sized("train.workers=32")


def test_the_serve_config_fits_serves_schema_and_needs_a_token(bundles, monkeypatch):
    from ray.serve.schema import ServeDeploySchema

    config = read("serve.yaml")
    [application] = ServeDeploySchema(**config).applications
    assert yaml.safe_load(read("rayservice.yaml")["spec"]["serveConfigV2"]) == config
    assert application.args.keys() <= {field.name for field in fields(ServeConfig)}
    arguments = application.args | {"models": {"landcover": bundles["segment"]}, "roots": [], "state": None}
    with pytest.raises(InputError, match="DEO_RAY_TOKEN"):
        build(arguments)
    monkeypatch.setenv("DEO_RAY_TOKEN", "secret")
    assert type(build(arguments)).__name__ == "Application"


def run(program, *arguments, **options):
    path = shutil.which(program, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        pytest.skip(f"{program} is not installed; .ci/run installs it")
    done = subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, **options)
    return done.returncode, done.stdout + done.stderr


def test_the_dockerfile_passes_hadolint_and_copies_what_the_package_needs():
    assert run("hadolint", ROOT / "infra/Dockerfile") == (0, "")
    lines = (ROOT / "infra/Dockerfile").read_text().splitlines()
    copied = {name for line in lines if line.startswith("COPY") for name in line.split()[1:-1]}
    assert copied >= {"pyproject.toml", "README.md", "deo_ray"} and all((ROOT / name).exists() for name in copied)


def test_the_shell_scripts_pass_shellcheck():
    assert run("shellcheck", ROOT / "cluster/local.sh", ROOT / ".ci/run") == (0, "")


def test_the_local_cluster_starts_in_a_home_with_no_token_and_takes_a_job(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    with local_cluster(tmp_path / "log") as (_, address):
        monkeypatch.setenv("RAY_ADDRESS", address)
        status, output = run("ray", "job", "submit", "--", "python", "jobs/pretrain.py", "--help")
    assert status == 0 and "Pretrain DEO" in output, output


def test_terraform_fits_the_aws_providers_schema(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CLI_CONFIG_FILE", raising=False)
    shutil.copytree(ROOT / "infra", tmp_path, dirs_exist_ok=True)
    assert run("tofu", "fmt", "-check", "-diff", cwd=tmp_path) == (0, "")
    # conda-forge puts the provider beside tofu. With -plugin-dir, no registry is asked.
    plugins = Path(shutil.which("tofu")).parent.parent / "plugins"
    if not plugins.exists():
        pytest.skip("the AWS provider is not installed; .ci/run installs it")
    for command in (["init", "-backend=false", f"-plugin-dir={plugins}"], ["validate"]):
        status, output = run("tofu", *command, cwd=tmp_path)
        assert status == 0 and "Deprecated" not in output, output


def test_terraform_opens_nothing_to_the_internet():
    text = "\n".join(path.read_text() for path in sorted(ROOT.glob("infra/*.tf")))
    resources = {
        kind.strip('"'): next(iter(named.values()))
        for entry in hcl2.loads(text)["resource"]
        for kind, named in entry.items()
    }
    assert "0.0.0.0" not in str(resources["aws_security_group"]["ingress"])
    assert (
        sum(value is True for key, value in resources["aws_s3_bucket_public_access_block"].items() if "public" in key)
        == 4
    )
    assert "aws_s3_bucket_server_side_encryption_configuration" in resources
