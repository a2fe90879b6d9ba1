"""The small inputs, and large ones of ten times the size. Their sides fit no tile, block or chip."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from rasterio.transform import from_origin

from benchmarks.scenes import write_scene
from deo_ray.bands import MULTISPECTRAL
from deo_ray.data.own_files import LabelOptions, own_source
from deo_ray.data.sharding import write_shards
from deo_ray.data.synthetic import CLASSES, synthetic_scene
from deo_ray.models.backbone import STUDENTS
from deo_ray.models.importing import import_checkpoints
from deo_ray.models.published import to_torchgeo
from deo_ray.models.swin import SwinStudent
from tests import helpers

CHIP = 80


def write_models(folder: Path) -> None:
    for kind in ("backbone", "segment"):
        helpers.random_bundle(folder / kind, kind, tile=256, width=64)
    helpers.cafe_bundle(folder / "cafe")


def _write_chips(folder: Path, count: int) -> None:
    image, _ = synthetic_scene(1, 512)
    for number in range(count):
        top, left, place = (
            number * 7 % 400,
            number * 13 % 400,
            from_origin(300_000 + 100 * number, 5e6 + 1e3 * number, 10, 10),
        )
        chip = image[:, top : top + CHIP, left : left + CHIP]
        helpers.write_raster(folder / CLASSES[number % 4] / f"{number}.tif", chip, MULTISPECTRAL, transform=place)


def _write_shards(folder: Path, side: int) -> None:
    image, classes = synthetic_scene(2, side)
    before, after, mask = (
        str(helpers.write_raster(folder / f"labelled/{name}.tif", values, MULTISPECTRAL if values.ndim == 3 else None))
        for name, values in (("before", image), ("after", np.roll(image, 40, 1)), ("mask", classes))
    )
    for name, source in (
        ("segment", own_source([before], LabelOptions(mask, CLASSES))),
        ("change", own_source([before], LabelOptions(mask, CLASSES, after=after))),
        ("classify", own_source([folder / "chips"], LabelOptions(class_folders=True))),
    ):
        write_shards(replace(source, size=CHIP), folder / name)


def write_inputs(folder: Path, times: int) -> None:
    def side(small: int) -> int:
        return round(small * times**0.5)

    (folder / "scenes").mkdir(parents=True)
    for name, small in (("scene", 650), ("wide", 1900), ("narrow", 170)):
        write_scene(folder / f"{name}.tif", side(small))
    for number in range(2 * times):
        write_scene(folder / f"scenes/{number}.tif", 420)
    _write_chips(folder / "chips", 300 * times)
    _write_shards(folder, side(630))
    student = SwinStudent(replace(STUDENTS["swin_b"], width=8 * round(side(40) / 8)))
    torch.save(to_torchgeo(student), folder / "published.pth")
    import_checkpoints([str(folder / "published.pth")], folder / "imported")
