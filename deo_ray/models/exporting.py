"""Bundles to other tools' formats. Each file is run, and compared with our own outputs, before it gets its name."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from deo_ray import storage
from deo_ray.errors import DeoRayError, InputError
from deo_ray.models.bundle import Bundle, open_bundle
from deo_ray.models.published import to_torchgeo
from deo_ray.models.swin import SwinStudent

BOUND = 1e-4


def _example(bands: int, side: int, seed: int, batch: int = 2) -> Tensor:
    return torch.randn(batch, bands, side, side, generator=torch.Generator().manual_seed(seed))


def _error(theirs: Tensor, ours: Tensor) -> float:
    return float((theirs - ours).norm() / ours.norm())


@torch.no_grad()
def _write_torchgeo(bundle: Bundle, path: Path) -> float:
    from deo_ray.models.torchvision_swin import TorchvisionDeo

    student = getattr(bundle.model, "backbone", bundle.model)
    if not isinstance(student, SwinStudent):
        raise InputError("TorchGeo's DEO layout holds a Swin trunk, and this model has none")
    torch.save(to_torchgeo(student), path)
    plain = torch.nn.ModuleDict({"feat_extr": TorchvisionDeo(student.config)}).eval()
    plain.load_state_dict(torch.load(path, weights_only=True))
    examples = [_example(bands, 96, bands) for bands in (3, 10)]
    return max(_error(plain["feat_extr"](x)[-1], student.encode(x).stages[-1]) for x in examples)


@torch.no_grad()
def _write_onnx(bundle: Bundle, path: Path) -> float:
    import onnxruntime

    card = bundle.card
    if card.kind in ("backbone", "cafe"):
        raise InputError("ONNX export takes a classification, segmentation or change head")
    names = ["image", "after"] if card.kind == "change" else ["image"]
    # Another batch size than the traced one, to show that the batch is free.
    examples = [_example(len(card.inputs[0].bands), card.tile, seed, batch=3) for seed in range(len(names))]
    ours = bundle.model(*examples)  # first, so that the window plans are made of real tensors
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            bundle.model,
            tuple(example[:2] for example in examples),
            input_names=names,
            output_names=["logits"],
            dynamic_shapes=[{0: "batch"}] * len(names),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["deo_ray_model"] = json.dumps(asdict(card))
    program.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [theirs] = session.run(None, {name: example.numpy() for name, example in zip(names, examples, strict=True)})
    return _error(torch.from_numpy(theirs), ours)


def export_model(model: storage.Location, destination: storage.Location, layout: str, overwrite: bool = False) -> float:
    """Gives the relative error between the exported file's outputs and ours."""
    writers, url = {"torchgeo": _write_torchgeo, "onnx": _write_onnx}, storage.absolute(destination)
    if layout not in writers:
        raise InputError(f"--format is torchgeo or onnx, not {layout!r}")
    storage.check_bucket(url)
    if storage.exists(url) and not overwrite:
        raise InputError(f"{url} exists. Give --overwrite to replace it")
    bundle = open_bundle(model)
    with storage.writing(url) as path:
        if not (error := writers[layout](bundle, path)) < BOUND:
            raise DeoRayError(f"the exported model differs from ours by {error:.2g}, so it was not written")
    return error
