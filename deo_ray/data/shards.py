"""Reading samples from a shard set, each by one ranged request that is checked against the index."""

import hashlib
import io
import json
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch

from deo_ray import storage
from deo_ray.classes import UNLABELLED
from deo_ray.data.manifest import SPLITS, read_manifest
from deo_ray.errors import ChecksumError, InputError
from deo_ray.recipes.base import Batch

CONCURRENT_REQUESTS = 16


def _decode(record: bytes) -> dict[str, Any]:
    from webdataset.tariterators import base_plus_ext, tar_file_iterator

    sample = {}
    for member in tar_file_iterator(io.BytesIO(record + bytes(1024)), skip_meta=None):
        key, suffix = base_plus_ext(member["fname"])
        sample["key"] = unquote(key)
        is_array = suffix.endswith(".npy")
        sample[suffix.split(".")[0]] = np.load(io.BytesIO(member["data"])) if is_array else json.loads(member["data"])
    return sample


class Shards:
    def __init__(self, location: storage.Location, cache: str | None = None, cache_bytes: float = 0) -> None:
        self.url = storage.absolute(location)
        self.manifest = manifest = read_manifest(self.url)
        index = storage.read_bytes(f"{self.url}/{manifest.index}")
        if hashlib.sha256(index).hexdigest() != manifest.index_sha256:
            raise InputError(f"{self.url}/{manifest.index} fails its checksum. Run `deo-ray shard` again")
        self.index = np.load(io.BytesIO(index))
        # Every sample is as likely as any other, so a fixed subset is the best cache, and needs no eviction.
        self._cache = Path(cache) / manifest.index_sha256[:16] if cache and storage.is_remote(self.url) else None
        self._cached_shards = int(np.searchsorted(np.cumsum([s.bytes for s in manifest.shards]), cache_bytes, "right"))

    def check_complete(self) -> None:
        files = storage.list_files(self.url)
        for shard in self.manifest.shards:
            if files.get(f"{self.url}/{shard.name}", {}).get("size") != shard.bytes:
                raise InputError(f"{self.url}/{shard.name} is missing or cut short. Run `deo-ray shard` again")

    def rows(self, splits: Sequence[str]) -> np.ndarray:
        """The index rows of these splits' samples; "all" names every split."""
        known = self.manifest.splits
        if strays := [split for split in splits if split not in (*SPLITS, "all")]:
            raise InputError(f"{strays[0]!r} is not a split. They are {', '.join(SPLITS)} and all")
        if missing := [split for split in splits if split not in known and split != "all"]:
            counts = ", ".join(f"{split} has {count}" for split, count in known.items())
            raise InputError(
                f"the split {missing[0]!r} of {self.url} is empty ({counts}). Shard more ground, or smaller chips"
            )
        wanted = np.array([shard.split in splits or "all" in splits for shard in self.manifest.shards])
        return np.flatnonzero(wanted[self.index["shard"]])

    def content_hash(self, rows: np.ndarray) -> str:
        """Names these samples, wherever and however they are packed."""
        return hashlib.sha256(self.index["crc32"][rows].tobytes()).hexdigest()

    def _record(self, row: int) -> bytes:
        number, offset, length, crc = self.index[row].tolist()
        url = f"{self.url}/{self.manifest.shards[number].name}"

        def fetch() -> bytes:
            # A reply that is cut or garbled on the way is fetched again; one that is wrong three times is damaged.
            for _ in range(3):
                if zlib.crc32(record := storage.read_bytes(url, offset, offset + length)) == crc:
                    return record
            raise ChecksumError(f"{url} fails its checksum at byte {offset}. Delete it and run `deo-ray shard` again")

        if self._cache is None or number >= self._cached_shards:
            return fetch()
        self._cache.mkdir(parents=True, exist_ok=True)
        file = os.open(self._cache / storage.name(url), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if zlib.crc32(record := os.pread(file, length, offset)) != crc:
                os.pwrite(file, record := fetch(), offset)
            return record
        finally:
            os.close(file)

    def batch(self, rows: Sequence[int] | np.ndarray) -> Batch:
        """These samples, padded to the square that holds the largest chip."""
        if storage.is_remote(self.url):
            with ThreadPoolExecutor(CONCURRENT_REQUESTS) as threads:
                samples = [_decode(record) for record in threads.map(self._record, rows)]
        else:
            samples = [_decode(self._record(row)) for row in rows]
        manifest, side = self.manifest, max(self.manifest.shape)

        def padded(arrays: list[np.ndarray], fill: int = 0) -> torch.Tensor:
            stack = np.full((len(arrays), *arrays[0].shape[:-2], side, side), fill, arrays[0].dtype)
            for slot, array in zip(stack, arrays, strict=True):
                slot[..., : array.shape[-2], : array.shape[-1]] = array
            return torch.from_numpy(stack)

        extent = np.array([sample["image"].shape[1:] for sample in samples])
        valid = [sample.get("valid", np.ones(shape, bool)) for sample, shape in zip(samples, extent, strict=True)]
        images = padded([sample["image"] for sample in samples])
        batch = Batch(
            images,
            padded(valid),
            manifest.bands,
            manifest.units,
            extent,
            [s["key"] for s in samples],
            total=len(samples),
        )
        if manifest.task == "classify" and manifest.multilabel:
            batch.target = torch.tensor(
                [[k in sample["classes"] for k in range(len(manifest.classes))] for sample in samples]
            )
        elif manifest.task == "classify":
            batch.target = torch.tensor([sample["cls"] for sample in samples])
        elif manifest.task:
            batch.target = padded([sample["mask"] for sample in samples], UNLABELLED)
        if manifest.task == "change":
            batch.after = padded([sample["after"] for sample in samples])
        batch.sharp_rows = [row for row, sample in enumerate(samples) if "sharp" in sample]
        if batch.sharp_rows:
            batch.sharp = torch.from_numpy(np.stack([samples[row]["sharp"] for row in batch.sharp_rows]))
        return batch
