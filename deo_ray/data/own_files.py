"""A user's own scenes and labels, as a source of shards."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace

from deo_ray import storage
from deo_ray.classes import MAX_LABEL_CLASSES, check_names, fold
from deo_ray.data.datasets.listing import read_table
from deo_ray.data.source import Item, Source
from deo_ray.errors import DeoRayError, InputError
from deo_ray.imagery.catalogue import find_all_scenes, is_raster, stem
from deo_ray.imagery.masks import Mask, MaskCoding, Survey, decide_coding
from deo_ray.imagery.polygons import VECTOR_SUFFIXES, PolygonCoding, Polygons

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_IMAGE_ENDING = re.compile(r"[_.-](sat|img|image|rgb)$")
_LABEL_ENDING = re.compile(r"[_.-](masks?|labels?|gt)$", re.IGNORECASE)


@dataclass(frozen=True)
class LabelOptions:
    labels: str | None = None  # a mask, a vector file, a folder of either, or a CSV of image classes
    classes: tuple[str, ...] | None = None
    field: str | None = None
    outside: str | None = None  # "background" or "unlabelled"
    after: str | None = None
    class_folders: bool = False


def _partners(items: Sequence[Item], candidates: Iterable[tuple[str, str]], kind: str, place: str) -> list[str]:
    """For each item, the candidate (key, URL) named like it. Where none is, a URL that says so when it is opened."""
    by_path, by_name = defaultdict(list), defaultdict(list)
    for key, url in candidates:
        key = fold(_LABEL_ENDING.sub("", key))
        by_path[key].append(url)
        by_name[storage.name(key)].append(url)
    found, names = [], Counter(fold(storage.name(item.key)) for item in items)
    for item in items:
        key = fold(item.key)
        # A bare name is enough only where no other image has it.
        spellings = [by_path.get(key), by_path.get(_IMAGE_ENDING.sub("", key))]
        urls = (
            next(filter(None, spellings), None)
            or (names[storage.name(key)] == 1 and by_name.get(storage.name(key)))
            or [""]
        )
        if len(urls) > 1:
            raise InputError(f"{item.image} has more than one {kind}: {urls[0]} and {urls[1]}")
        found.append(urls[0])
    if not any(found):
        raise InputError(f"no {kind} in {place} is named like an image, such as {storage.name(items[0].image)}")
    return [url or f"{place}/{item.key}.tif" for item, url in zip(items, found, strict=True)]


def _mask_coding(urls: Sequence[str], typed: Sequence[str] | None) -> MaskCoding:
    def look(url: str) -> Survey | DeoRayError:
        try:
            with closing(Mask(url)) as mask:
                return mask.survey()
        except DeoRayError as error:
            return error  # it is reported with the other bad files, when it is read

    with ThreadPoolExecutor(8) as threads:
        surveys = list(threads.map(look, urls))
    readable = [entry for entry in surveys if isinstance(entry, Survey)]
    if not readable:
        raise InputError(str(surveys[0]))
    found = set().union(*(survey.values for survey in readable))
    colours: dict[int, tuple[int, ...]] = {}
    for survey in readable:
        if swapped := [
            value for value, colour in survey.colours.items() if colours.setdefault(value, colour) != colour
        ]:
            raise InputError(
                f"{survey.name} gives the value {swapped[0]} another colour than earlier masks do. "
                "Save the masks as RGB"
            )
    coding = decide_coding(found, {survey.nodata for survey in readable if survey.nodata is not None}, typed)
    check_names(coding.classes)
    return coding


def _refuse_unnamed_class_field(url: str, fields: dict[str, list[str]]) -> None:
    for name, values in fields.items():
        distinct = sorted(set(values))
        identifies = len(distinct) == len(values) and re.search("id$|name", name, re.IGNORECASE)
        if 1 < len(distinct) <= MAX_LABEL_CLASSES and not identifies:
            raise InputError(
                f"the field {name!r} of {url} holds {', '.join(distinct[:3])}. If those are classes, give "
                f"--label-field {name}; if all the polygons are of one class, name it with --classes"
            )


def _polygon_coding(urls: Sequence[str], options: LabelOptions, per_image: bool) -> PolygonCoding:
    files = (Polygons(url) for url in urls if storage.exists(url))
    field, values = options.field, dict[str, str]()
    candidates = defaultdict[str, list[str]](list)
    for file in files:
        for name, held in () if field or options.classes else file.possible_classes().items():
            candidates[name] += held
        field = field or file.class_field(None)
        values |= {fold(value): value for value in reversed(file.values(field)) if fold(value) not in values}
    if not field:
        _refuse_unnamed_class_field(urls[0], candidates)
    found = sorted(values.values(), key=lambda value: (not value.isdigit(), len(value) * value.isdigit(), fold(value)))
    typed = [entry.split("=", 1) for entry in options.classes or ()]
    unlabelled = tuple(entry[0].strip() for entry in typed if entry[-1].strip() == "-")
    typed = [entry for entry in typed if entry[-1].strip() != "-"]
    names = [entry[-1].strip() for entry in typed] or found or ["foreground"]
    spellings = [entry[0].strip() for entry in typed] or names
    named_background = "background" in map(fold, names)
    background = options.outside == "background" or (options.outside is None and (len(names) == 1 or named_background))
    if background:
        others = [
            (name, spelling) for name, spelling in zip(names, spellings, strict=True) if fold(name) != "background"
        ]
        own = next((s for n, s in zip(names, spellings, strict=True) if fold(n) == "background"), "background")
        names, spellings = ["background", *(name for name, _ in others)], [own, *(spelling for _, spelling in others)]
    if not field and len(names) - background > 1:
        raise InputError(f"say which field of {urls[0]} holds the class, with --label-field")
    if len(names) < 2:
        raise InputError(f"{urls[0]} has one class and the rest is unlabelled: training needs two classes")
    return PolygonCoding(
        tuple(check_names(names)),
        field,
        background,
        per_image or options.outside == "background",
        tuple(spellings),
        unlabelled,
    )


def _classified(items: Sequence[Item], labels: Sequence[Sequence[str]], typed: Sequence[str] | None) -> Source:
    spelled = {fold(name): name for names in reversed(labels) for name in names}
    classes = check_names(typed or [spelled[key] for key in sorted(spelled)])
    index_of = {fold(name): index for index, name in enumerate(classes)}
    multilabel = any(len(set(map(fold, names))) != 1 for names in labels)
    labelled = []
    for item, names in zip(items, labels, strict=True):
        if strays := [name for name in names if fold(name) not in index_of]:
            raise InputError(f"{item.image} has the class {strays[0]!r}, outside the classes ({', '.join(classes)})")
        indices = tuple(sorted({index_of[fold(name)] for name in names}))
        labelled.append(replace(item, label=indices if multilabel else indices[0]))
    if len(classes) < 2:
        raise InputError(f"there is only the class {classes[0]!r}: training needs two")
    return Source(labelled, "classify", tuple(classes), multilabel=multilabel, split_by_area=True)


def _table_labels(items: Sequence[Item], url: str) -> list[list[str]]:
    """Rows of an image's name and its classes. Rows above the first image are titles."""
    keys, names = {fold(item.key) for item in items}, Counter(fold(storage.name(item.key)) for item in items)
    by_name = {storage.name(key): key for key in keys if names[storage.name(key)] == 1}

    def image_of(cell: str) -> str | None:
        """The image whose path ends the cell's, or else the only one with its name."""
        parts = fold(stem(cell.replace("\\", "/"))).split("/")
        endings = ("/".join(parts[first:]) for first in range(len(parts)))
        return next((ending for ending in endings if ending in keys), by_name.get(parts[-1]))

    table = read_table(url)
    matches = Counter(column for row in table for column, cell in enumerate(row) if image_of(cell))
    at = max(sorted(matches), key=matches.__getitem__, default=0)  # the column that names the images
    rows = [(image_of("".join(row[at : at + 1])), row[:at] + row[at + 1 :]) for row in table]
    start = next((n for n, (key, _) in enumerate(rows) if key), len(rows))
    header = [fold(cell) for cell in rows[start - 1][1]] if start else []
    columns = [n for n, cell in enumerate(header) if re.fullmatch(r"(class|label|categor|tag)[\w ]*", cell)]
    columns = [n for n in columns if not header[n].endswith(("id", "index", "code"))] or columns
    columns = columns or [n for n, cell in enumerate(header) if cell]
    if len({header[n].rstrip("0123456789_ ") for n in columns}) > 1:
        raise InputError(f"{url} has several columns. Title only the one with the classes 'class'")
    classes = defaultdict[str | None, list[str]](list)
    for key, cells in rows[start:]:
        if columns and any(cells[len(header) :]):
            raise InputError(f"{url} has more cells than titles for {key}. Write several classes like water|forest")
        cells = [cell for n, cell in enumerate(cells) if n in columns or not columns]
        classes[key] += [name.strip() for cell in cells for name in re.split("[|;,]", cell) if name.strip()]
    labels = [classes.get(fold(item.key)) for item in items]
    if missing := [item.image for item, own in zip(items, labels, strict=True) if not own]:
        raise InputError(f"{url} gives no class for {len(missing)} images, such as {missing[0]}")
    return [own or [] for own in labels]


def _label_files(items: Sequence[Item], location: str, options: LabelOptions) -> Source:
    files = storage.list_files(location)
    if not files:
        raise InputError(f"the labels {location} do not exist")
    per_image = location not in files
    urls = [location] * len(items)
    if per_image:
        usable = [url for url in files if is_raster(url)] or [
            url for url in files if url.lower().endswith(VECTOR_SUFFIXES)
        ]
        urls = _partners(
            items, ((stem(url.removeprefix(location + "/")), url) for url in usable), "label file", location
        )
    elif len(items) > 1 and is_raster(location):
        with closing(Mask(location)) as mask:
            if not mask.raster.grid.is_placed:
                raise InputError(
                    f"{location} has no georeferencing, so it cannot label {len(items)} scenes. Give a folder of masks"
                )
    distinct = list(dict.fromkeys(urls))
    is_vector = any(url.lower().endswith(VECTOR_SUFFIXES) for url in distinct)
    coding = _polygon_coding(distinct, options, per_image) if is_vector else _mask_coding(distinct, options.classes)
    attributes = str(storage.list_files(location[:-4] + ".dbf")) if location.lower().endswith(".shp") else ""
    items = [
        replace(i, labels=url, version=f"{i.version} {files.get(url)}{attributes}")
        for i, url in zip(items, urls, strict=True)
    ]
    task = "change" if options.after else "segment"
    return Source(items, task, coding.classes, coding, split_by_area=True, labels_cover_image=per_image)  # type: ignore[arg-type]


def own_source(locations: Sequence[storage.Location], options: LabelOptions | None = None) -> Source:
    options = options or LabelOptions()
    if options.outside not in (None, "background", "unlabelled"):
        raise InputError(f"--outside is background or unlabelled, not {options.outside!r}")
    labels, after = (storage.absolute(url) if url else None for url in (options.labels, options.after))
    # Labels and later images may lie inside the folder of scenes.
    elsewhere = tuple(f"{url}/" for url in (labels, after) if url)
    scenes = [scene for scene in find_all_scenes(locations) if not f"{scene.url}/".startswith(elsewhere)]
    if not scenes:
        raise InputError("the sources hold nothing but the labels. Keep the images and their masks in separate folders")
    items = [Item(scene.key, scene.url, size=scene.size, version=scene.version) for scene in scenes]
    if after:
        if not labels or labels.lower().endswith(TABLE_SUFFIXES):
            raise InputError("--after needs --labels: masks or polygons of what changed")
        later = {scene.url: scene for scene in find_all_scenes([after])}
        urls = (
            list(later)
            if len(later) == len(items) == 1
            else _partners(items, ((s.key, s.url) for s in later.values()), "later image", after)
        )
        items = [
            replace(i, after=url, version=f"{i.version} {later.get(url)}") for i, url in zip(items, urls, strict=True)
        ]
    if options.class_folders:
        if labels:
            raise InputError("--dataset folders takes the classes from the folders' names, so it takes no --labels")
        return _classified(items, [[storage.name(storage.parent(item.image))] for item in items], options.classes)
    if labels and labels.lower().endswith(TABLE_SUFFIXES):
        return _classified(items, _table_labels(items, labels), options.classes)
    if labels:
        return _label_files(items, labels, options)
    if options.classes or options.field:
        raise InputError("--classes and --label-field need --labels")
    return Source(items)
