"""The one mapping engine: windowed reads, overlapping tiles, and finished blocks handed to a writer.

Tiles lie on one grid for the whole scene. The scene is taken in vertical stripes, top to bottom, holding one row of
tiles at a time, so memory does not grow with the scene. Tiles on a stripe's border are run for both its stripes.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from rasterio.windows import Window
from torch import Tensor

from deo_ray.console import Advance
from deo_ray.errors import LimitError
from deo_ray.imagery.scene import Scene
from deo_ray.mapping.options import MapOptions
from deo_ray.mapping.predictor import Predictor
from deo_ray.mapping.tiles import Axis, plan_axis

STRIPE_BYTES = 128 * 2**20
# Takes a window of output cells, their blended scores (channels, h, w), and which of them hold data.
Sink = Callable[[Window, Tensor, np.ndarray], None]


@dataclass(frozen=True)
class _Row:
    """One row of tiles in one stripe."""

    left: int
    right: int
    index: int
    columns: range


def output_size(scene: Scene, cell: int) -> tuple[int, int]:
    return -(-scene.grid.width // cell), -(-scene.grid.height // cell)


class _Sweep:
    def __init__(self, scenes: list[Scene], predictor: Predictor, options: MapOptions) -> None:
        self.scenes, self.predictor, tile = scenes, predictor, predictor.tile
        self.bands = predictor.profile.stored_bands(scenes[0].bands)
        overlap = round(tile * options.overlap) if predictor.blends else 0
        self.across, self.down = (
            plan_axis(side, tile, overlap, predictor.blends) for side in output_size(scenes[0], predictor.cell)
        )
        pixels = len(self.across.starts) * len(self.down.starts) * (predictor.model_tile * (1 - options.overlap)) ** 2
        if options.max_pixels and pixels > options.max_pixels:
            raise LimitError(
                f"at the model's resolution this is {pixels:,.0f} pixels, and the limit is {options.max_pixels:,}"
            )
        column_bytes = tile * (4 * predictor.channels + 40 * predictor.cell**2)
        widest = min(max(1, options.block // predictor.cell), max(4 * tile, STRIPE_BYTES // column_bytes))
        stripe = -(-self.across.length // -(-self.across.length // widest))
        self.rows = [
            _Row(left, right := min(left + stripe, self.across.length), index, self.across.touching(left, right))
            for left in range(0, self.across.length, stripe)
            for index in range(len(self.down.starts))
        ]

    def read(self, row: _Row) -> tuple[list[np.ndarray], np.ndarray]:
        """The pixels under a row's tiles, padded with nodata where the scene ends."""
        grid, cell, tile = self.scenes[0].grid, self.predictor.cell, self.predictor.tile
        first, last = self.across.starts[[row.columns[0], row.columns[-1]]]
        left, top, width, height = (
            int(cell * n) for n in (first, self.down.starts[row.index], last + tile - first, tile)
        )
        window = Window(left, top, min(width, grid.width - left), min(height, grid.height - top))
        read = [scene.read(window, self.bands, grid) for scene in self.scenes]
        images, valid = [pixels.values for pixels in read], np.logical_and.reduce([pixels.valid for pixels in read])
        padding = ((0, height - window.height), (0, width - window.width))
        return (
            ([np.pad(i, ((0, 0), *padding)) for i in images], np.pad(valid, padding))
            if np.any(padding)
            else (images, valid)
        )

    def add_tiles(self, row: _Row, images: list[np.ndarray], valid: np.ndarray, total: Tensor) -> None:
        predictor, starts = self.predictor, self.across.starts

        def cut(values: np.ndarray, column: int) -> np.ndarray:
            left = (starts[column] - starts[row.columns[0]]) * predictor.cell
            return values[..., left : left + predictor.tile * predictor.cell]

        def weights(axis: Axis, index: int) -> Tensor:
            return torch.from_numpy(axis.weights[index]).to(total.device, non_blocking=True)

        columns, down = (
            [column for column in row.columns if cut(valid, column).any()],
            weights(self.down, row.index)[:, None],
        )
        for first in range(0, len(columns), predictor.batch_size):
            batch = columns[first : first + predictor.batch_size]
            *tiles, mask = (np.stack([cut(values, column) for column in batch]) for values in (*images, valid))
            for column, scores in zip(batch, predictor(tiles, mask, self.bands, self.scenes[0].units), strict=True):
                start = int(starts[column])
                left, right = max(row.left, start), min(row.right, start + predictor.tile)
                inside = slice(left - start, right - start)
                total[..., left - row.left : right - row.left] += scores[..., inside] * (
                    down * weights(self.across, column)[inside]
                )

    def finished(self, row: _Row, valid: np.ndarray) -> tuple[Window, np.ndarray]:
        """The cells that no later row of tiles reaches, and which of them hold data."""
        top, cell = int(self.down.starts[row.index]), self.predictor.cell
        bottom = int(self.down.starts[row.index + 1]) if row.index + 1 < len(self.down.starts) else self.down.length
        cells = np.asarray(valid.reshape(self.predictor.tile, cell, -1, cell).any((1, 3))) if cell > 1 else valid
        left = row.left - self.across.starts[row.columns[0]]
        return Window(row.left, top, row.right - row.left, bottom - top), cells[
            : bottom - top, left : left + row.right - row.left
        ]


def sweep(
    scenes: list[Scene], predictor: Predictor, options: MapOptions, sink: Sink, advance: Advance | None = None
) -> None:
    """Run the model over a scene, or a pair. Reading, and on a GPU writing, go on beside it in a second thread."""
    plan = _Sweep(scenes, predictor, options)
    with ThreadPoolExecutor(1) as files:
        reading, writing = files.submit(plan.read, plan.rows[0]), list[Future[Any]]()
        for number, row in enumerate(plan.rows, 1):
            images, valid = reading.result()
            if number < len(plan.rows):
                reading = files.submit(plan.read, plan.rows[number])
            if row.index == 0:
                total = torch.zeros(predictor.channels, predictor.tile, row.right - row.left, device=predictor.device)
            plan.add_tiles(row, images, valid, total)
            window, cells = plan.finished(row, valid)
            while writing:
                writing.pop().result()
            if total.is_cpu:  # torch in a second thread starts a second team of threads, which slows the model's
                sink(window, total[:, : window.height], cells)
            else:
                writing.append(files.submit(sink, window, total[:, : window.height], cells))
            total = torch.nn.functional.pad(total[:, window.height :], (0, 0, 0, window.height))
            if advance:
                advance(number, len(plan.rows))
        while writing:
            writing.pop().result()
