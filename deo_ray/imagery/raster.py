"""One raster file, local or in S3, read by window onto any grid."""

import os
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import CRSError, RasterioError
from rasterio.io import DatasetReader
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from deo_ray import storage
from deo_ray.errors import InputError, StorageError
from deo_ray.imagery.grid import Grid
from deo_ray.imagery.options import ReadOptions

T = TypeVar("T")
RASTER_SUFFIXES = (".tif", ".tiff", ".jp2", ".png", ".jpg", ".jpeg")
PLAIN_DRIVERS = ["GTiff", "JP2OpenJPEG", "PNG", "JPEG"]  # none of these can point at other files or hosts
GDAL_ERRORS = (RasterioError, CPLE_BaseError)

for _name, _value in {
    "GDAL_CACHEMAX": "256",  # megabytes; GDAL's default grows with the machine
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # listing a folder of thousands of chips costs more than reading one
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",  # otherwise a truncated JPEG reads as grey
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # that path reads a truncated PNG without complaint
    "CPL_VSIL_CURL_NON_CACHED": "/vsis3/",  # an object may be replaced while a server runs
}.items():
    os.environ.setdefault(_name, _value)


def gdal_path(url: str) -> str:
    if url.startswith(("https://", "http://")):
        return f"/vsicurl/{url}"
    if not storage.is_remote(url):
        return url
    # GDAL would go to Amazon whatever endpoint the AWS settings name.
    endpoint = urlsplit(storage.endpoint(url))
    if not endpoint.netloc.endswith(".amazonaws.com"):
        os.environ.update(
            AWS_S3_ENDPOINT=endpoint.netloc + endpoint.path.rstrip("/"),
            AWS_HTTPS="YES" if endpoint.scheme == "https" else "NO",
            AWS_VIRTUAL_HOSTING="FALSE",
        )
    return "/vsis3/" + url.removeprefix("s3://")


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


class Raster:
    """Opened on first use. One thread at a time may use it."""

    def __init__(self, url: str, options: ReadOptions | None = None, member: str | None = None) -> None:
        self.url, self.options, self.member = url, options or ReadOptions(), member
        self.name = f"{url}/{member}" if member else url
        self._dataset: DatasetReader | None = None
        self._warped: tuple[Grid, WarpedVRT] | None = None

    def close(self) -> None:
        if self._warped:
            self._warped[1].close()
        if self._dataset:
            self._dataset.close()
        self._dataset = self._warped = None

    def _open(self) -> DatasetReader:
        if self._dataset is None:
            path, confined = gdal_path(self.url), self.options.roots is not None
            drivers = ["VRT"] if path.lower().endswith(".vrt") and not confined else PLAIN_DRIVERS
            # An overview file can be anything that GDAL opens, so a server reads full resolution only.
            level = {"OVERVIEW_LEVEL": "NONE"} if confined else {}
            with rasterio.Env(GDAL_PAM_ENABLED=not (confined and self.member)):
                self._dataset = DatasetReader(
                    f"/vsizip/{{{path}}}/{self.member}" if self.member else path, driver=drivers, **level
                )
        return self._dataset

    @cached_property
    def _allowed(self) -> bool:
        if (roots := self.options.roots) is not None:
            for suffix in ("", ".aux.xml", ".aux", ".msk", ".MSK"):
                storage.check_inside(self.url + suffix, roots)
            for mask in (self.url + ".msk", self.url + ".MSK"):
                if storage.exists(mask) and storage.read_bytes(mask, 0, 2) not in (b"II", b"MM"):
                    raise InputError(f"{mask} is not a TIFF mask")
        return True

    def attempt(self, action: Callable[[DatasetReader], T]) -> T:
        """Run an action on the open file. A failure is retried on a fresh handle, then named; it never reads as nodata."""
        assert self._allowed
        deadline, failures = time.monotonic() + storage.retry_seconds(), 0
        while True:
            try:
                return action(self._open())
            except GDAL_ERRORS as error:
                self.close()
                failures += 1
                cause = str(_root_cause(error))
                # exists() waits out an outage, so a failure that goes on after it lies in the file.
                if not self.url.startswith("http") and not storage.exists(self.url):
                    raise InputError(f"{self.url} does not exist") from None
                if failures >= (8 if "://" in self.url else 2) or time.monotonic() > deadline:
                    if "HTTP" in cause or "CURL" in cause:
                        raise StorageError(f"cannot read {self.name}: {cause}") from error
                    raise InputError(
                        f"{self.name} is damaged, or is not a GeoTIFF, JPEG 2000, PNG or JPEG file: {cause}"
                    ) from error
                time.sleep(0.02 * 2**failures * ("://" in self.url))

    @property
    def dataset(self) -> DatasetReader:
        return self._dataset or self.attempt(lambda dataset: dataset)

    @cached_property
    def grid(self) -> Grid:
        dataset = self.dataset
        gcps, gcp_crs = dataset.gcps if dataset.transform.is_identity else ((), None)
        try:
            crs = CRS.from_user_input(self.options.crs) if self.options.crs else gcp_crs or dataset.crs
        except CRSError:
            raise InputError(f"--crs {self.options.crs!r} is not a CRS. Write it like EPSG:32633") from None
        return Grid(dataset.width, dataset.height, dataset.transform, crs, tuple(gcps))

    @cached_property
    def alpha(self) -> int | None:
        """The band that holds transparency, unless the user or the file's own description says it is imagery."""
        from deo_ray.bands import find_band

        names = self.options.bands if len(self.options.bands or ()) == self.dataset.count else self.dataset.descriptions
        for index, (colour, name) in enumerate(zip(self.dataset.colorinterp, names or (), strict=False), 1):
            if name == "alpha" or (colour is ColorInterp.alpha and not find_band(name or "")):
                return index
        return None

    @cached_property
    def _has_mask(self) -> bool:
        return self.dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]

    def same_ground(self, grid: Grid) -> bool:
        """Whether this file and the grid have the same corners, so that at most their pixel sizes differ."""
        own = self.grid
        if own is grid or not (own.is_placed and grid.is_placed):
            return True
        corners = [(~own.placement * grid.placement) * xy for xy in ((0, 0), (grid.width, 0), (0, grid.height))]
        return own.crs == grid.crs and np.allclose(corners, [(0, 0), (own.width, 0), (0, own.height)], 0, 0.01)

    def read(self, indexes: Sequence[int], grid: Grid, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        """Stored values (bands, h, w) by nearest neighbour, and where the file covers them (None for everywhere)."""
        if self.same_ground(grid):
            return self.attempt(lambda dataset: self._read_aligned(dataset, indexes, grid, window))
        return self.attempt(lambda dataset: self._read_warped(dataset, indexes, grid, window))

    def _read_aligned(self, dataset: DatasetReader, indexes: Sequence[int], grid: Grid, window: Window) -> Any:
        place: dict[str, Any] = {"window": window}
        if (dataset.width, dataset.height) != (grid.width, grid.height):
            x, y = dataset.width / grid.width, dataset.height / grid.height
            scaled = Window(window.col_off * x, window.row_off * y, window.width * x, window.height * y)
            place = {"window": scaled, "out_shape": (window.height, window.width)}
        covered = dataset.read_masks(1, **place) > 0 if self._has_mask else None
        if self.alpha:
            covered = (dataset.read(self.alpha, **place) > 0) & (True if covered is None else covered)
        return dataset.read(list(indexes), **place), covered

    def _read_warped(self, dataset: DatasetReader, indexes: Sequence[int], grid: Grid, window: Window) -> Any:
        tagged = ColorInterp.alpha in dataset.colorinterp
        if self._warped is None or self._warped[0] is not grid:
            # No nodata, so that stored values come through unchanged. An approximate warp would vary with the window.
            warped = WarpedVRT(
                dataset,
                src_crs=self.grid.crs,
                crs=grid.crs,
                transform=grid.placement,
                width=grid.width,
                height=grid.height,
                resampling=Resampling.nearest,
                tolerance=1e-7,
                src_nodata=None,
                nodata=None,
                add_alpha=not tagged,
            )
            self._warped = (grid, warped)
        warped = self._warped[1]
        alpha = dataset.colorinterp.index(ColorInterp.alpha) + 1 if tagged else warped.count
        values = warped.read([*indexes, alpha], window=window)
        return values[:-1], values[-1] > 0
