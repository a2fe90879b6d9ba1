"""Mapping with Swin-B and UPerNet beside the bare model and a plain baseline; and peak memory against scene size.

python -m benchmarks.mapping speed [--tiles 5]
python -m benchmarks.mapping memory [--sides 10980 34722] [--filled 1]
"""

import argparse
import copy
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
import torch
from rasterio.windows import Window
from torchvision.models.swin_transformer import SwinTransformerBlock

from benchmarks.plain_deo import PlainSegmenter
from benchmarks.scenes import write_scene
from benchmarks.timing import OUR_SIDES, against_best, compile_baseline, in_new_process, medians, seconds
from deo_ray.mapping.maps import map_scene
from deo_ray.mapping.options import Extras
from deo_ray.mapping.predictor import batch_pixels, infer
from deo_ray.mapping.tiles import plan_axis
from deo_ray.models import card
from deo_ray.models.bundle import best_device, open_bundle
from tests.helpers import random_bundle, read_raster

TILE = 256


def plain_map(model: torch.nn.Module, scene: Path, destination: Path) -> None:
    """The same tiles and blending, one tile at a time, into a whole-scene array."""
    with rasterio.open(scene) as file:
        axis, total = plan_axis(file.width, TILE, TILE // 4), torch.zeros(4, *file.shape)
        for top, down in zip(axis.starts, axis.weights, strict=True):
            for left, across in zip(axis.starts, axis.weights, strict=True):
                tile = torch.from_numpy(file.read(window=Window(left, top, TILE, TILE)).astype(np.float32))
                logits = infer(model, [card.MULTISPECTRAL.standardise(tile[None]).to(best_device())])[0].cpu()
                total[:, top : top + TILE, left : left + TILE] += logits * torch.from_numpy(np.outer(down, across))
        with rasterio.open(
            destination, "w", "COG", file.width, file.height, 1, file.crs, file.transform, "uint8"
        ) as output:
            output.write(total.argmax(0).byte().numpy(), 1)


def speed(folder: Path, tiles: int, repeats: int, compiles: bool) -> None:
    side, device = TILE + (tiles - 1) * TILE * 3 // 4, best_device()
    scene = write_scene(folder / "scene.tif", side)
    bundle = open_bundle(random_bundle(folder / "model", "segment", "swin_b", TILE, width=512), device)
    plain, x = PlainSegmenter(bundle.model).to(device).eval(), torch.randn(tiles**2, 10, TILE, TILE, device=device)
    works = {
        "bare model": lambda: [infer(bundle.model, [some]) for some in x.split(batch_pixels(device) // TILE**2)],
        "plain": lambda: plain_map(plain, scene, folder / "plain.tif"),
    }
    for name, wrap in OUR_SIDES.items():
        works[name] = wrap(lambda name=name: map_scene(bundle, scene, folder / f"{name}.tif", overwrite=True))
    compiled = copy.deepcopy(plain)
    if compiles:
        compile_baseline(compiled, SwinTransformerBlock, type(compiled.head))
        works["plain, compiled"] = lambda: plain_map(compiled, scene, folder / "compiled.tif")
    for model in (plain, compiled, bundle.model):
        infer(model, [x[:1].clone()])
    times = medians(works, repeats, warm_up=False)
    print(", ".join(f"{name} {side**2 / time:,.0f}" for name, time in times.items()), "pixels a second")
    same = (read_raster(folder / "plain.tif") == read_raster(folder / "ours.tif")).mean()
    print(f"{times['bare model'] / times['ours']:.0%} of the bare model; {same:.4%} of pixels equal")
    print(against_best(times))


def _map_seconds(model: str, scene: Path, vectors: bool) -> float:
    extras = Extras(vectors=str(scene.with_name("map.gpkg")) if vectors else None)
    return seconds(lambda: map_scene(model, scene, scene.with_name("map.tif"), extras=extras, overwrite=True))


def memory(folder: Path, sides: list[int], filled: list[float], vectors: bool) -> None:
    model = random_bundle(folder / "model", "segment", tile=TILE, width=64)
    for side, share in zip(sides, filled * len(sides), strict=False):
        scene = in_new_process(write_scene, folder / "scene.tif", side, share)[0]
        time, peak = in_new_process(_map_seconds, model, scene, vectors)
        print(f"{side:,} pixels a side, {share:.0%} filled: {time:.0f} s, peak memory {peak:.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--tiles", type=int, default=4, help="a side of the scene")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, default=True, help="a compiled baseline too"
    )
    parser.add_argument("--sides", type=int, nargs="+", default=[10_980, 34_722])
    parser.add_argument("--filled", type=float, nargs="+", default=[1.0], help="share of each scene that holds data")
    parser.add_argument("--vectors", action="store_true")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        if arguments.what == "speed":
            speed(Path(folder), arguments.tiles, arguments.repeats, arguments.compile)
        else:
            memory(Path(folder), arguments.sides, arguments.filled, arguments.vectors)


if __name__ == "__main__":
    main()
