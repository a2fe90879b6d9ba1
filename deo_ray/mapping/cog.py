"""A raster written by window into a scratch folder, then turned into a cloud-optimised GeoTIFF."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.session import DummySession
from rasterio.windows import Window

from deo_ray.errors import StorageError
from deo_ray.imagery.grid import Grid
from deo_ray.imagery.raster import GDAL_ERRORS


def _byte_sum(values: np.ndarray) -> int:
    return int(np.ascontiguousarray(values).view(np.uint8).sum(dtype=np.uint64))


class CogWriter:
    def __init__(
        self,
        path: Path,
        grid: Grid,
        dtype: str,
        nodata: float,
        descriptions: Sequence[str],
        tags: Mapping[str, str],
        colours: Mapping[int, tuple[int, ...]] | None = None,
    ) -> None:
        self.path, self.draft, self._sum = path, path.with_name(f"draft-{path.name}.tif"), 0
        self._block = 256 if len(descriptions) <= 16 else 64
        layout = {
            "tiled": True,
            "blockxsize": self._block,
            "blockysize": self._block,
            "interleave": "band",
            "bigtiff": "yes",
        }
        packing: dict[str, Any] = {"compress": "zstd", "zstd_level": 1} if dtype != "float32" else {}
        self.file = rasterio.open(
            self.draft,
            "w",
            "GTiff",
            count=len(descriptions),
            dtype=dtype,
            nodata=nodata,
            **grid.profile(),
            **layout,
            **packing,
        )
        self.file.descriptions = tuple(descriptions)
        self.file.update_tags(**tags)
        if colours:
            self.file.write_colormap(1, dict(colours))

    def close(self) -> None:
        self.file.close()

    def write(self, window: Window, values: np.ndarray) -> None:
        try:
            self.file.write(values, window=window)
        except GDAL_ERRORS as error:
            raise StorageError(f"cannot write {self.path.name}; is the disk full? {error}") from error
        self._sum += _byte_sum(values)

    def finish(self, resampling: str) -> Path:
        """GDAL does not report every failed write, so the result is read back before it is trusted."""
        options: dict[str, Any] = {
            "compress": "deflate",
            "level": 3,
            "bigtiff": "if_safer",
            "overview_resampling": resampling,
            "blocksize": 2 * self._block,
        }
        try:
            self.file.close()
            with rasterio.Env(session=DummySession(), GDAL_PAM_ENABLED=False, GDAL_TIFF_OVR_BLOCKSIZE=self._block):
                rasterio.shutil.copy(
                    self.draft,
                    self.path,
                    **({"driver": "PNG"} if self.path.suffix.lower() == ".png" else {"driver": "COG", **options}),
                )
            with rasterio.open(self.path) as written:
                found = sum(_byte_sum(written.read(window=window)) for _, window in written.block_windows())
        except GDAL_ERRORS as error:
            raise StorageError(f"cannot write {self.path.name}; is the disk full? {error}") from error
        if found != self._sum:
            raise StorageError(f"{self.path.name} did not read back as it was written; is the disk full?")
        return self.path
