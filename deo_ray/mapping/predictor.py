"""From a batch of tiles, as counts on the scene's grid, to scores on that grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deo_ray.bands import Units
from deo_ray.classes import Prompts
from deo_ray.errors import InputError, LimitError
from deo_ray.imagery.scene import Scene
from deo_ray.mapping.options import MapOptions
from deo_ray.models.bundle import Bundle
from deo_ray.models.card import InputProfile, ModelCard
from deo_ray.models.inference import encode_prompts, in_prompt_order

Forward = Callable[[Sequence[Tensor]], Tensor]  # normalised images, one or a pair, to scores
SAME_RESOLUTION = 1.2  # a ratio within this is not worth resampling
MAX_SCENE_TILE, MAX_UPSAMPLING = 4096, 1000
BATCH_BYTES = 256 * 2**20


def device_of(model: torch.nn.Module) -> torch.device:
    return next(model.parameters()).device


def batch_pixels(device: torch.device) -> int:
    return (4 if device.type == "cpu" else 64) * 256**2


def infer(run: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    with torch.inference_mode():
        return run(*inputs).float()


def bind(bundle: Bundle, prompts: Prompts | None) -> Forward:
    if prompts is None:
        return lambda inputs: infer(bundle.model, inputs)
    text = encode_prompts(bundle.model, prompts)
    return lambda inputs: in_prompt_order(infer(bundle.model, [inputs[0], text]), prompts)


def zoom_for(card: ModelCard, scene: Scene, options: MapOptions) -> float:
    """Scene pixels to one of the model's."""
    wanted, own = options.resolution or card.resolution, scene.grid.resolution
    if options.resolution and not own:
        raise InputError(f"{scene.name} has no georeferencing, so it cannot be resampled to {wanted:g} m")
    if not (options.resample and wanted and own) or 1 / SAME_RESOLUTION < wanted / own < SAME_RESOLUTION:
        return 1
    if card.tile * wanted / own > MAX_SCENE_TILE or own / wanted > MAX_UPSAMPLING:
        raise LimitError(
            f"{scene.name} has pixels of {own:g} m, too far from the model's {wanted:g} m to resample. "
            "Use a model for this resolution, or give --no-resample"
        )
    return wanted / own


@dataclass
class Predictor:
    forward: Forward
    profile: InputProfile
    device: torch.device
    model_tile: int  # pixels a side that the model takes
    tile: int  # output cells a side
    channels: int
    cell: int = 1  # scene pixels to an output cell
    blends: bool = True

    @property
    def batch_size(self) -> int:
        tile_bytes = 4 * (
            self.channels * max(self.tile, self.model_tile // self.cell) ** 2 + 10 * (self.tile * self.cell) ** 2
        )
        return max(1, min(batch_pixels(self.device) // self.model_tile**2, BATCH_BYTES // tile_bytes))

    def inputs(
        self, images: Sequence[np.ndarray], valid: np.ndarray, bands: Sequence[str], units: Units
    ) -> list[Tensor]:
        mask = torch.from_numpy(valid).to(self.device, non_blocking=True)
        counts = [torch.from_numpy(image).to(self.device, non_blocking=True) for image in images]
        return [_resized(self.profile.normalise(image, mask, bands, units), self.model_tile) for image in counts]

    def __call__(self, images: Sequence[np.ndarray], valid: np.ndarray, bands: Sequence[str], units: Units) -> Tensor:
        """images: each (tiles, bands, side, side). Gives (tiles, channels, tile, tile)."""
        scores = self.forward(self.inputs(images, valid, bands, units))
        return (
            scores[..., None, None].expand(-1, -1, self.tile, self.tile)
            if scores.ndim == 2
            else _resized(scores, self.tile)
        )


def _resized(x: Tensor, side: int) -> Tensor:
    return (
        x
        if x.shape[2:] == (side, side)
        else F.interpolate(x, (side, side), mode="bilinear", antialias=side < x.shape[2])
    )
