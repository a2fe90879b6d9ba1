"""Sentinel-2's scale and offset, from product metadata or the product's name. Never from the date."""

import re
from typing import Any
from xml.etree import ElementTree

from deo_ray.bands import SENTINEL2, find_band
from deo_ray.errors import InputError
from deo_ray.imagery.units import COUNT, Declared

PRODUCT_METADATA = re.compile(r"MTD_MSIL(1C|2A)\.xml")
_PRODUCT_NAME = re.compile(r"S2[A-D]_MSIL(?:1C|2A)_\d{8}T\d{6}_N(\d{4})")
_UNKNOWN_BASELINE = 9999


def from_baseline(baseline: str) -> Declared | None:
    """baseline: "04.00" or "0400"."""
    digits = baseline.replace(".", "").removeprefix("N")
    if not digits.isdigit() or int(digits) == _UNKNOWN_BASELINE:
        return None
    return Declared(COUNT, -0.1 if int(digits) >= 400 else 0.0, f"processing baseline {baseline}", counts_only=True)


def from_name(url: str) -> Declared | None:
    baselines = _PRODUCT_NAME.findall(url)
    return from_baseline(baselines[-1]) if baselines else None


def from_product_metadata(xml: bytes, name: str) -> dict[str, Declared]:
    try:
        root = ElementTree.fromstring(xml)
        quantification = root.findtext(".//BOA_QUANTIFICATION_VALUE") or root.findtext(".//QUANTIFICATION_VALUE")
        scale = 1 / float(quantification or 10_000)
        elements = [*root.iter("BOA_ADD_OFFSET"), *root.iter("RADIO_ADD_OFFSET")]
        offsets = {SENTINEL2[int(element.attrib["band_id"])]: float(element.text or "") for element in elements}
    except (ElementTree.ParseError, ValueError, KeyError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"{name} is damaged: {error}") from None
    return {band: Declared(scale, offsets.get(band, 0) * scale, name.rsplit("/")[-1]) for band in SENTINEL2}


def asset_bands(key: str, asset: dict[str, Any]) -> list[str]:
    """The names, as spelled, of a STAC asset's bands."""
    described = asset.get("eo:bands") or asset.get("bands") or [{}]
    spellings = [[band.get("name"), band.get("common_name"), band.get("eo:common_name")] for band in described]
    for names in spellings:
        if (common := find_band(names[1] or names[2] or "")) and common != find_band(names[0] or ""):
            names[0] = None  # another sensor's number
    if len(spellings) == 1:
        spellings[0].append(key)
    return [next((name for name in names if name and find_band(name)), "-") for names in spellings]


def from_stac(item: dict[str, Any], asset: dict[str, Any], position: int) -> Declared | None:
    properties = item.get("properties", {})
    described = asset.get("raster:bands") or asset.get("bands") or [{}]
    band = asset | described[min(position, len(described) - 1)]
    scale, offset = band.get("scale", band.get("raster:scale")), band.get("offset", band.get("raster:offset"))
    if properties.get("earthsearch:boa_offset_applied"):
        return Declared(scale or COUNT, 0.0, "the STAC item, which says that the offset is already removed")
    by_baseline = from_baseline(str(properties.get("s2:processing_baseline", "")))
    if scale is None:
        return by_baseline
    return Declared(scale, (by_baseline.offset if by_baseline else 0.0) if offset is None else offset, "the STAC item")
