"""One raster file, local or in S3, read by window onto any grid."""

import contextvars
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader
from rasterio.session import DummySession
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from deo_ray import storage
from deo_ray.bands import find_band
from deo_ray.errors import InputError
from deo_ray.imagery.grid import Grid
from deo_ray.imagery.options import ReadOptions
from deo_ray.imagery.remote import RemoteFiles

T = TypeVar("T")
RASTER_SUFFIXES = (".tif", ".tiff", ".jp2", ".png", ".jpg", ".jpeg")
PLAIN_DRIVERS = ["GTiff", "JP2OpenJPEG", "PNG", "JPEG"]  # none of these can point at other files or hosts
THINNED_SIDE = 2048  # of a file's pixels, which fit GDAL's cache in all their bands
GDAL_ERRORS = (RasterioError, CPLE_BaseError)
# rasterio keeps remote files in context variables, and a file is opened in one thread and read in another.
_IMPORT_CONTEXT = contextvars.copy_context()

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # plain pictures are welcome
for _name, _value in {
    "GDAL_CACHEMAX": "256",  # megabytes; GDAL's default grows with the machine
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # listing a folder of thousands of chips costs more than reading one
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",  # otherwise a truncated JPEG reads as grey
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # that path reads a truncated PNG without complaint
}.items():
    os.environ.setdefault(_name, _value)


def gdal_environment() -> AbstractContextManager[Any]:
    """rasterio's default would build an AWS session each time, which is slow and which nothing here uses."""
    return nullcontext() if rasterio.env.hasenv() else rasterio.Env(session=DummySession())


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


class Raster:
    """Opened on first use. One thread at a time may use it."""

    def __init__(
        self, url: str, options: ReadOptions | None = None, member: str | None = None, overviews: bool = True
    ) -> None:
        self.url, self.options, self.member = url, options or ReadOptions(), member
        self.name = f"{url}/{member}" if member else url
        self._dataset: DatasetReader | None = None
        self._warped: tuple[Grid, WarpedVRT] | None = None
        self._remote: RemoteFiles | None = None
        self._handles, self._open_options = ExitStack(), {} if overviews else {"OVERVIEW_LEVEL": "NONE"}
        if self.options.skip_georeferencing and url.lower().endswith(".tif"):
            self._open_options["GEOREF_SOURCES"] = "NONE"
        self._context = _IMPORT_CONTEXT.copy()

    def close(self) -> None:
        self._context.run(self._handles.close)
        self._dataset = self._warped = self._remote = None

    def _open(self) -> DatasetReader:
        if self._dataset is None:
            path, confined = self.url, self.options.roots is not None
            if confined:
                self._check_sidecars()
            if "://" in path:
                self._remote = RemoteFiles(path)
                path = self._handles.enter_context(self._remote.registered())
            drivers = ["VRT"] if path.lower().endswith(".vrt") and not confined else PLAIN_DRIVERS
            path = f"/vsizip/{{{path}}}/{self.member}" if self.member else path
            self._dataset = dataset = DatasetReader(path, driver=drivers, **self._open_options)
            self._handles.callback(dataset.close)
            if confined and dataset.tags(ns="OVERVIEWS"):
                self._dataset = None
                raise InputError(
                    f"{self.name} points to another file for its overviews, which a server does not follow"
                )
            # Asked now, since GDAL looks for a mask file lazily.
            self._has_mask = dataset.count > 0 and dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]
        return self._dataset

    def _check_sidecars(self) -> None:
        """GDAL would open a mask or overview file in any format, even one that points elsewhere."""
        for suffix in ("", ".aux.xml", ".aux"):
            storage.check_inside(self.url + suffix, self.options.roots)
        nearby = storage.list_siblings(self.url) if storage.is_remote(self.url) else None
        for url in (self.url + suffix for suffix in (".msk", ".MSK", ".ovr", ".OVR")):
            if storage.exists(url) if nearby is None else url in nearby:
                with closing(Raster(url, self.options)) as sidecar:
                    if sidecar.dataset.driver != "GTiff":
                        raise InputError(f"{url} is not a TIFF")

    def attempt(self, action: Callable[[DatasetReader], T], retries: int = 1) -> T:
        """Run an action on the open file. A failure is retried, then named; it never reads as nodata."""
        try:
            with gdal_environment():
                result = self._context.run(lambda: action(self._open()))
        except GDAL_ERRORS as error:
            failure = self._remote and self._remote.failure
            self.close()
            if not failure and retries:
                return self.attempt(action, retries - 1)
            if not failure and not storage.exists(self.url):
                failure = InputError(f"{self.url} does not exist")
            cause = f"{self.name} is damaged, or is not a GeoTIFF, JPEG 2000, PNG or JPEG file: {_root_cause(error)}"
            raise failure or InputError(cause) from error
        if self._remote and self._remote.failure:
            raise self._remote.failure
        return result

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
        names = self.options.bands if len(self.options.bands or ()) == self.dataset.count else self.dataset.descriptions
        for index, (colour, name) in enumerate(zip(self.dataset.colorinterp, names or (), strict=False), 1):
            if name == "alpha" or (colour is ColorInterp.alpha and not find_band(name or "")):
                return index
        return None

    def same_ground(self, grid: Grid) -> bool:
        """Whether this file and the grid have the same corners, so that at most their pixel sizes differ."""
        own = self.grid
        if own is grid or not (own.is_placed and grid.is_placed):
            return True
        corners = [(~own.placement @ grid.placement) @ xy for xy in ((0, 0), (grid.width, 0), (0, grid.height))]
        return own.crs == grid.crs and np.allclose(corners, [(0, 0), (own.width, 0), (0, own.height)], 0, 0.01)

    def read(self, indexes: Sequence[int], grid: Grid, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        """Stored values (bands, h, w) by nearest neighbour, and where the file covers them (None for everywhere)."""
        step = max(16, THINNED_SIDE * grid.width // self.grid.width)
        if self.same_ground(grid) and self.grid.width > grid.width and max(window.width, window.height) > step:
            return self._read_in_parts(indexes, grid, window, step)
        if self.same_ground(grid):
            return self.attempt(lambda dataset: self._read_aligned(dataset, indexes, grid, window))
        return self.attempt(lambda dataset: self._read_warped(dataset, indexes, grid, window))

    def _read_in_parts(self, indexes: Sequence[int], grid: Grid, window: Window, step: int) -> Any:
        """GDAL thins one band at a time, so whatever outgrows its cache is decoded again for each band."""
        values = np.empty((len(indexes), window.height, window.width), self.dataset.dtypes[indexes[0] - 1])
        covered = np.ones(values.shape[1:], bool)
        for part in Grid(window.width, window.height).blocks(step, step):
            placed = Window(window.col_off + part.col_off, window.row_off + part.row_off, part.width, part.height)
            values[:, *part.toslices()], inside = self.read(indexes, grid, placed)
            covered[part.toslices()] = True if inside is None else inside
        return values, covered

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
            self._handles.callback(warped.close)
        warped = self._warped[1]
        alpha = dataset.colorinterp.index(ColorInterp.alpha) + 1 if tagged else warped.count
        values = warped.read([*indexes, alpha], window=window)
        return values[:-1], values[-1] > 0
