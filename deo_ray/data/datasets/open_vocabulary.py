"""CAFe-DINO's training set and benchmarks. Classes carry the names that its paper uses as prompts."""

import re
from dataclasses import replace

import numpy as np

from deo_ray import storage
from deo_ray.data.datasets.listing import Listing, read_table
from deo_ray.data.source import Item, Source
from deo_ray.errors import InputError
from deo_ray.imagery.masks import MaskCoding, colour_value, simple_coding
from deo_ray.imagery.options import ReadOptions

SCORED_SIZE = 512
ISPRS_COLOURS = {
    "road": (255, 255, 255),
    "building": (0, 0, 255),
    "low vegetation": (0, 255, 255),
    "tree": (0, 255, 0),
    "car": (255, 255, 0),
    "clutter": (255, 0, 0),
}
ISPRS = replace(
    simple_coding(list(ISPRS_COLOURS), [colour_value(*colour) for colour in ISPRS_COLOURS.values()], unlabelled=(0,)),
    threshold_colours=True,
)
POTSDAM_HELD_OUT = [
    "2_13",
    "2_14",
    "3_13",
    "3_14",
    "4_13",
    "4_14",
    "4_15",
    "5_13",
    "5_14",
    "5_15",
    "6_13",
    "6_14",
    "6_15",
    "7_13",
]
VAIHINGEN_HELD_OUT = ["2", "4", "6", "8", "10", "12", "14", "16", "20", "22", "24", "27", "29", "31", "33", "35", "38"]
# Each name with its pixel value, which is its id in labels.txt less one.
COCO_SUBSET = (
    "bicycle 1,car 2,motorcycle 3,airplane 4,bus 5,train 6,truck 7,boat 8,bridge 94,building 95,bush 96,dirt 110,"
    "fence 112,grass 123,gravel 124,ground 125,hill 126,house 127,leaves 128,metal 131,mountain 134,mud 135,"
    "pavement 139,plant 141,platform 143,playing field 144,railing 145,railroad 146,river 147,road 148,rock 149,"
    "roof 150,sand 153,sea 154,skyscraper 157,snow 158,stone 161,structural 163,tree 168,water 177,wood 181"
)
# Pixel values of the eleven "things" that COCO lists and never annotated.
COCO_UNUSED = (11, 25, 28, 29, 44, 65, 67, 68, 70, 82, 90)


def _benchmark(items: list[Item], coding: MaskCoding, size: int, background: str | None) -> Source:
    return Source(
        items, "segment", coding=coding, size=size, resize=SCORED_SIZE, background=background, label_overlap=True
    )


def _isprs(images: dict[str, str], masks: dict[str, str], held_out: list[str]) -> Source:
    if missing := [url for area, url in images.items() if area not in masks]:
        raise InputError(f"{missing[0]} has no label file. Unpack the complete ground truth beside the images")
    items = [
        Item(area, url, "val" if area in held_out else "train", labels=masks[area]) for area, url in images.items()
    ]
    return _benchmark(items, ISPRS, 1000, "clutter")


def potsdam(listing: Listing) -> Source:
    masks = listing.by_group(r"top_potsdam_(\d+_\d+)_label_noBoundary\.tif") | listing.by_group(
        r"top_potsdam_(\d+_\d+)_label\.tif"
    )
    return _isprs(listing.by_group(r"top_potsdam_(\d+_\d+)_RGB\.tif"), masks, POTSDAM_HELD_OUT)


def vaihingen(listing: Listing) -> Source:
    """Its near-infrared, red and green are shown to the model as red, green and blue, as in the paper."""
    name = r"top_mosaic_09cm_area(\d+)"
    masks = listing.by_group(rf"{name}_noBoundary\.tif") | listing.by_group(rf"(?<!/top/){name}\.tif")
    return _isprs(listing.by_group(rf"top/{name}\.tif"), masks, VAIHINGEN_HELD_OUT)


def loveda(listing: Listing) -> Source:
    items = [
        Item(f"{m[1]}/{m[2]}/{m[3]}", m.string, m[1].lower(), labels=m.string.replace("/images_png/", "/masks_png/"))
        for m in listing.matches(r"(Train|Val)/(Urban|Rural)/images_png/(\d+)\.png")
    ]
    coding = simple_coding(
        ["background", "building", "road", "water", "barren", "tree", "farm"], range(1, 8), unlabelled=(0,)
    )
    return _benchmark(items, coding, 1024, "background")


def openearthmap(listing: Listing) -> Source:
    """The lists also name images from xBD, which the download lacks. Regions with no images are left out."""
    images = listing.by_group(r"[^/]+/images/([^/]+)\.tif")
    regions = {name.rpartition("_")[0] for name in images}
    from_xbd = {
        cell.lower() for table in listing.matches(r"xbd_files\.csv") for row in read_table(table.string) for cell in row
    }
    items = []
    for split in ("train", "val"):
        table = listing.one(rf"{split}\.txt")
        for name in (storage.name(row[0].replace("\\", "/")).lower().removesuffix(".tif") for row in read_table(table)):
            region = name.rpartition("_")[0]
            if name in images or (region in regions and f"{name}.tif" not in from_xbd):
                image = images.get(name, f"{storage.parent(table)}/{region}/images/{name}.tif")
                items.append(Item(name, image, split, labels=re.sub("/images/(?=[^/]+$)", "/labels/", image)))
    coding = simple_coding(
        ["unknown", "barren", "grass", "pavement", "road", "tree", "water", "cropland", "building"], range(9)
    )
    return _benchmark(items, coding, 2048, "unknown")


def coco_stuff(listing: Listing, seed: int | None = None) -> Source:
    """The paper's 41 classes, or as many drawn at random from labels.txt (its Table 1)."""
    names = {int(value): name for name, _, value in (entry.rpartition(" ") for entry in COCO_SUBSET.split(","))}
    if seed is not None:
        lines = re.findall(r"(\d+):\s*(.+?)\s*$", storage.read_text(listing.one(r"labels\.txt")), re.MULTILINE)
        every = {
            int(n) - 1: name.removesuffix("-other").replace("-", " ")
            for n, name in lines
            if int(n) and int(n) - 1 not in COCO_UNUSED
        }
        names = {
            value: every[value]
            for value in sorted(np.random.default_rng(seed).choice(list(every), len(names), replace=False).tolist())
        }
    masks = listing.by_group(r"((?:train|val)2017/\d+)\.png")
    items = [
        Item(m[1], m.string, m[2].lower(), labels=masks.get(m[1].lower(), m.string[:-3] + "png"))
        for m in listing.matches(r"((train|val)2017/\d+)\.jpg")
    ]
    coding = simple_coding(list(names.values()), names, unlabelled=set(range(256)) - set(names))
    return Source(items, "segment", coding=coding, reading=ReadOptions(grey_as_rgb=True), size=1024, resize=224)
