"""Made-up scenes for the demo: four kinds of ground with plausible spectra and their own textures."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import from_origin
from scipy.ndimage import gaussian_filter

from deo_ray import storage
from deo_ray.bands import MULTISPECTRAL

# Counts in the order of MULTISPECTRAL, then the texture's grain in pixels and its strength.
GROUND = {
    "water": ((350, 600, 750, 320, 280, 260, 230, 210, 90, 60), 6.0, 0.04),
    "forest": ((400, 680, 560, 850, 2200, 2700, 2700, 3000, 1300, 560), 1.0, 0.18),
    "cropland": ((950, 1150, 850, 1400, 2300, 2700, 2700, 2950, 2200, 1350), 5.0, 0.14),
    "built-up": ((1300, 1150, 1000, 1600, 1900, 2100, 2100, 2200, 2200, 1900), 0.7, 0.3),
}
CLASSES = tuple(GROUND)


def synthetic_scene(seed: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Ten bands of counts (10, size, size) and each pixel's class."""
    random = np.random.default_rng(seed)

    def field(grain: float) -> np.ndarray:
        values = gaussian_filter(random.standard_normal((size, size)), min(grain, size / 8), mode="wrap")
        return (values - values.mean()) / values.std()

    classes = np.stack([field(36) + 0.08 * field(5) for _ in GROUND]).argmax(0)
    image = np.zeros((len(MULTISPECTRAL), size, size))
    for index, (spectrum, grain, strength) in enumerate(GROUND.values()):
        image += (classes == index) * np.array(spectrum)[:, None, None] * (1 + strength * field(grain))
    image = image * (1 + 0.08 * field(60)) + random.normal(0, 25, image.shape)
    return image.clip(1, 10_000).astype(np.uint16), classes.astype(np.uint8)


def write_synthetic_scenes(folder: Path, numbers: Iterable[int], size: int = 512) -> None:
    """folder/scenes and folder/masks, in the open Atlantic so that nobody takes them for a real place."""
    for number in numbers:
        image, classes = synthetic_scene(number, size)
        place = {"crs": "EPSG:32625", "transform": from_origin(400_000 + 10 * size * number, 3_300_000, 10, 10)}
        for kind, values in (("scenes", image), ("masks", classes[None])):
            url = str(folder / kind / f"synthetic_{number}.tif")
            shape = {"width": size, "height": size, "count": len(values), "dtype": values.dtype}
            if not storage.exists(url):
                with storage.writing(url) as path, rasterio.open(path, "w", "GTiff", **shape, **place) as file:
                    file.write(values)
                    file.descriptions = MULTISPECTRAL if kind == "scenes" else ("class",)
