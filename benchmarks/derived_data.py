"""Labelled sets made from EuroSAT's real chips, for the figures in the docs.

python -m benchmarks.derived_data mosaics EUROSAT_RGB DEST    masks of ten named classes, for CAFe-DINO
python -m benchmarks.derived_data pairs EUROSAT_MS DEST       two dates, with some chips swapped for another class

Each writes shards in which train, val and test are made of different chips.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from deo_ray.bands import MULTISPECTRAL
from deo_ray.data.datasets import read_dataset
from deo_ray.data.sharding import write_shards
from deo_ray.data.shards import Shards
from deo_ray.data.source import Item, Source
from deo_ray.imagery.masks import simple_coding
from deo_ray.imagery.options import ReadOptions
from tests.helpers import write_raster

NAMES = (
    "annual crop,forest,herbaceous vegetation,highway,industrial,pasture,permanent crop,residential,river,sea or lake"
).split(",")
COUNTS = {"train": 600, "val": 30, "test": 80}


def mosaic(random: np.random.Generator, images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """98 pixels a side, from four chips that meet at a random point."""
    chosen = random.integers(len(images), size=(2, 2))
    top, left = random.integers(0, 31, 2)
    image = images[chosen].transpose(2, 0, 3, 1, 4).reshape(-1, 128, 128)
    mask = np.kron(labels[chosen], np.ones((64, 64))).astype(np.uint8)
    return image[:, top : top + 98, left : left + 98], mask[top : top + 98, left : left + 98]


def pair(random: np.random.Generator, images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    """The later date has other light, noise, a shift of a pixel, and a rectangle from a chip of another class."""
    first = random.integers(len(images))
    other = random.choice(np.flatnonzero(labels != labels[first]))
    mask = np.zeros((64, 64), np.uint8)
    (top, left), (height, width) = random.integers(0, 44, 2), random.integers(10, 36, 2)
    mask[top : top + height, left : left + width] = 1
    later = np.where(mask, images[other], np.roll(images[first], random.integers(-1, 2, 2), (1, 2)))
    later = later * random.uniform(0.85, 1.15) * random.uniform(0.95, 1.05, (10, 1, 1)) + random.normal(
        0, 15, later.shape
    )
    return images[first], mask, later.clip(1, 20_000).astype(np.uint16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["mosaics", "pairs"])
    parser.add_argument("eurosat")
    parser.add_argument("destination")
    arguments, random, items = parser.parse_args(), np.random.default_rng(0), []
    is_change = arguments.kind == "pairs"
    with TemporaryDirectory() as name:
        write_shards(read_dataset("eurosat", [arguments.eurosat]), f"{name}/chips")
        shards = Shards(f"{name}/chips")
        for split, count in COUNTS.items():
            chips = shards.batch(shards.rows([split]))
            for key in (f"{split}_{number}" for number in range(count)):
                arrays = (pair if is_change else mosaic)(random, chips.image.numpy(), chips.target.numpy())
                paths = [
                    str(write_raster(Path(name, f"{key}_{n}.tif"), a, MULTISPECTRAL if len(a) == 10 else None))
                    for n, a in enumerate(arrays)
                ]
                items.append(Item(key, paths[0], split, labels=paths[1], after=paths[2] if is_change else None, size=1))
        classes = ("unchanged", "changed") if is_change else tuple(NAMES)
        coding, reading = simple_coding(classes, range(len(classes))), ReadOptions(offset=0)
        write_shards(
            Source(items, "change" if is_change else "segment", classes, coding, reading), arguments.destination
        )


if __name__ == "__main__":
    main()
