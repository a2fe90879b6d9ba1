"""Pictures of a finished map."""

from pathlib import Path

import numpy as np
import rasterio
from PIL import Image
from rasterio.windows import Window

from deo_ray.classes import Prompts
from deo_ray.imagery import pictures
from deo_ray.imagery.grid import Grid
from deo_ray.imagery.raster import gdal_environment
from deo_ray.imagery.scene import Scene
from deo_ray.mapping.legend import Legend
from deo_ray.mapping.predictor import Predictor, infer
from deo_ray.models.bundle import Bundle
from deo_ray.models.inference import encode_prompts, in_prompt_order

MOST_IN_LEGEND, MOST_COST_MAPS = 40, 32


def map_picture(raster: Path, legend: Legend, side: int = pictures.PREVIEW_SIDE) -> Image.Image:
    with gdal_environment(), rasterio.open(raster) as file:
        width, height = pictures.thumbnail_size(Grid(file.width, file.height), side)
        return pictures.class_picture(legend.indices(file.read(out_shape=(file.count, height, width))), legend.colours)


def preview(
    scenes: list[Scene], raster: Path, legend: Legend, pixels: list[int], hectares: list[float] | None
) -> Image.Image:
    grid = scenes[0].grid
    width, height = pictures.thumbnail_size(grid)
    panels = [("scene" if len(scenes) == 1 else "before", pictures.scene_picture(scenes[0]))]
    if len(scenes) > 1:
        panels.append(("after", pictures.scene_picture(scenes[1], on=grid.coarser(grid.width / width, width, height))))
    commonest = sorted(np.argsort(pixels)[::-1][:MOST_IN_LEGEND])
    amounts = [f"{area:,.2f} ha" for area in hectares] if hectares else [f"{count:,} px" for count in pixels]
    entries = [(f"{legend.names[index]}: {amounts[index]}", legend.colours[index]) for index in commonest]
    return pictures.sheet([[*panels, ("map", map_picture(raster, legend))]], entries, least=384)


def cost_maps(bundle: Bundle, prompts: Prompts, scene: Scene, predictor: Predictor) -> Image.Image:
    """Each class's cost before and after aggregation, on the tile at the scene's centre."""
    grid, tile = scene.grid, predictor.tile
    width, height = min(tile, grid.width), min(tile, grid.height)
    pixels = scene.read(
        Window((grid.width - width) // 2, (grid.height - height) // 2, width, height),
        predictor.profile.stored_bands(scene.bands),
    )
    padding = ((0, tile - height), (0, tile - width))
    pixels.values, pixels.valid = np.pad(pixels.values, ((0, 0), *padding)), np.pad(pixels.valid, padding)
    inputs = predictor.inputs([pixels.values[None]], pixels.valid[None], pixels.bands, pixels.units)
    before = in_prompt_order(
        infer(bundle.model.cost_maps, [inputs[0], encode_prompts(bundle.model, prompts)]), prompts
    )[0]
    after = predictor.forward(inputs)[0]
    scaled = (before - before.amin((1, 2), keepdim=True)) / (
        before.amax((1, 2), keepdim=True) - before.amin((1, 2), keepdim=True) + 1e-9
    )
    colours, rows = pictures.class_colours(prompts.names), []
    for stage, heat, scores in (("raw", scaled, before), ("aggregated", after.softmax(0), after)):
        maps = [
            (f"{name} ({stage})", pictures.heat_picture(own.cpu().numpy()))
            for name, own in zip(prompts.names[:MOST_COST_MAPS], heat, strict=False)
        ]
        rows.append(
            [
                ("scene", pictures.true_colour(pixels)),
                *maps,
                ("prediction", pictures.class_picture(scores.argmax(0).cpu().numpy(), colours)),
            ]
        )
    return pictures.sheet(rows, list(zip(prompts.names[:MOST_COST_MAPS], colours, strict=False)), least=224)
