"""One scene to a georeferenced raster of a backbone's features."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
from rasterio.windows import Window
from torch import Tensor

from deo_ray import storage
from deo_ray.console import Advance
from deo_ray.errors import InputError
from deo_ray.imagery.opening import open_scene
from deo_ray.mapping.cog import CogWriter
from deo_ray.mapping.engine import output_size, sweep
from deo_ray.mapping.maps import PROVENANCE_TAG, as_bundle, provenance, resampling_notes
from deo_ray.mapping.options import MapOptions
from deo_ray.mapping.outputs import check_outputs, staged
from deo_ray.mapping.predictor import Predictor, device_of, infer, zoom_for
from deo_ray.models.bundle import Bundle


def embed_scene(
    model: Bundle | storage.Location,
    source: storage.Location,
    destination: storage.Location,
    options: MapOptions | None = None,
    *,
    overwrite: bool = False,
    advance: Advance | None = None,
) -> list[str]:
    """One float32 band for each feature of the last stage, and a cell for each of its tokens.

    Gives notes for the user.
    """
    options, urls = options or MapOptions(), check_outputs({"embedding": destination}, [source], overwrite)
    bundle = as_bundle(model)
    if bundle.card.kind == "cafe":
        raise InputError("embed takes a DEO backbone or a head trained on one, not CAFe-DINO")
    backbone = getattr(bundle.model, "backbone", bundle.model)
    with open_scene(source, options.reading) as scene, staged(urls) as paths:
        scene.grid.check_placement(scene.name)
        cells, zoom = max(1, bundle.card.tile // backbone.stride), zoom_for(bundle.card, scene, options)
        card, cell = replace(bundle.card, tile=cells * backbone.stride), max(1, round(backbone.stride * zoom))
        profile, channels = card.input_for(scene.bands, scene.units, scene.name), backbone.widths[-1]
        predictor = Predictor(
            lambda inputs: infer(backbone.dense, inputs), profile, device_of(backbone), card.tile, cells, channels, cell
        )
        tags = {PROVENANCE_TAG: json.dumps(provenance(card, [scene], options, zoom))}
        grid, names = scene.grid.coarser(cell, *output_size(scene, cell)), [f"feature {n}" for n in range(channels)]
        with closing(CogWriter(paths["embedding"], grid, "float32", np.nan, names, tags)) as writer:

            def write(window: Window, features: Tensor, valid: np.ndarray) -> None:
                writer.write(window, np.where(valid, features.cpu().numpy(), np.float32("nan")))

            sweep([scene], predictor, options, write, advance)
            writer.finish("nearest")
        return resampling_notes(card, scene, options, zoom)
