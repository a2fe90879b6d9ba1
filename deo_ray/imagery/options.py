"""What a user can tell the reader where a file does not."""

from dataclasses import dataclass, field, replace

from deo_ray.bands import Units, check_typed_bands
from deo_ray.errors import InputError


@dataclass(frozen=True)
class ReadOptions:
    bands: tuple[str, ...] | None = None  # in file order
    units: Units | None = None
    scale: float | None = None  # stored value x scale + offset runs from 0 to 1
    offset: float | None = None
    mask_clouds: bool = False
    crs: str | None = None
    after_offset: float | None = None  # for the later scene of a pair, where it differs
    grey_as_rgb: bool = False  # a file of one band is a black-and-white photograph
    roots: tuple[str, ...] | None = None  # on a server, the only places that may be read
    # Parsing a CRS is half the cost of opening a chip. This changes no pixel, so it stays out of fingerprints.
    skip_georeferencing: bool = field(default=False, repr=False)

    def for_later_date(self) -> "ReadOptions":
        return self if self.after_offset is None else replace(self, offset=self.after_offset)

    def __post_init__(self) -> None:
        if self.bands is not None:
            check_typed_bands(self.bands)
        if self.scale is not None and not 0 < self.scale < float("inf"):
            raise InputError(f"--scale must be above 0, not {self.scale}")
