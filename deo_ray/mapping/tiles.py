"""Where tiles lie along one axis of a scene, and how much each counts where they overlap."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Axis:
    length: int
    tile: int
    starts: np.ndarray
    weights: np.ndarray  # (tiles, tile); at each place they sum to one

    def touching(self, start: int, stop: int) -> range:
        """The tiles that cover any of [start, stop)."""
        return range(np.searchsorted(self.starts + self.tile, start, "right"), np.searchsorted(self.starts, stop))


def plan_axis(length: int, tile: int, overlap: int, blend: bool = True) -> Axis:
    """The last tile ends at the edge, so only a scene smaller than a tile is padded.

    Without blending each place belongs to the first tile that covers it.
    """
    stride = max(1, tile - overlap)
    starts = np.array(sorted({*range(0, length - tile, stride), max(0, length - tile)}))
    places = starts[:, None] + np.arange(tile)
    if blend:
        from_border = np.minimum(np.arange(tile), np.arange(tile)[::-1]) + 0.5
        weights = np.broadcast_to(np.minimum(1, from_border / max(1, overlap)), places.shape)
    else:
        weights = (places >= np.r_[0, starts[:-1] + tile][:, None]).astype(float)
    totals = np.bincount(places.ravel(), weights.ravel())
    return Axis(length, tile, starts, (weights / totals[places]).astype(np.float32))
