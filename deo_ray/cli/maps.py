"""map, map-batch and embed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from deo_ray.cli import options as o
from deo_ray.errors import InputError
from deo_ray.imagery.options import ReadOptions
from deo_ray.mapping.options import Extras, MapOptions


def _tiling(
    overlap: Annotated[float, Option(help="The share of a tile that its neighbour covers too.")] = MapOptions.overlap,
    resolution: Annotated[
        float | None, Option(help="Metres a pixel that the model sees, in place of the bundle's.")
    ] = None,
    resample: Annotated[bool, Option(help="Bring the scene to the model's resolution.")] = True,
) -> MapOptions:
    return MapOptions(overlap=overlap, resolution=resolution, resample=resample)


@o.takes(tiling=_tiling, reading=o.pair_reading)
def _mapping(
    *,
    classes: o.PromptedClasses = None,
    threshold: Annotated[float | None, Option(help='Pixels whose top probability is lower become "other".')] = None,
    tiling: MapOptions,
    reading: ReadOptions,
) -> MapOptions:
    return replace(tiling, classes=o.typed_list(classes), threshold=threshold, reading=reading)


@o.takes(options=_mapping)
def map_(
    *,
    model: o.Model,
    source: o.Scene,
    destination: o.Destination,
    after: Annotated[
        str | None, Option(help="For a change model: the later scene, which is warped onto the first.")
    ] = None,
    options: MapOptions,
    vectors: Annotated[str | None, Option(help="Polygons, as .gpkg or .geojson.")] = None,
    confidence: Annotated[str | None, Option(help="The top class's probability in percent, as .tif.")] = None,
    stac: Annotated[str | None, Option(help="A STAC item, as .json.")] = None,
    preview: Annotated[str | None, Option(help="A picture with a legend, as .png.")] = None,
    cost_maps: Annotated[
        str | None, Option(help="CAFe-DINO's cost maps before and after aggregation, as .png.")
    ] = None,
    low_precision: o.LowPrecision = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Map one scene into a cloud-optimised GeoTIFF on its own grid."""
    from deo_ray.console import progress_bar, say
    from deo_ray.mapping.maps import map_scene
    from deo_ray.models.bundle import best_device, open_bundle

    extras = Extras(confidence, vectors, stac, preview, cost_maps)
    bundle = open_bundle(model, best_device(), low_precision)
    with progress_bar("Mapping") as advance:
        result = map_scene(
            bundle, source, destination, options, after=after, extras=extras, overwrite=overwrite, advance=advance
        )
    for note in result.notes:
        say(note)
    rows = (
        [c["id"], c["name"], f"{c['pixels']:,}", None if c["hectares"] is None else f"{c['hectares']:,.2f}"]
        for c in result.summary()["classes"]
    )
    o.print_table(["value", "class", "pixels", "hectares"], rows)
    print(f"wrote {', '.join(result.files.values())}")


@o.takes(options=_mapping)
def map_batch(
    *,
    model: o.Model,
    places: Annotated[
        list[str], Argument(metavar="SRC... DEST", help="Scenes, folders or prefixes; then the folder for the maps.")
    ],
    after: Annotated[
        str | None, Option(help="For a change model: a folder of later scenes, named like the earlier.")
    ] = None,
    options: MapOptions,
    outputs: Annotated[str | None, Option(help="Any of confidence,vectors,stac,preview.")] = None,
    low_precision: o.LowPrecision = False,
    workers: o.Workers = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Map many scenes on Ray. A rerun does only what is missing or was made with other settings."""
    from deo_ray import storage
    from deo_ray.console import say
    from deo_ray.distributed.batch import map_tasks
    from deo_ray.distributed.cluster import lasting
    from deo_ray.mapping.batch import plan_tasks
    from deo_ray.models.bundle import read_card

    if len(places) < 2:
        raise InputError("give the model, the scenes and the destination: deo-ray map-batch MODEL SRC... DEST")
    card, destination = read_card(model), lasting(places[-1])
    options.prompts_for(card.kind, after is not None)
    tasks = plan_tasks(
        card.weights_sha256 + "-low" * low_precision,
        places[:-1],
        destination,
        options,
        o.typed_list(outputs) or (),
        after,
    )
    waiting = [task for task in tasks if overwrite or not task.is_done()]
    counts = Counter({"skipped": len(tasks) - len(waiting)})
    results = map_tasks(
        storage.absolute(model), waiting, options, overwrite=overwrite, workers=workers, low_precision=low_precision
    )
    for task, result in results if waiting else ():
        counts[result["status"]] += 1
        say(
            f"[{counts.total()}/{len(tasks)}] {task.key}: "
            f"{result.get('error') or '; '.join([result['status'], *result['notes']])}"
        )
    print(f"{destination}: {counts['done']} mapped, {counts['skipped']} already done, {counts['failed']} failed")
    if counts["failed"]:
        raise InputError(f"{counts['failed']} of {len(tasks)} scenes failed, for the causes above")


def job_arguments(words: Sequence[str]) -> list[str]:
    """jobs/map.py takes map-batch's arguments, or key=value like the other jobs: model=, src=, dest= and any option."""
    places: dict[str, list[str]] = {"model": [], "src": [], "dest": []}
    rest: list[str] = []
    for word in words:
        key, equals, value = word.partition("=")
        if not (equals and key.isidentifier()):
            rest.append(word)
        elif key in places:
            places[key].append(value)
        else:
            option = key.replace("_", "-")
            rest += {"true": [f"--{option}"], "false": ["--no-resample"] * (key == "resample")}.get(
                value.lower(), [f"--{option}={value}"]
            )
    return ["map-batch", *places["model"], *places["src"], *places["dest"], *rest]


@o.takes(options=_tiling, reading=o.reading)
def embed(
    *,
    model: o.Model,
    source: o.Scene,
    destination: o.Destination,
    options: MapOptions,
    reading: ReadOptions,
    overwrite: o.Overwrite = False,
) -> None:
    """Write a georeferenced raster of a backbone's features."""
    from deo_ray.console import progress_bar, say
    from deo_ray.mapping.embeddings import embed_scene

    options = replace(options, reading=reading)
    with progress_bar("Embedding") as advance:
        notes = embed_scene(model, source, destination, options, overwrite=overwrite, advance=advance)
    for note in notes:
        say(note)
    print(f"wrote {destination}")
