"""Readers for benchmark data sets as their publishers lay them out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from deo_ray import storage
from deo_ray.data.datasets import deo, geobench, open_vocabulary
from deo_ray.data.datasets.listing import Listing
from deo_ray.data.source import Source
from deo_ray.errors import InputError

READERS: dict[str, Callable[[Listing], Source]] = {
    "eurosat": deo.eurosat,
    "fmow": deo.fmow,
    "geobench": geobench.read,
    **{name: partial(geobench.read, name=name) for name in geobench.SETS},
    "spacenet1": deo.spacenet1,
    "sen1floods11": deo.sen1floods11,
    "pastis": deo.pastis,
    "levir-cd": deo.levir_cd,
    "oscd": deo.oscd,
    "potsdam": open_vocabulary.potsdam,
    "vaihingen": open_vocabulary.vaihingen,
    "loveda": open_vocabulary.loveda,
    "openearthmap": open_vocabulary.openearthmap,
    "coco-stuff": open_vocabulary.coco_stuff,
}


def read_dataset(name: str, locations: list[storage.Location]) -> Source:
    """name: a reader's; "coco-stuff:SEED" draws 41 classes at random."""
    name, _, seed = name.strip().lower().replace("_", "-").partition(":")
    if name not in READERS or (seed and not (name == "coco-stuff" and seed.isdigit())):
        raise InputError(f"{name!r} is not a data set layout. Choose from: folders, {', '.join(READERS)}")
    listing = Listing([storage.absolute(location) for location in locations])
    source = open_vocabulary.coco_stuff(listing, int(seed)) if seed else READERS[name](listing)
    if not source.items:
        raise InputError(
            f"{listing.name} has no files in the layout of {name}. The manual's page on data describes each layout"
        )
    split_of: dict[str, str] = {}
    for item in source.items:
        if split_of.setdefault(item.image, item.split) != item.split:
            raise InputError(f"{item.image} is listed in both {split_of[item.image]} and {item.split}")
    classes = source.classes or (source.coding.classes if source.coding else ())
    return replace(
        source, dataset=source.dataset or name, classes=classes, items=[listing.stamped(i) for i in source.items]
    )
