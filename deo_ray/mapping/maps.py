"""One scene to a map of classes and the files that go with it."""

import json
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.windows import Window
from torch import Tensor

from deo_ray import __version__, storage
from deo_ray.bands import find_band
from deo_ray.classes import Prompts, fold
from deo_ray.console import Advance
from deo_ray.errors import InputError, LimitError
from deo_ray.imagery.grid import Grid
from deo_ray.imagery.opening import open_scene
from deo_ray.imagery.pictures import png_bytes
from deo_ray.imagery.raster import gdal_environment
from deo_ray.imagery.scene import Scene, check_pair
from deo_ray.imagery.units import GUESSED
from deo_ray.mapping import previews
from deo_ray.mapping.cog import CogWriter
from deo_ray.mapping.engine import sweep
from deo_ray.mapping.hectares import Hectares
from deo_ray.mapping.legend import Legend
from deo_ray.mapping.options import OTHER, Extras, MapOptions
from deo_ray.mapping.outputs import check_outputs, staged
from deo_ray.mapping.predictor import Forward, Predictor, bind, device_of, zoom_for
from deo_ray.models.bundle import Bundle, best_device, open_bundle
from deo_ray.models.card import ModelCard

PROVENANCE_TAG = "DEO_RAY_PROVENANCE"


@dataclass
class MapResult:
    files: dict[str, str]
    legend: Legend
    pixels: list[int]  # of each class
    hectares: list[float] | None  # None for a plain picture
    notes: list[str]

    def summary(self) -> dict[str, Any]:
        rows = zip(
            self.legend.ids,
            self.legend.names,
            self.legend.colours,
            self.pixels,
            self.hectares or repeat(None),
            strict=False,
        )
        classes = [
            {"id": i, "name": n, "colour": f"#{bytes(c).hex()}", "pixels": p, "hectares": h} for i, n, c, p, h in rows
        ]
        return {"classes": classes, "notes": self.notes}


def as_bundle(model: Bundle | storage.Location) -> Bundle:
    return model if isinstance(model, Bundle) else open_bundle(model, best_device())


def provenance(card: ModelCard, scenes: list[Scene], options: MapOptions, zoom: float) -> dict[str, Any]:
    scene = scenes[0]
    return {
        "deo_ray": __version__,
        "model_sha256": card.weights_sha256,
        "model_kind": card.kind,
        "prompts": options.classes,
        "source": scene.name,
        "after": scenes[1].name if len(scenes) > 1 else None,
        "bands": card.input_for(scene.bands, scene.units, scene.name).stored_bands(scene.bands),
        "units": [own.encoding.describe() for own in scenes],
        "clouds_masked": options.reading.mask_clouds,
        "tile": card.tile,
        "overlap": options.overlap,
        "threshold": options.threshold,
        "scene_pixels_to_model_pixel": zoom,
    }


def resampling_notes(card: ModelCard, scene: Scene, options: MapOptions, zoom: float) -> list[str]:
    if zoom != 1:
        return [
            f"resampled from {scene.grid.resolution:g} m to the model's {options.resolution or card.resolution:g} "
            "m a pixel"
        ]
    if card.resolution and not scene.grid.resolution:
        return [f"the scene has no georeferencing, so it is taken to be at the model's {card.resolution:g} m a pixel"]
    return []


def _legend(card: ModelCard, prompts: Prompts | None, threshold: float | None) -> Legend:
    names = list(prompts.names if prompts else card.classes)
    ids = list(range(len(names))) if prompts else list(card.class_ids or range(len(names)))
    if threshold is not None and not card.multilabel:
        names, ids = [*names, OTHER if OTHER not in map(fold, names) else "uncertain"], [*ids, max(ids) + 1]
    return Legend(tuple(names), tuple(ids), card.multilabel)


class _ClassWriter:
    """Turns blended logits into classes, writes them, and adds up their areas."""

    def __init__(
        self, paths: dict[str, Path], grid: Grid, legend: Legend, threshold: float | None, tags: dict[str, str]
    ) -> None:
        self.legend, self.threshold, self.areas = legend, threshold, Hectares(grid)
        self.pixels, self.hectares = np.zeros(len(legend.names), int), np.zeros(len(legend.names))
        bands = legend.names if legend.multilabel else ("class",)
        self.classes = CogWriter(
            paths["map"], grid, legend.dtype, legend.nodata, bands, tags | legend.tags(), legend.colour_table()
        )
        percent = legend.names if legend.multilabel else ("confidence, percent",)
        self.confidence = (
            CogWriter(paths["confidence"], grid, "uint8", 255, percent, tags) if "confidence" in paths else None
        )

    def close(self) -> None:
        for writer in filter(None, (self.classes, self.confidence)):
            writer.close()

    def __call__(self, window: Window, logits: Tensor, valid: np.ndarray) -> None:
        legend, count = self.legend, len(self.legend.names)
        best, indices = logits.max(0)
        if not best.isfinite().all():
            raise InputError(
                "the model gave values that are not finite. Its weights are damaged, or its training diverged"
            )
        if legend.multilabel:
            likelihood = logits.sigmoid()
            flags = (likelihood > (self.threshold or 0.5)).cpu().numpy() & valid
            self.classes.write(window, np.where(valid, flags, legend.nodata).astype(legend.dtype))
            self.pixels += flags.sum((1, 2))
            self.hectares += [self.areas.by_class(window, own.view(np.uint8), 2)[1] for own in flags]
        else:
            if self.confidence or self.threshold is not None:
                likelihood = 1 / (logits - best).exp_().sum(0, keepdim=True)
                indices = indices.masked_fill(likelihood[0] < (self.threshold or 0), count - 1)
            places = np.where(valid, indices.cpu().numpy(), count)
            self.classes.write(window, np.array([*legend.ids, legend.nodata], legend.dtype)[places][None])
            self.pixels += np.bincount(places.ravel(), minlength=count + 1)[:count]
            self.hectares += self.areas.by_class(window, places, count + 1)[:count]
        if self.confidence:
            self.confidence.write(
                window, np.where(valid, (100 * likelihood).round().cpu().numpy(), 255).astype(np.uint8)
            )


def _check_reading(scene: Scene, trained: dict[str, Any]) -> None:
    """Where the training files had to be explained, one that is as silent is not guessed at."""
    dataset = scene.rasters[0].dataset
    is_unnamed = len(scene.rasters) == 1 and not (
        scene.options.bands or any(map(find_band, filter(None, dataset.descriptions)))
    )
    told = [find_band(name) for name in trained.get("bands", ())]
    needed = []
    if (
        is_unnamed
        and len(told) == dataset.count
        and any(told[own.index - 1] != band for band, own in scene.layers.items())
    ):
        needed.append(f"--bands {','.join(trained['bands'])}")
    if scene.encoding.source == GUESSED:
        guessed = {"scale": scene.encoding.scales[0], "offset": 0}
        needed += [f"--{key} {trained[key]:g}" for key, value in guessed.items() if trained.get(key, value) != value]
    if needed:
        raise InputError(
            f"the model's training files were read with {' '.join(needed)}, and {scene.name} does not say whether it "
            "is like them. Give the same, or this file's own values"
        )


def _check_scenes(scenes: list[Scene], urls: dict[str, str], card: ModelCard, options: MapOptions) -> None:
    grid = scenes[0].grid
    for scene in scenes:
        if options.max_pixels and scene.grid.width * scene.grid.height > options.max_pixels:
            raise LimitError(
                f"{scene.name} is {scene.grid.width} x {scene.grid.height} pixels, "
                f"and the limit is {options.max_pixels:,}"
            )
        scene.grid.check_placement(scene.name)
        card.input_for(scene.bands, scene.units, scene.name)
        _check_reading(scene, card.provenance.get("reading", {}))
        if any(
            storage.resolved(raster.url) == storage.resolved(url) for raster in scene.rasters for url in urls.values()
        ):
            raise InputError(f"an output would replace one of the files of {scene.name}")
    if len(scenes) > 1:
        check_pair(*scenes)
    if urls["map"].lower().endswith(".png") and (grid.is_placed or card.multilabel):
        raise InputError(
            f"a PNG cannot hold this map's {'classes' if card.multilabel else 'coordinates'}. End it in .tif, "
            "and use --preview for a picture"
        )
    if "stac" in urls and not grid.is_on_earth:
        raise InputError(f"{scenes[0].name} has no place on Earth, so it can have no STAC item")
    if "cost_maps" in urls and card.kind != "cafe":
        raise InputError("--cost-maps is for CAFe-DINO")


def map_scene(
    model: Bundle | storage.Location,
    source: storage.Location,
    destination: storage.Location,
    options: MapOptions | None = None,
    *,
    after: storage.Location | None = None,
    extras: Extras | None = None,
    overwrite: bool = False,
    advance: Advance | None = None,
    forward: Forward | None = None,
) -> MapResult:
    """Map one scene onto its own grid. forward stands in for the model where a server batches its tiles."""
    options = options or MapOptions()
    urls = check_outputs({"map": destination, **asdict(extras or Extras())}, [source, after], overwrite)
    bundle = as_bundle(model)
    card, prompts = bundle.card, options.prompts_for(bundle.card.kind, after is not None)
    with gdal_environment(), ExitStack() as stack:
        dates = ((source, options.reading), (after, options.reading.for_later_date()))
        scenes = [stack.enter_context(open_scene(location, reading)) for location, reading in dates if location]
        _check_scenes(scenes, urls, card, options)
        scene, grid, legend = scenes[0], scenes[0].grid, _legend(card, prompts, options.threshold)
        zoom = zoom_for(card, scene, options)
        predictor = Predictor(
            forward or bind(bundle, prompts),
            card.input_for(scene.bands, scene.units, scene.name),
            device_of(bundle.model),
            model_tile=card.tile,
            tile=max(1, round(card.tile * zoom)),
            channels=len(prompts.names if prompts else card.classes),
            blends=card.kind != "classify",
        )
        has_sidecar = not legend.multilabel and not urls["map"].lower().endswith(".png")
        paths = stack.enter_context(staged(urls | ({"names": urls["map"] + ".aux.xml"} if has_sidecar else {})))
        record = provenance(card, scenes, options, zoom)
        writer = stack.enter_context(
            closing(_ClassWriter(paths, grid, legend, options.threshold, {PROVENANCE_TAG: json.dumps(record)}))
        )
        sweep(scenes, predictor, options, writer, advance)
        if after and not writer.pixels.any() and not legend.multilabel:
            raise InputError(
                f"{scene.name} and {scenes[1].name} have no data in common. Do they cover the same ground?"
            )
        raster = writer.classes.finish("nearest")
        notes = resampling_notes(card, scene, options, zoom)
        result = MapResult(
            urls, legend, writer.pixels.tolist(), writer.hectares.tolist() if writer.areas.known else None, notes
        )
        if has_sidecar:
            paths["names"].write_bytes(legend.category_names())
        if writer.confidence:
            writer.confidence.finish("average")
        if "vectors" in paths:
            from deo_ray.mapping.vectors import is_traced, write_vectors

            write_vectors(writer.classes.draft, grid, legend, paths["vectors"])
            notes += [f"the class {name!r} is left out of the vectors" for name in legend.names if not is_traced(name)]
        if "preview" in paths:
            paths["preview"].write_bytes(
                png_bytes(previews.preview(scenes, raster, legend, result.pixels, result.hectares))
            )
        if "cost_maps" in paths and prompts:
            paths["cost_maps"].write_bytes(png_bytes(previews.cost_maps(bundle, prompts, scene, predictor)))
        if "stac" in paths:
            from deo_ray.mapping.stac import stac_item

            item = stac_item(
                urls["stac"], {kind: url for kind, url in urls.items() if kind != "stac"}, grid, legend, record
            )
            paths["stac"].write_text(json.dumps(item, indent=1))
    return result
