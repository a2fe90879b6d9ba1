"""Scenes and models of any size to measure with."""

from pathlib import Path

import numpy as np
import rasterio

from deo_ray.bands import MULTISPECTRAL
from deo_ray.data.synthetic import synthetic_scene
from deo_ray.imagery.grid import Grid
from tests.helpers import UTM

BLOCK = 512


def write_scene(path: Path, side: int, filled: float = 1.0) -> Path:
    """A tiled, deflated ten-band scene. Only this share of its blocks hold data, in diagonal stripes."""
    block = synthetic_scene(0, BLOCK)[0]
    layout = {
        "tiled": True,
        "blockxsize": BLOCK,
        "blockysize": BLOCK,
        "compress": "deflate",
        "zlevel": 1,
        "predictor": 2,
    }
    with rasterio.open(
        path,
        "w",
        "GTiff",
        side,
        side,
        10,
        dtype="uint16",
        nodata=0,
        sparse_ok=True,
        bigtiff="yes",
        num_threads=2,
        **layout,
        **UTM,
    ) as file:
        file.descriptions = MULTISPECTRAL
        for window in Grid(side, side).blocks(BLOCK, BLOCK):
            if (window.row_off + window.col_off) // (4 * BLOCK) % round(1 / filled) == 0:
                file.write(np.roll(block, window.row_off // 7, 1)[:, : window.height, : window.width], window=window)
    return path
