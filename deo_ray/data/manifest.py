"""The shard format: WebDataset tars, an index of where each sample lies, and a manifest that is written last."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from deo_ray import storage
from deo_ray.bands import Units
from deo_ray.errors import InputError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SPLITS = ("train", "val", "test")
INDEX_ROW = np.dtype([("shard", "<u4"), ("offset", "<u8"), ("length", "<u4"), ("crc32", "<u4")])
Task = Literal["classify", "segment", "change"]


@dataclass
class ShardEntry:
    name: str
    split: str
    count: int
    bytes: int
    sha256: str


@dataclass
class Manifest:
    bands: tuple[str, ...]
    units: Units
    shape: tuple[int, int]  # the largest chip's height and width
    resolution: float | None  # metres a pixel, where all the scenes agree
    splits: dict[str, int]
    shards: list[ShardEntry]
    index: str
    index_sha256: str
    statistics: dict[str, list[float]]  # each band's mean and std in counts, over every fourth row
    task: Task | None = None
    classes: tuple[str, ...] = ()
    class_ids: tuple[int, ...] = ()
    class_counts: dict[str, list[int]] = field(default_factory=dict)  # chips or pixels, by split
    multilabel: bool = False
    background: str | None = None  # the class that open-vocabulary scores leave out or reach by a threshold
    dataset: str | None = None
    preparation: dict[str, Any] = field(default_factory=dict)  # how the files were read, and what was left out
    format_version: int = FORMAT_VERSION


def read_manifest(url: str) -> Manifest:
    storage.check_bucket(url)
    if not storage.exists(f"{url}/{MANIFEST}"):
        raise InputError(f"{url} holds no finished shards: it has no {MANIFEST}. Make them with `deo-ray shard`")
    return storage.read_record(f"{url}/{MANIFEST}", Manifest, FORMAT_VERSION)
