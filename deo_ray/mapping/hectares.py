"""The ground area of a map's pixels."""

import numpy as np
from rasterio.windows import Window

from deo_ray.imagery.grid import Grid

SQUARE_METRES = 10_000
TRUE_TO_SCALE = 0.005
LATTICE = 9


class Hectares:
    """A projection that is true to scale, such as UTM, is measured as a GIS would; any other on the ellipsoid."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.constant = grid, None
        if grid.crs is not None and grid.is_placed and grid.crs.is_projected:
            self.constant = abs(grid.placement.determinant) * grid.crs.linear_units_factor[1] ** 2 / SQUARE_METRES
            if grid.is_on_earth:
                true = grid.ground_areas(*np.meshgrid(np.linspace(0, grid.width, 3), np.linspace(0, grid.height, 3)))
                self.constant = (
                    self.constant if np.allclose(true / SQUARE_METRES, self.constant, TRUE_TO_SCALE, 0) else None
                )
        self.known = self.constant is not None or grid.is_on_earth

    def of_pixels(self, window: Window) -> np.ndarray:
        """(h, w). Exact on each row at a few columns, and linear between them."""
        columns = np.linspace(0.5, window.width - 0.5, min(LATTICE, window.width))
        exact = self.grid.ground_areas(
            window.col_off + columns, window.row_off + 0.5 + np.arange(window.height)[:, None]
        )
        between = np.stack([np.interp(np.arange(window.width) + 0.5, columns, unit) for unit in np.eye(len(columns))])
        return np.nan_to_num(exact) @ between / SQUARE_METRES

    def by_class(self, window: Window, indices: np.ndarray, length: int) -> np.ndarray:
        if self.constant is not None or not self.known:
            return np.bincount(indices.ravel(), minlength=length) * (self.constant or 0.0)
        return np.bincount(indices.ravel(), self.of_pixels(window).ravel(), minlength=length)
