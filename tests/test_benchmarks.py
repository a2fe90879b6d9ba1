"""The benchmarks run. Nothing here is timed."""

import os
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT


def installed_with(*names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needed = map(Requirement, metadata.requires(name) or [])
            waiting += [need.name for need in needed if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


def run(*words, **environment):
    command = [sys.executable, "-m", *words]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_model_benchmarks_need_only_torch_torchvision_timm_and_transformers(tmp_path):
    kept = installed_with("torch", "torchvision", "timm", "transformers") | {"deo-ray"}
    owners = metadata.packages_distributions()
    hidden = [name for name, own in owners.items() if kept.isdisjoint(map(canonicalize_name, own))]
    hidden = sorted(set(hidden) - sys.stdlib_module_names - {"tests", "benchmarks"})
    assert {"ray", "deepspeed", "rasterio", "hydra", "tenacity"} <= set(hidden)
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    options = "--quick --no-compile --repeats 1 --windows 1 --classes 2".split()
    output = run("benchmarks.models", "step", "precision", "cafe", *options, PYTHONPATH=str(tmp_path))
    assert output.count("times as fast as the quicker baseline") == 2 and "gradients' cosine is 0.9" in output
