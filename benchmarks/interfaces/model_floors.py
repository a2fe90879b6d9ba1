"""The least that a program must do with a model: run it on as many tensors, or read its weights."""

import json
from pathlib import Path

import numpy as np
import rasterio
import torch
from rasterio.features import shapes
from safetensors.torch import load_file, save_file

from deo_ray.mapping.predictor import batch_pixels
from deo_ray.mapping.tiles import plan_axis
from deo_ray.models.bundle import best_device, open_bundle


@torch.inference_mode()
def _run(model: str, scenes: list[int], side: int | None = None, classes: str = "", dense: bool = False) -> None:
    """scenes: each one's pixels a side, or with `side` its number of chips."""
    bundle, device = open_bundle(model, best_device()), best_device()
    tile, network = side or bundle.card.tile, bundle.model.dense if dense else bundle.model
    text = [bundle.model.encode_classes(classes.split(","))] if classes else []
    count = sum(n if side else len(plan_axis(n, tile, round(tile / 4)).starts) ** 2 for n in scenes)
    x = torch.randn(
        max(1, batch_pixels(device) // tile**2), len(bundle.card.inputs[0].bands), tile, tile, device=device
    )
    for first in range(0, count, len(x)):
        network(x[: count - first], *text).cpu()


def tiles(model: str, location: str, classes: str = "", dense: bool = False) -> None:
    """The bare model on as many tiles as the scenes have. No pixel is read or written."""
    sides = []
    for path in sorted(Path(location).glob("*.tif")) or [location]:
        with rasterio.open(path) as file:
            sides.append(file.width)
    _run(model, sides, classes=classes, dense=dense)


def chips(model: str, shards: str) -> None:
    manifest = json.loads(Path(shards, "manifest.json").read_text())
    _run(model, [manifest["splits"]["train"]], manifest["shape"][0])


def tiles_and_polygons(model: str, scene: str, classes: str) -> None:
    """And GDAL's tracing of a finished map, held whole, with nothing written."""
    tiles(model, scene)
    with rasterio.open(classes) as file:
        list(shapes(file.read(1)))


def copy_weights(checkpoint: str, destination: str) -> None:
    save_file(torch.load(checkpoint, weights_only=True), destination)


def read_weights(bundle: str) -> None:
    """They are summed, since a mapped file is not read until it is touched."""
    np.sum([value.sum() for value in load_file(next(Path(bundle).glob("*.safetensors"))).values()])
