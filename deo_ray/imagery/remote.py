"""Remote files as GDAL sees them: through our own storage client, with its settings and retries.

GDAL's client takes a reply that was cut short for a short file, and a failed request for a missing one, so a scene
could open without its georeferencing or its mask. Here a failure is kept, and raised once GDAL returns.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from fsspec.caching import ReadAheadCache
from rasterio._vsiopener import _opener_registration
from rasterio.abc import FileContainer

from deo_ray import storage
from deo_ray.errors import DeoRayError, InputError

READ_AHEAD_BYTES = 2**18


class _RemoteFile(io.RawIOBase):
    def __init__(self, url: str, size: int, owner: "RemoteFiles") -> None:
        self.size, self.owner, self.position = size, owner, 0
        self.cache = ReadAheadCache(READ_AHEAD_BYTES, lambda start, end: storage.read_bytes(url, start, end), size)

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def read(self, size: int = -1) -> bytes:
        try:
            content = (
                b""
                if self.owner.failure
                else self.cache._fetch(self.position, self.position + size if size >= 0 else None)
            )
        except DeoRayError as error:
            self.owner.failure, content = error, b""
        self.position += len(content)
        return content


class RemoteFiles(FileContainer):
    """One object and its sidecars, found by one listing."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.failure: DeoRayError | None = None

    @cached_property
    def _found(self) -> dict[str, tuple[str, int]]:
        if storage.is_remote(self.url):
            sizes = storage.list_siblings(self.url)
        else:
            sizes = {self.url: found["size"]} if (found := storage.info(self.url)) else {}
        if self.url not in sizes:
            raise InputError(f"{self.url} does not exist")
        return {storage.name(url.split("?")[0]): (url, size) for url, size in sizes.items()}

    @contextmanager
    def registered(self) -> Iterator[str]:
        """The path by which GDAL opens the object. rasterio.open would hide it, and a zip's members need it."""
        with _opener_registration(
            f"remote/{next(name for name, (url, _) in self._found.items() if url == self.url)}", self
        ) as path:
            yield path

    def open(self, path: str, mode: str = "r", **_: Any) -> _RemoteFile:
        if not self.isfile(path):
            raise FileNotFoundError(path)
        return _RemoteFile(*self._found[storage.name(path)], self)

    def isfile(self, path: str) -> bool:
        return storage.name(path) in self._found

    def size(self, path: str) -> int:
        return self._found[storage.name(path)][1] if self.isfile(path) else 0

    def isdir(self, path: str) -> bool:
        return False

    def ls(self, path: str) -> list[str]:
        return list(self._found)

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(path)
