"""Small files and models to test with."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import rasterio
import torch
from rasterio.transform import from_origin

from deo_ray.bands import MULTISPECTRAL
from deo_ray.data.own_files import LabelOptions, own_source
from deo_ray.data.sharding import write_shards
from deo_ray.data.synthetic import CLASSES, synthetic_scene, write_synthetic_scenes
from deo_ray.models import card
from deo_ray.models.backbone import STUDENTS
from deo_ray.models.bundle import save_bundle
from deo_ray.models.heads import HeadConfig, TaskModel, build_backbone

ROOT = Path(__file__).parent.parent
UTM = {"crs": "EPSG:32633", "transform": from_origin(500_000, 5_000_000, 10, 10)}
PLAIN = {"crs": None, "transform": None}
# The real teacher, on views so small that a step takes a fraction of a second.
TINY = {
    "views.global_size": 32,
    "views.local_size": 16,
    "teacher.size": 28,
    "train.batch_size": 4,
    "train.steps": 4,
    "train.log_every": 1,
}


def write_raster(path, values, names=None, scales=None, offsets=None, tags=None, **profile):
    path, values = Path(path), values[None] if values.ndim == 2 else values
    path.parent.mkdir(parents=True, exist_ok=True)
    driver = {".png": "PNG", ".jpg": "JPEG", ".jp2": "JP2OpenJPEG"}.get(path.suffix, "GTiff")
    shape = {"count": len(values), "height": values.shape[1], "width": values.shape[2], "dtype": values.dtype}
    with rasterio.open(path, "w", driver, **shape, **((PLAIN if driver in ("PNG", "JPEG") else UTM) | profile)) as file:
        file.write(values)
        file.update_tags(**tags or {})
        if names:
            file.descriptions = tuple(names)
        if scales:
            file.scales, file.offsets = [scales] * len(values), [offsets or 0] * len(values)
    return path


def read_raster(path):
    with rasterio.open(path) as file:
        return file.read()


def counts(height=48, width=None, seed=0):
    """Ten bands of plausible reflectance counts."""
    return synthetic_scene(seed, max(height, width or height, 8))[0][:, :height, : width or height].copy()


def photograph(height=48, width=None, seed=0):
    return np.random.default_rng(seed).integers(30, 256, (3, height, width or height), dtype=np.uint8)


def ten_band_file(path, height=48, width=None, seed=0, **profile):
    return write_raster(path, counts(height, width, seed), MULTISPECTRAL, **profile)


def classified_shards(folder, destination=None):
    for number in range(40):
        image = (
            counts(32, seed=number) // 4 + 300 + number % 2 * 500 * np.arange(10, dtype=np.uint16)[:, None, None] // 4
        )
        place = from_origin(500_000 + 1000 * number, 5_000_000, 10, 10)
        write_raster(
            folder / "scenes" / ("bright" if number % 2 else "dark") / f"{number}.tif",
            image,
            MULTISPECTRAL,
            transform=place,
        )
    destination = str(destination or folder / "shards")
    write_shards(own_source([folder / "scenes"], LabelOptions(class_folders=True)), destination, workers=2)
    return destination


def segmented_shards(folder):
    write_synthetic_scenes(folder, range(2), size=256)
    source = own_source([folder / "scenes"], LabelOptions(str(folder / "masks"), CLASSES))
    write_shards(replace(source, size=64), folder / "shards", workers=2)
    return str(folder / "shards")


def random_bundle(path, kind, student="swin_small", tile=64, width=16, seed=0, **changes):
    torch.manual_seed(seed)
    config = replace(STUDENTS[student])
    model, architecture = build_backbone(config), {"backbone": asdict(config)}
    described = card.ModelCard("backbone", architecture, [card.MULTISPECTRAL, card.OPTICAL], tile)
    if kind != "backbone":
        head = HeadConfig(kind, len(CLASSES), width)
        model = TaskModel(model, head)
        # Batch norms that have seen imagery, and a head with no favourite, so that a map has several classes.
        x = card.MULTISPECTRAL.standardise(torch.from_numpy(np.stack([counts(64, seed=n) for n in range(6)])).float())
        inputs = [x, x.roll(1, 0)] if kind == "change" else [x]
        with torch.no_grad():
            for norm in model.modules():
                norm.momentum = 1
            logits = model(*inputs)
            last = model.head if kind == "classify" else model.head.decoder.classifier
            last.bias -= logits.transpose(0, 1).flatten(1).mean(1)
        described = card.ModelCard(
            kind, architecture | {"head": asdict(head)}, [card.MULTISPECTRAL], tile, 10, list(CLASSES), [0, 1, 2, 3]
        )
    save_bundle(path, model.eval(), replace(described, **changes))
    return str(path)


def cafe_bundle(path):
    """The small model's real encoders, with an untrained aggregation."""
    from deo_ray.models.cafe.config import SMALL
    from deo_ray.models.cafe.published import start_training

    torch.manual_seed(0)
    model = start_training(SMALL, None).eval()
    save_bundle(path, model, card.ModelCard("cafe", asdict(model.config), [card.IMAGENET], model.config.window))
    return str(path)
