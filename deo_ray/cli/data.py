"""inspect and shard."""

import json
from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Argument, Option

from deo_ray.classes import fold
from deo_ray.cli import options as o
from deo_ray.data.processes import start_fork_server
from deo_ray.errors import InputError
from deo_ray.imagery.options import ReadOptions
from deo_ray.models import CARD


def _describe_scene(url: str, options: ReadOptions, preview: str) -> dict[str, Any]:
    from deo_ray.imagery import pictures
    from deo_ray.imagery.grid import Grid
    from deo_ray.imagery.opening import open_scene

    with open_scene(url, options) as scene:
        grid = scene.grid
        pixels = scene.read(grid=Grid(*pictures.thumbnail_size(grid, 512)))
        pictures.save_picture(pictures.sheet([[("as it is read", pictures.true_colour(pixels))]], least=512), preview)
        values = pixels.values[:, pixels.valid] / pixels.units.full_scale
        return {
            "scene": url,
            "bands": list(scene.bands),
            "units": scene.encoding.describe(),
            "size": f"{grid.width} x {grid.height} pixels",
            "resolution": grid.resolution and f"{grid.resolution:g} m",
            "crs": grid.crs.to_string()[:100] if grid.crs else None,
            "placement": f"{len(grid.gcps)} ground control points" if grid.gcps else list(grid.transform)[:6],
            "valid": f"{pixels.valid.mean():.1%}",
            "means": dict(zip(scene.bands, values.mean(1).round(4).tolist(), strict=True)) if values.size else None,
            "preview": preview,
        }


@o.takes(reading=o.reading)
def inspect(
    *,
    source: Annotated[str, Argument(metavar="SRC", help="A scene, a shard set or a model bundle.")],
    preview: Annotated[str | None, Option(help="Where a scene's picture goes; by default a temporary file.")] = None,
    as_json: o.Json = False,
    overwrite: o.Overwrite = False,
    reading: ReadOptions,
) -> None:
    """Show what a model would see: bands, units, grid and a preview."""
    from tempfile import mkdtemp

    from deo_ray import storage
    from deo_ray.data.manifest import MANIFEST, read_manifest
    from deo_ray.mapping.outputs import check_outputs

    url = storage.absolute(source)
    storage.check_bucket(url)
    is_folder = storage.is_folder(url)
    if is_folder and storage.exists(f"{url}/{CARD}"):
        found = storage.read_json(f"{url}/{CARD}")
    elif (
        is_folder and storage.exists(f"{url}/{MANIFEST}") and "format_version" in storage.read_json(f"{url}/{MANIFEST}")
    ):
        found = asdict(manifest := read_manifest(url))
        found["shards"] = f"{len(manifest.shards)} files, {sum(shard.bytes for shard in manifest.shards) / 1e6:,.1f} MB"
    else:
        if preview:
            check_outputs({"preview": preview}, [url], overwrite)
        found = _describe_scene(url, reading, preview or f"{mkdtemp(prefix='deo-ray-')}/preview.png")
    if as_json:
        print(json.dumps(found, indent=1))
    for key, value in () if as_json else found.items():
        print(f"{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")


@o.takes(reading=o.pair_reading)
def shard(
    *,
    places: Annotated[
        list[str], Argument(metavar="SRC... DEST", help="Scenes, or folders of them; then where the shards go.")
    ],
    dataset: Annotated[
        str | None, Option(help='A benchmark\'s layout, such as eurosat; or "folders", one for each class.')
    ] = None,
    labels: Annotated[
        str | None, Option(help="A mask, a vector file, a folder of either named like the images, or a CSV.")
    ] = None,
    classes: Annotated[
        str | None, Option(help='Names for the labels: "water,forest" or "1=water,#00ff00=forest,0=-".')
    ] = None,
    label_field: Annotated[str | None, Option(help="The attribute that holds each polygon's class.")] = None,
    outside: Annotated[str | None, Option(help="What lies outside the polygons: background or unlabelled.")] = None,
    after: Annotated[
        str | None, Option(help="For change: the later scene, or a folder of them named like the earlier.")
    ] = None,
    size: Annotated[int | None, Option(help="Pixels a side of a chip; by default 256, or the benchmark's.")] = None,
    reading: ReadOptions,
    workers: o.Workers = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Finish without unreadable files, and list them.")] = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Cut scenes and their labels into WebDataset shards."""
    start_fork_server()
    from deo_ray.console import progress_bar, say
    from deo_ray.data.datasets import read_dataset
    from deo_ray.data.own_files import LabelOptions, own_source
    from deo_ray.data.sharding import write_shards
    from deo_ray.imagery.masks import MaskCoding
    from deo_ray.imagery.polygons import PolygonCoding

    if len(places) < 2:
        raise InputError("give the scenes and then the destination: deo-ray shard SRC... DEST")
    *sources, destination = places
    dataset, outside = dataset and fold(dataset), outside and fold(outside)
    if dataset in (None, "folders"):
        source = own_source(
            sources, LabelOptions(labels, o.typed_list(classes), label_field, outside, after, dataset == "folders")
        )
    elif labels or classes or label_field or outside or after:
        raise InputError(f"--dataset {dataset} brings its own labels and classes")
    else:
        source = read_dataset(dataset or "", list(sources))
    given = {k: v for k, v in vars(reading).items() if v is not None and v is not False}
    if source.read_arrays and (given or size):
        raise InputError(
            f"the samples of {source.dataset} are stored as they are, so --size and the reading options do not apply"
        )
    source = replace(source, reading=replace(source.reading, **given), size=source.size if size is None else size)
    if isinstance(source.coding, MaskCoding) and not source.dataset:
        say(f"Mask values: {source.coding.describe()}")
    if isinstance(source.coding, PolygonCoding):
        say(f"Ground outside the polygons is {source.coding.describe_outside()} (see --outside)")
    with progress_bar("Sharding") as advance:
        manifest = write_shards(
            source, destination, workers=workers, skip_bad=skip_bad, overwrite=overwrite, advance=advance
        )
    for cause in manifest.preparation["skipped"].values():
        say(f"skipped: {cause}")
    splits = ", ".join(f"{count} {split}" for split, count in manifest.splits.items())
    print(
        f"{destination}: "
        f"{sum(manifest.splits.values())} chips ({splits}) of {', '.join(manifest.bands)} in {manifest.units}"
    )
    if manifest.classes:
        print(f"classes: {', '.join(manifest.classes)}{' (several an image)' * manifest.multilabel}")
    if manifest.task and not manifest.resolution:
        print("The scenes have no one resolution, so a head trained on them will map every scene at its own")
    if empty := manifest.preparation["empty_chips"]:
        print(f"{empty} chips with no data, no labels, or ground in another split were dropped")
