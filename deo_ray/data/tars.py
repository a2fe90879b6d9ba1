"""Samples as WebDataset records."""

import hashlib
import io
import json
import tarfile
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from deo_ray.data.source import Sample


@lru_cache(maxsize=64)
def _npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def encode(sample: Sample) -> list[Any]:
    """The bytes of a sample's tar members, in pieces."""
    valid = sample.pixels.valid
    arrays = {
        "image": sample.pixels.values,
        "valid": None if valid.all() else valid,
        "mask": sample.mask,
        "after": sample.after,
        "sharp": sample.sharp,
    }
    members: dict[str, list[Any]] = {
        f"{name}.npy": [_npy_header(array.dtype, array.shape), np.ascontiguousarray(array).data.cast("B")]
        for name, array in arrays.items()
        if array is not None
    }
    if sample.label is not None:
        members["cls" if isinstance(sample.label, int) else "classes.json"] = [json.dumps(sample.label).encode()]
    key = quote(sample.key).replace(".", "%2E")  # WebDataset ends a key at its first dot
    pieces = []
    for suffix, content in members.items():
        header = tarfile.TarInfo(f"{key}.{suffix}")
        header.size = sum(map(len, content))
        pieces += [header.tobuf(tarfile.GNU_FORMAT), *content, bytes(-header.size % tarfile.BLOCKSIZE)]
    return pieces


class TarWriter:
    """Notes where each sample lies, and can take back the samples of a file that turns out to be bad."""

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, path.open("wb")
        self.records: list[tuple[str, int, int, int]] = []  # key, offset, length, CRC-32
        self._sha256 = hashlib.sha256()
        self._kept = (0, 0, self._sha256.copy())

    def write(self, sample: Sample) -> None:
        offset, crc = self.file.tell(), 0
        for piece in encode(sample):
            self.file.write(piece)
            self._sha256.update(piece)
            crc = zlib.crc32(piece, crc)
        self.records.append((sample.key, offset, self.file.tell() - offset, crc))

    def keep(self) -> None:
        self._kept = (len(self.records), self.file.tell(), self._sha256.copy())

    def take_back(self) -> None:
        count, offset, sha256 = self._kept
        del self.records[count:]
        self.file.truncate(offset)
        self.file.seek(offset)
        self._sha256 = sha256.copy()

    def close(self) -> str:
        """Finish the archive and give its SHA-256."""
        end = bytes(2 * tarfile.BLOCKSIZE)
        self.file.write(end)
        self.file.close()
        self._sha256.update(end)
        return self._sha256.hexdigest()
