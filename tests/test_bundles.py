"""Importing, loading and exporting models."""

import argparse
import json
import shutil
import subprocess
import sys

import onnxruntime
import pytest
import torch

import deo_ray
from deo_ray.bands import MULTISPECTRAL, RGB, SENTINEL2_MEAN, Units
from deo_ray.errors import InputError
from deo_ray.models import card
from tests import helpers
from tests.reference import seeded
from tests.test_datasets import Trap


@pytest.fixture(scope="module")
def checkpoint():
    return seeded.state_dict("deo_step")


def test_the_published_weights_import_reproduce_their_output_and_export_unchanged(tmp_path, cli):
    state = seeded.state_dict("deo_swin_b")
    torch.save(state, tmp_path / "deo.pth")
    cli("import", tmp_path / "deo.pth", tmp_path / "model")
    model, expected = deo_ray.load(tmp_path / "model"), seeded.vectors("deo_swin_b")["ms96/stage4"]
    assert not model.training
    assert (model.features(seeded.image("ms96", 2, 10, 96, 96))[3][:, ::8] - expected).norm() < 1e-4 * expected.norm()
    # Sentinel-2 and photographs each get their own statistics, which differ a thousandfold.
    assert model.card.input_for(RGB, Units.REFLECTANCE, "a").mean == SENTINEL2_MEAN[:3]
    assert model.card.input_for(RGB, Units.DISPLAY, "a") == card.AERIAL
    cli("export", tmp_path / "model", tmp_path / "out.pth", "--format", "torchgeo")
    exported = torch.load(tmp_path / "out.pth")
    assert exported.keys() == state.keys() and all(torch.equal(exported[key], state[key]) for key in state)


def test_a_training_checkpoint_imports_into_a_bucket(tmp_path, cli, bucket, checkpoint):
    torch.save({"student": checkpoint, "args": argparse.Namespace(lr=1), "epoch": 3}, tmp_path / "run.pth")
    cli("import", tmp_path / "run.pth", bucket)
    assert torch.equal(deo_ray.load(bucket).rgb_stem.conv.weight, checkpoint["_orig_mod.module.conv_rgb.0.weight"])
    assert "--overwrite" in cli("import", tmp_path / "run.pth", bucket, status=2)


def test_weights_that_do_not_fit_or_that_hold_code_are_refused(tmp_path, cli, checkpoint):
    for content, cause in [
        ({key: value for key, value in checkpoint.items() if ".features.4.5." not in key}, "13 missing"),
        (checkpoint | {"module.extra": torch.zeros(1)}, "1 unexpected (extra)"),
        ({"weight": torch.zeros(1)}, "is not DEO"),
        ({"student": {}, "args": Trap(str(tmp_path / "ran"))}, "holds code"),
    ]:
        torch.save(content, tmp_path / "bad.pth")
        assert cause in cli("import", tmp_path / "bad.pth", tmp_path / "model", status=2)
    (tmp_path / f"w-{'0' * 64}.pth").write_bytes(b"cut short")
    assert "Download it again" in cli("import", tmp_path / f"w-{'0' * 64}.pth", tmp_path / "model", status=2)
    assert not (tmp_path / "ran").exists() and not (tmp_path / "model").exists()


def test_a_damaged_or_newer_bundle_is_refused(tmp_path, bundles):
    folder = shutil.copytree(bundles["segment"], tmp_path / "model")
    [weights] = folder.glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(InputError, match="checksum"):
        deo_ray.load(folder)
    weights.unlink()
    with pytest.raises(InputError, match="does not exist"):
        deo_ray.load(folder)
    (folder / "model.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        deo_ray.load(folder)


def test_sentinel_2_counts_are_refused_by_the_aerial_profile():
    with pytest.raises(InputError, match="its units are reflectance"):
        card.AERIAL.normalise(
            torch.zeros(1, 10, 4, 4), torch.ones(1, 4, 4, dtype=torch.bool), MULTISPECTRAL, Units.REFLECTANCE
        )


@pytest.mark.parametrize(
    "kind",
    ["segment", pytest.param("classify", marks=pytest.mark.slow), pytest.param("change", marks=pytest.mark.slow)],
)
def test_a_head_exports_to_onnx(tmp_path, cli, kind):
    bundle = helpers.random_bundle(tmp_path / "model", kind, tile=40)
    cli("export", bundle, tmp_path / "head.onnx", "--format", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "head.onnx", providers=["CPUExecutionProvider"])
    inputs = {entry.name: seeded.image(entry.name, 1, 10, 40, 40) for entry in session.get_inputs()}
    [found] = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    torch.testing.assert_close(torch.from_numpy(found), deo_ray.load(bundle)(*inputs.values()), atol=1e-4, rtol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["deo_ray_model"])["inputs"][0]["bands"] == list(
        MULTISPECTRAL
    )


def test_loading_a_bundle_leaves_the_random_state_and_torchs_compiler_alone(bundles):
    code = (
        "import sys, torch, deo_ray; before = torch.get_rng_state(); deo_ray.load(sys.argv[1]); "
        "assert torch.equal(before, torch.get_rng_state()) and 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, bundles["segment"]], check=True)


def test_help_imports_no_torch():
    code = "import sys, deo_ray.cli; assert not {'torch', 'ray'} & set(sys.modules); deo_ray.cli.main(['--help'])"
    assert "pretrain" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
