"""Where a raster's pixels lie on the ground."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.transform import from_gcps
from rasterio.windows import Window

from deo_ray.errors import InputError


@lru_cache(maxsize=64)
def transformer(source_wkt: str, target: str) -> Any:
    from pyproj import Transformer

    return Transformer.from_crs(source_wkt, target, always_xy=True)


@lru_cache(maxsize=64)
def _on_earth(wkt: str) -> bool:
    from pyproj import CRS as Projection

    ellipsoid = Projection(wkt).ellipsoid
    return ellipsoid is not None and abs(ellipsoid.semi_major_metre / 6_378_137 - 1) < 0.01


def geocentric(longitude: np.ndarray, latitude: np.ndarray) -> np.ndarray:
    """Metres from the Earth's centre, (..., 3), where distances hold across poles and the antimeridian."""
    return np.stack(transformer("EPSG:4979", "EPSG:4978").transform(longitude, latitude, 0 * latitude), axis=-1)


@dataclass(frozen=True)
class Grid:
    width: int
    height: int
    transform: Affine = field(default_factory=Affine.identity)
    crs: CRS | None = None
    gcps: tuple[Any, ...] = ()  # ground control points, in crs, where there is no transform

    @property
    def whole(self) -> Window:
        return Window(0, 0, self.width, self.height)

    @property
    def is_placed(self) -> bool:
        return self.crs is not None and not self.placement.is_identity

    @cached_property
    def is_on_earth(self) -> bool:
        return self.is_placed and _on_earth(self.crs.wkt)  # type: ignore[union-attr]

    @cached_property
    def placement(self) -> Affine:
        """The transform, or the best affine fit to the control points."""
        return from_gcps(self.gcps) if self.gcps else self.transform

    def profile(self) -> dict[str, Any]:
        """Keywords for rasterio.open."""
        placed = (
            {"gcps": self.gcps} if self.gcps else {} if self.transform.is_identity else {"transform": self.transform}
        )
        return {"width": self.width, "height": self.height, "crs": self.crs, **placed}

    def coarser(self, factor: float, width: int, height: int) -> "Grid":
        """A grid with the same origin and cells of factor x factor pixels."""
        gcps = tuple(type(p)(p.row / factor, p.col / factor, p.x, p.y, p.z) for p in self.gcps)
        transform = self.transform if gcps else self.transform @ Affine.scale(factor)
        return replace(self, width=width, height=height, transform=transform, gcps=gcps)

    def blocks(self, height: int, width: int) -> Iterator[Window]:
        for top in range(0, self.height, height):
            for left in range(0, self.width, width):
                yield Window(left, top, min(width, self.width - left), min(height, self.height - top))

    def lonlat(self, columns: Any, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        assert self.crs is not None
        x, y = self.placement @ (np.asarray(columns, float), np.asarray(rows, float))
        longitude, latitude = transformer(self.crs.wkt, "EPSG:4326").transform(x, y)
        return np.asarray(longitude), np.asarray(latitude)

    def ground_areas(self, columns: Any, rows: Any) -> np.ndarray:
        """Square metres on the ellipsoid of the pixels centred at these places; NaN off the Earth."""
        columns, rows = np.broadcast_arrays(np.asarray(columns, float), np.asarray(rows, float))
        steps = np.array([[-0.05, 0.05, 0, 0], [0, 0, -0.05, 0.05]])
        points = geocentric(*self.lonlat(columns[..., None] + steps[0], rows[..., None] + steps[1]))
        with np.errstate(invalid="ignore"):
            across, down = points[..., 1, :] - points[..., 0, :], points[..., 3, :] - points[..., 2, :]
            return 100 * np.linalg.norm(np.cross(across, down), axis=-1)

    @cached_property
    def resolution(self) -> float | None:
        """Metres a pixel on the ground at the centre, to three figures."""
        side = float(np.sqrt(self.ground_areas(self.width / 2, self.height / 2))) if self.is_on_earth else np.nan
        return float(f"{side:.3g}") if side > 0 else None

    def check_placement(self, name: str) -> None:
        """Refuse coordinates that would put a map in the wrong place. A plain picture has none, and passes."""
        if self.crs is None and not self.placement.is_identity:
            raise InputError(f"{name} has map coordinates but no CRS. Give it with --crs, for example --crs EPSG:32633")
        if not self.is_on_earth:
            return
        assert self.crs is not None
        x, y = self.placement @ (np.array([0.5, self.width - 0.5]), np.array([0.5, self.height - 0.5]))
        off_the_globe = self.crs.is_geographic and (np.abs(y).max() > 90.001 or np.abs(x).max() > 360.001)
        if off_the_globe or (self.resolution or 0) < 1e-3:
            raise InputError(
                f"{name} has coordinates ({x[0]:.6g}, {y[0]:.6g}) and pixels of {abs(self.placement.a):.3g} units, "
                f"which cannot be right in {self.crs.to_string()[:40]}. Give the true CRS with --crs"
            )
