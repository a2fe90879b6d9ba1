"""Band names, units and the statistics that normalise them."""

import re
from collections.abc import Sequence
from enum import StrEnum
from functools import lru_cache

from deo_ray.errors import InputError

SENTINEL2 = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12")
RGB = ("B04", "B03", "B02")
MULTISPECTRAL = (*RGB, "B05", "B06", "B07", "B08", "B8A", "B11", "B12")
PANCHROMATIC = "PAN"
SCENE_CLASSES = "SCL"


class Units(StrEnum):
    """Pixels are held as integers in one of two ways, whatever the file stored."""

    REFLECTANCE = "reflectance"  # uint16, 10000 is a reflectance of 1
    DISPLAY = "display"  # uint8, the brightness of a photograph

    @property
    def full_scale(self) -> int:
        return 10_000 if self is Units.REFLECTANCE else 255

    @property
    def dtype(self) -> str:
        return "uint16" if self is Units.REFLECTANCE else "uint8"


# The reflectance count that is drawn as white when a model of photographs is shown Sentinel-2.
TRUE_COLOUR_WHITE = 3000

SENTINEL2_MEAN = (1136.260, 1120.771, 1184.382, 1263.739, 1645.403, 1846.870, 1762.595, 1972.624, 1732.164, 1247.919)
SENTINEL2_STD = (965.231, 712.125, 650.284, 948.982, 1108.067, 1258.364, 1233.149, 1364.387, 1310.370, 1087.602)
AERIAL_MEAN = (0.41820, 0.42148, 0.39913)
AERIAL_STD = (0.28774, 0.27542, 0.27640)
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_WORDS = {
    "B01": "coastal coastalaerosol aerosol",
    "B02": "blue b",
    "B03": "green g",
    "B04": "red r",
    "B05": "rededge1 re1",
    "B06": "rededge2 re2",
    "B07": "rededge3 re3",
    "B08": "nir nearinfrared",
    "B8A": "nir08 narrownir nirnarrow rededge4",
    "B09": "nir09 watervapour watervapor",
    "B10": "cirrus",
    "B11": "swir16 swir1",
    "B12": "swir22 swir2",
    PANCHROMATIC: "pan panchromatic grey gray",
    SCENE_CLASSES: "scl",
}
_BY_WORD = {word: band for band, words in _WORDS.items() for word in words.split()}
# "B4", "B04_10m", "B4, central wavelength 665 nm" and "04 - Red"; never "Band 4", which is only a position.
_NUMBERED = re.compile(r"b0?(\d{1,2}|8a)(?![a-z0-9])|0?(\d{1,2}|8a)\s+-\s+[a-z]")


@lru_cache(maxsize=1024)
def numbered_band(spelling: str) -> str | None:
    """The band that a Sentinel-2 band number names."""
    match = _NUMBERED.match(spelling.strip().lower())
    band = match and "B" + (match[1] or match[2]).upper().zfill(2)
    return band if band in SENTINEL2 else None


@lru_cache(maxsize=1024)
def find_band(spelling: str) -> str | None:
    """The band that a number or a common name means, or None."""
    return numbered_band(spelling) or _BY_WORD.get(re.sub(r"[\s_-]", "", spelling.lower()))


def check_typed_bands(spellings: Sequence[str]) -> None:
    """Refuse a typed list of bands with an unknown or repeated name. "-" marks a band to leave out."""
    found = [find_band(spelling) for spelling in spellings]
    for spelling, band in zip(spellings, found, strict=True):
        if band is None and spelling not in ("-", "alpha"):
            raise InputError(
                f"{spelling!r} is not a band name. Use B01 to B12, B8A, red, green, blue, nir, pan or scl, "
                "and - for a band to leave out"
            )
        if band and found.count(band) > 1:
            raise InputError(f"--bands names {band} more than once")
