"""cluster/ and infra/, against the schemas that can be checked offline."""

import shlex
from dataclasses import fields

import hcl2
import pytest
import yaml
from kubernetes_validate import validate

from deo_ray.distributed.serve.app import build
from deo_ray.distributed.serve.config import ServeConfig
from deo_ray.errors import InputError
from deo_ray.training.presets import compose_job, parse_words
from tests.helpers import ROOT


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
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        validate({"apiVersion": "v1", "kind": "Pod", **group["template"]}, "1.32", strict=True)
        assert group["template"]["metadata"]["labels"] == policy["spec"]["podSelector"]["matchLabels"]
        assert all(
            "value" not in entry
            for container in group["template"]["spec"]["containers"]
            for entry in container.get("env", [])
        )
    assert (
        cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
        and f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text()
    )


def test_the_ray_jobs_command_is_one_that_the_product_takes():
    _, name, *words = shlex.split(read("rayjob.yaml")["spec"]["entrypoint"])
    job = compose_job(name, parse_words(words))
    job.train.check_workers(job.train.workers)
    assert job.train.min_workers < job.train.workers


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


def test_terraform_parses_and_opens_nothing_to_the_internet():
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
