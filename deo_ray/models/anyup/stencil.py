"""Which cells of the coarse grid each pixel sees, and with what weights.

Pixels are grouped into tiles that see nearly the same cells, so local attention is a batch of small dense products.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from deo_ray.models.anyup.chunks import in_chunks

LONGEST_TILE = 8


def _axis(pixels: int, cells: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Along one axis: the cells that each tile reads (tiles, span), and which its pixels see (tiles, span, tile)."""
    tile = max(size for size in range(1, LONGEST_TILE + 1) if (pixels // cells) % size == 0)
    # A pixel sees a tenth of the image on either side. Integers keep the rounding the same on every device.
    centre = 5 * (2 * torch.arange(pixels).view(-1, 1, tile) + 1)
    first = ((centre - pixels) * cells // (10 * pixels)).clamp(min=0)
    stop = (-(-(centre + pixels) * cells // (10 * pixels))).clamp(max=cells)
    span = int((stop[..., -1] - first[..., 0]).max())
    read = first[..., 0].clamp(max=cells - span) + torch.arange(span)
    seen = (first <= read[..., None]) & (read[..., None] < stop)
    return read.to(device), seen.to(device)


class Tiling:
    """The tiles of an image whose sides are whole multiples of the grid's."""

    def __init__(self, size: tuple[int, int], grid: tuple[int, int], device: torch.device) -> None:
        rows, rows_seen = _axis(size[0], grid[0], device)
        columns, columns_seen = _axis(size[1], grid[1], device)
        self.shape = (len(rows), len(columns))
        self.tile = (rows_seen.shape[-1], columns_seen.shape[-1])
        # (tile rows, tile columns, span): positions in the flattened grid
        self.cells = (rows[:, None, :, None] * grid[1] + columns[None, :, None, :]).flatten(2)
        # (tile rows, tile columns, span, pixels of a tile)
        seen = rows_seen[:, None, :, None, :, None] & columns_seen[None, :, None, :, None, :]
        self.unseen = ~seen.flatten(4).flatten(2, 3)

    def split(self, band: Tensor) -> Tensor:
        """(B, rows, W, C) to (B, tile rows, tile columns, pixels of a tile, C)."""
        return band.unflatten(2, (-1, self.tile[1])).unflatten(1, (-1, self.tile[0])).transpose(2, 3).flatten(3, 4)

    def join(self, tiles: Tensor) -> Tensor:
        """(B * tiles, pixels of a tile, C) to (B, C, H, W)."""
        tiles = tiles.reshape(-1, *self.shape, *self.tile, tiles.shape[-1])
        return tiles.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)


@dataclass
class Stencil:
    """Upsampling weights: (B, tile rows, tile columns, span, pixels of a tile), summing to one over the span."""

    tiling: Tiling
    weights: Tensor

    def upsample(self, values: Tensor, then: Callable[[Tensor], Tensor] | None = None, whole: bool = False) -> Tensor:
        """(B, h, w, C) to (B, C, H, W).

        `then` maps pixels (..., C) to (..., C') a few tiles at a time, so that C channels never exist at full size.
        With `whole` it gets every pixel in one call.
        """
        batch, height, width, channels = values.shape
        image_starts = torch.arange(batch, device=values.device).view(-1, 1, 1, 1) * height * width
        cells = (self.tiling.cells + image_starts).flatten(0, 2)
        weights = self.weights.flatten(0, 2).mT
        values = values.reshape(-1, channels)

        def fill(tiles: slice) -> Tensor:
            pixels = weights[tiles].to(values.dtype) @ gather(values, 0, cells[tiles])
            return then(pixels) if then else pixels

        tiles = fill(slice(None)) if whole else in_chunks(fill, len(cells), weights.shape[1] * channels, values)
        return self.tiling.join(tiles)


def gather(source: Tensor, dim: int, index: Tensor) -> Tensor:
    """Index one axis with an array of any shape. Faster than brackets, above all in the backward pass."""
    return source.index_select(dim, index.flatten()).unflatten(dim, index.shape)
