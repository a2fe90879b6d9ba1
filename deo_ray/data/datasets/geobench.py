"""The eight sets of GEO-Bench v1 that DEO's paper uses."""

import ast
import io
import pickle
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from deo_ray import storage
from deo_ray.bands import SENTINEL2, Units, find_band
from deo_ray.data.datasets.deo import EUROSAT_BANDS
from deo_ray.data.datasets.listing import Listing
from deo_ray.data.source import Item, Sample, Source, array_pixels, check_labels
from deo_ray.errors import InputError


@dataclass(frozen=True)
class GeoBenchSet:
    units: Units
    scale: float
    resolution: float
    classes: str | int  # names for segmentation, a count for classification
    multilabel: bool = False


DISPLAY, REFLECTANCE = Units.DISPLAY, Units.REFLECTANCE
SETS = {
    "m-pv4ger-seg": GeoBenchSet(DISPLAY, 1 / 255, 0.1, "background,solar panel"),
    "m-chesapeake": GeoBenchSet(DISPLAY, 1, 1, "unused,water,forest,field,barren,impervious,road"),
    "m-cashew-plant": GeoBenchSet(
        REFLECTANCE, 1e-4, 10, "no data,well-managed,poorly managed,non-plantation,residential,background,uncertain"
    ),
    # Its 8-bit stretch is unpublished. 255 is taken as the reflectance that true-colour pictures draw as white.
    "m-sa-crop-type": GeoBenchSet(
        REFLECTANCE,
        0.3 / 255,
        10,
        "no data,lucerne,pasture,fallow,wine grapes,weeds,small-grain grazing,wheat,canola,rooibos",
    ),
    "m-nz-cattle": GeoBenchSet(DISPLAY, 1 / 255, 0.1, "background,cattle"),
    "m-bigearthnet": GeoBenchSet(REFLECTANCE, 1e-4, 10, 43, multilabel=True),
    "m-so2sat": GeoBenchSet(REFLECTANCE, 1, 10, 17),
    "m-eurosat": GeoBenchSet(REFLECTANCE, 1e-4, 10, 10),
}
# m-eurosat labels EuroSAT's bands as if they were in Sentinel-2's order.
_TRUE_EUROSAT_BAND = dict(zip(SENTINEL2, EUROSAT_BANDS, strict=True))
_DATE = re.compile(r"_\d{4}-\d\d-\d\d.*")


class _Inert:
    """Stands in for any object that a pickle asks for, and does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = __init__


class _DataOnlyUnpickler(pickle.Unpickler):
    """Builds plain values and NumPy arrays. No other code that the file names is imported or run."""

    def find_class(self, module: str, name: str) -> Any:
        array_parts = {"_reconstruct", "scalar", "_frombuffer", "ndarray", "dtype"}
        module = module.replace("numpy.core.", "numpy._core.")
        is_array = module in ("numpy", "numpy._core.multiarray", "numpy._core.numeric") and name in array_parts
        return super().find_class(module, name) if is_array else _Inert


def _read_sample(name: str, item: Item) -> Sample:
    import h5py

    spec = SETS[name]
    try:
        with h5py.File(io.BytesIO(storage.read_bytes(item.image))) as file:
            arrays = {_DATE.sub("", key): np.squeeze(file[key][()]) for key in file}
            pickled = file.attrs.get("pickle")
        if isinstance(spec.classes, str):
            label = next(values for key, values in arrays.items() if key.startswith("label"))
        else:
            label = np.asarray(_DataOnlyUnpickler(io.BytesIO(ast.literal_eval(pickled))).load()["label"], int)
    except (OSError, StopIteration, ValueError, KeyError, TypeError, SyntaxError, pickle.UnpicklingError) as error:
        raise InputError(f"{item.image} is not a GEO-Bench sample: {error!r}") from None
    # m-so2sat numbers its radar bands too: "01 - VH.Real".
    named = {
        band: values for key, values in arrays.items() if not re.search(r"V[HV]\.", key) and (band := find_band(key))
    }
    bands = [_TRUE_EUROSAT_BAND[band] for band in named] if name == "m-eurosat" else list(named)
    finest = max((values.shape for values in named.values()), default=(0, 0))
    planes = [
        np.kron(v, np.ones(np.floor_divide(finest, v.shape), v.dtype)) if v.shape != finest else v
        for v in named.values()
    ]
    if not planes or any(plane.shape != finest for plane in planes):
        raise InputError(f"{item.image} has no optical bands on one grid")
    pixels = array_pixels(item.image, np.stack(planes), bands, spec.units, spec.scale)
    sample = Sample(item.key, item.split, pixels, resolution=spec.resolution)
    if isinstance(spec.classes, str):
        sample.mask = check_labels(item.image, label, spec.classes.count(",") + 1, pixels)
    elif spec.multilabel:
        sample.label = tuple(check_labels(item.image, np.flatnonzero(label), spec.classes).tolist())
    else:
        sample.label = int(check_labels(item.image, label, spec.classes))
    return sample


def read(listing: Listing, name: str | None = None) -> Source:
    partitions = listing.by_group(r"([^/]+)/default_partition\.json")
    if name in partitions:
        partitions = {name: partitions[name]}
    if len(partitions) != 1:
        raise InputError(f"{listing.name} holds {len(partitions)} GEO-Bench sets. Name the folder of one")
    [(folder_name, partition)] = partitions.items()
    name = name or folder_name
    if name not in SETS:
        raise InputError(f"{name} is not a known GEO-Bench set. Name one with --dataset: {', '.join(SETS)}")
    spec, folder = SETS[name], storage.parent(partition)
    items = [
        Item(sample, f"{folder}/{sample}.hdf5", "val" if split == "valid" else split)
        for split, samples in storage.read_json(partition).items()
        for sample in samples
    ]
    named = isinstance(spec.classes, str)
    classes = str(spec.classes).split(",") if named else [f"class {index}" for index in range(int(spec.classes))]
    task: Any = "segment" if named else "classify"
    return Source(
        items, task, tuple(classes), multilabel=spec.multilabel, dataset=name, read_arrays=partial(_read_sample, name)
    )
