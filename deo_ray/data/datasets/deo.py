"""EuroSAT, fMoW, and the benchmarks of DEO's paper that are not part of GEO-Bench."""

import io
from dataclasses import replace

import numpy as np

from deo_ray import storage
from deo_ray.bands import MULTISPECTRAL, SENTINEL2, Units
from deo_ray.data.areas import split_by_name
from deo_ray.data.datasets.listing import Listing, read_table
from deo_ray.data.source import Item, Sample, Source, array_pixels, check_labels
from deo_ray.errors import InputError
from deo_ray.imagery.masks import simple_coding
from deo_ray.imagery.options import ReadOptions
from deo_ray.imagery.polygons import PolygonCoding

# Counts from before the offset existed.
COUNTS = ReadOptions(units=Units.REFLECTANCE, scale=1e-4, offset=0)
EUROSAT_BANDS = (*(band for band in SENTINEL2 if band != "B8A"), "B8A")
PASTIS_BANDS = ("B02", "B03", "B04", *MULTISPECTRAL[3:])
PASTIS_CLASSES = (
    "background,meadow,soft winter wheat,corn,winter barley,winter rapeseed,spring barley,sunflower,grapevine,beet,"
    "winter triticale,winter durum wheat,fruits vegetables flowers,potatoes,leguminous fodder,soybeans,orchard,"
    "mixed cereal,sorghum,void"
).split(",")
CHANGE = ("unchanged", "changed")


def eurosat(listing: Listing) -> Source:
    """Both sets split by file name, so that a chip and its JPEG twin always fall on the same side."""
    found = list(listing.matches(r"(\w+)/(\1_\d+)\.(tif|jpg)"))
    if len({match[3].lower() for match in found}) > 1:
        raise InputError(f"{listing.name} holds both EuroSAT sets. Shard the GeoTIFFs and the JPEGs separately")
    classes = sorted({match[1] for match in found})
    items = [Item(m[2], m.string, split_by_name(m[2]), classes.index(m[1])) for m in found]
    reading = replace(COUNTS, bands=EUROSAT_BANDS) if found and found[0][3].lower() == "tif" else ReadOptions()
    return Source(items, "classify", tuple(classes), reading=reading, size=64, resolution=10)


def fmow(listing: Listing) -> Source:
    """fMoW-Sentinel from its CSVs, with the fMoW-RGB photograph of each image where one lies under a source."""
    images = listing.by_group(r"((?:train|val|test)(?:_gt)?/[^/]+/[^/]+/[^/]+)\.tif")
    photographs = listing.by_group(r"((?:train|val|test)/[^/]+/[^/]+/[^/]+)_rgb\.jpg")
    images = {key.replace("test_gt/", "test/"): url for key, url in images.items()}
    rows = []
    for table in listing.matches(r"(train|val|test)(?:_gt)?\.csv"):
        header, *body = read_table(table.string)
        try:
            columns = [
                [name.lower() for name in header].index(name) for name in ("category", "location_id", "image_id")
            ]
            rows += [(table[1].lower(), *(row[column] for column in columns), table.string) for row in body]
        except (ValueError, IndexError):
            raise InputError(
                f"{table.string} needs the columns category, location_id and image_id in every row"
            ) from None
    classes = sorted({row[1] for row in rows})
    items = []
    for split, category, location, image, listed_in in rows:
        key = f"{split}/{category}/{category}_{location}/{category}_{location}_{image}"
        url = images.get(key.lower(), f"{storage.parent(listed_in)}/{key}.tif")
        items.append(Item(key, url, split, classes.index(category), sharp=photographs.get(key.lower())))
    return Source(items, "classify", tuple(classes), reading=replace(COUNTS, bands=SENTINEL2), size=4096, resize=128)


def spacenet1(listing: Listing) -> Source:
    """The split of DEO's evaluation: names sorted as text, then 4999, 1000 and 941 of 6940."""
    polygons = listing.by_group(r"geojson/Geo_(AOI_1_RIO_img\d+)\.geojson")
    found = sorted((m for m in listing.matches(r"3band/3band_(AOI_1_RIO_img\d+)\.tif")), key=lambda match: match[1])
    items = []
    for position, match in enumerate(found):
        place = position * 6940 / len(found)
        missing = f"{storage.parent(storage.parent(match.string))}/geojson/Geo_{match[1]}.geojson"
        split = "train" if place < 4999 else "val" if place < 5999 else "test"
        items.append(Item(match[1], match.string, split, labels=polygons.get(match[1].lower(), missing)))
    coding = PolygonCoding(("background", "building"), None, background=True, whole_image=True)
    return Source(items, "segment", coding=coding, size=512, resize=224, resolution=0.5)


def sen1floods11(listing: Listing) -> Source:
    folder = storage.parent(storage.parent(listing.one(r"S2Hand/[^/]+_S2Hand\.tif")))
    items = []
    for split, name in (("train", "train"), ("val", "valid"), ("test", "test")):
        for row in read_table(listing.one(rf"flood_{name}_data\.csv")):
            chip = row[0].partition("_S1Hand")[0]
            items.append(
                Item(
                    chip, f"{folder}/S2Hand/{chip}_S2Hand.tif", split, labels=f"{folder}/LabelHand/{chip}_LabelHand.tif"
                )
            )
    coding = simple_coding(("dry", "water"), (0, 1), unlabelled=(-1,))
    return Source(items, "segment", coding=coding, reading=replace(COUNTS, bands=SENTINEL2), size=512, resolution=10)


def _read_pastis(item: Item) -> Sample:
    try:
        series, target = (np.load(io.BytesIO(storage.read_bytes(url or ""))) for url in (item.image, item.labels))
    except (ValueError, EOFError) as error:
        raise InputError(f"{item.image} or its annotation is not a plain NumPy array: {error}") from None
    pixels = array_pixels(item.image, np.median(series, axis=0), PASTIS_BANDS, Units.REFLECTANCE, 1e-4)
    mask = check_labels(item.labels or "", target[0], len(PASTIS_CLASSES), pixels)
    return Sample(item.key, item.split, pixels, mask=mask, resolution=10)


def pastis(listing: Listing) -> Source:
    """Each series' median. Folds 1 to 3 train, 4 validates and 5 tests; void is a class, as in DEO's evaluation."""
    metadata = listing.one(r"metadata\.geojson")
    folder, items = storage.parent(metadata), []
    for feature in storage.read_json(metadata)["features"]:
        patch, fold = feature["properties"]["ID_PATCH"], feature["properties"]["Fold"]
        split = {4: "val", 5: "test"}.get(fold, "train")
        items.append(
            Item(
                str(patch), f"{folder}/DATA_S2/S2_{patch}.npy", split, labels=f"{folder}/ANNOTATIONS/TARGET_{patch}.npy"
            )
        )
    return Source(items, "segment", tuple(PASTIS_CLASSES), read_arrays=_read_pastis)


def levir_cd(listing: Listing) -> Source:
    items = []
    for match in listing.matches(r"A/((train|val|test)_\d+)\.png"):
        folder = match.string[: match.start()]
        after, labels = f"{folder}/B/{match[1]}.png", f"{folder}/label/{match[1]}.png"
        items.append(Item(match[1], match.string, match[2].lower(), labels=labels, after=after))
    return Source(items, "change", coding=simple_coding(CHANGE, (0, 255)), size=256, resolution=0.5)


def oscd(listing: Listing) -> Source:
    cities = {match[1]: match.string[: match.end(1)] for match in listing.matches(r"([^/]+)/imgs_1_rect/B04\.tif")}
    items = []
    for match in listing.matches(r"[^/]*(Train|Test) Labels/([^/]+)/cm/cm\.png"):
        if match[2] not in cities:
            raise InputError(f"{match.string} has no images: {listing.name} lacks {match[2]}/imgs_1_rect")
        folder = cities[match[2]]
        items.append(
            Item(
                match[2], f"{folder}/imgs_1_rect", match[1].lower(), labels=match.string, after=f"{folder}/imgs_2_rect"
            )
        )
    coding = replace(simple_coding(CHANGE, (0, 1)), index_of={value: int(value > 0) for value in range(256)})
    return Source(items, "change", coding=coding, reading=COUNTS, size=96, resolution=10)
