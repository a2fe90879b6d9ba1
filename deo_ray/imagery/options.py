"""What a user can tell the reader where a file does not."""

import os
from dataclasses import dataclass

from deo_ray import storage
from deo_ray.bands import Units, check_typed_bands
from deo_ray.errors import ForbiddenError, InputError


@dataclass(frozen=True)
class ReadOptions:
    bands: tuple[str, ...] | None = None  # in file order
    units: Units | None = None
    scale: float | None = None  # stored value x scale + offset runs from 0 to 1
    offset: float | None = None
    mask_clouds: bool = False
    crs: str | None = None
    grey_as_rgb: bool = False  # a file of one band is a black-and-white photograph
    roots: tuple[str, ...] | None = None  # on a server, the only places that may be read

    def __post_init__(self) -> None:
        if self.bands is not None:
            check_typed_bands(self.bands)
        if self.scale is not None and not 0 < self.scale < float("inf"):
            raise InputError(f"--scale must be above 0, not {self.scale}")


def check_inside(url: str, roots: tuple[str, ...] | None) -> None:
    """Refuse a location that is not under one of the roots, wherever its links lead."""
    if roots is None:
        return

    def real(location: str) -> str:
        return location if "://" in location else os.path.realpath(location)

    climbs = storage.is_remote(url) and bool({".", ".."} & set(url.split("/")))
    virtual = url.startswith("/vsi") or "\0" in url
    if climbs or virtual or not any((real(url) + "/").startswith(real(root).rstrip("/") + "/") for root in roots):
        raise ForbiddenError(f"{url} is outside the folders and buckets that this server was given with --root")
