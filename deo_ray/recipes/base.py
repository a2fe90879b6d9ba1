"""What the training loop gives a recipe, and what it asks of one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from deo_ray.bands import Units
from deo_ray.models.blank import blank_weights
from deo_ray.models.card import InputProfile, ModelCard
from deo_ray.models.linear import Network


@dataclass
class Batch:
    """Consecutive samples of one step's global batch, as the integers that the shards hold."""

    image: Tensor  # (batch, bands, H, W)
    valid: Tensor  # (batch, H, W)
    bands: tuple[str, ...]
    units: Units
    extent: np.ndarray  # (batch, 2): the height and width of each chip before padding
    keys: list[str] = field(default_factory=list)
    target: Tensor | None = None  # a class (batch,), flags (batch, classes) or a mask (batch, H, W)
    after: Tensor | None = None  # the later image of a change pair
    sharp: Tensor | None = None  # (some, 3, h, w): high-resolution photographs of the chips in sharp_rows
    sharp_rows: list[int] = field(default_factory=list)
    seed: int = 0
    step: int = 0
    first: int = 0  # the place of the first sample in the global batch
    total: int = 0  # the size of the global batch

    def __len__(self) -> int:
        return len(self.image)

    def _with_tensors(self, change: Any) -> "Batch":
        return replace(self, **{key: change(value) for key, value in vars(self).items() if isinstance(value, Tensor)})

    def to(self, device: torch.device) -> "Batch":
        return self._with_tensors(lambda value: value.to(device, non_blocking=True))

    def pin_memory(self) -> "Batch":
        return self._with_tensors(Tensor.pin_memory)

    def uniform(self, *shape: int, stream: int = 0) -> np.ndarray:
        """Random numbers (batch, *shape) that depend on a sample's place in the run, not on who holds it."""
        places = range(self.first, self.first + len(self))
        return np.stack(
            [np.random.default_rng([self.seed, self.step, stream, place]).random(shape) for place in places]
        )

    def model_inputs(self, profile: InputProfile) -> list[Tensor]:
        """The normalised image, or both images of a pair."""
        images = [self.image] if self.after is None else [self.image, self.after]
        return [profile.normalise(image, self.valid, self.bands, self.units) for image in images]


def on_device(values: np.ndarray, like: Tensor) -> Tensor:
    """Values drawn on the host, sent without waiting for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return (tensor.float() if tensor.is_floating_point() else tensor).to(like.device, non_blocking=True)


def full_precision(like: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)


def sum_over_ranks(values: Tensor) -> Tensor:
    if dist.is_initialized() and dist.get_world_size() > 1:
        values = values.clone()
        dist.all_reduce(values)
    return values


def twin(module: Network, build: Callable[[], Network]) -> Network:
    """A new module with the same weights. A deep copy would carry DeepSpeed's hooks and shards along."""
    with blank_weights():
        copy = build()
    copy.load_state_dict({key: value.clone() for key, value in module.state_dict().items()}, assign=True)
    return copy.to(next(module.parameters()).device).eval()


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@dataclass
class Untrained:
    """Networks that no optimiser touches. They are not submodules, so DeepSpeed neither shards nor casts them."""

    frozen: nn.Module | None = None
    averaged: nn.Module | None = None  # changes as the run goes, so checkpoints hold it

    def to(self, device: torch.device) -> None:
        for network in (self.frozen, self.averaged):
            if network is not None:
                network.to(device)


class Recipe(nn.Module):
    """Owns its networks, returns named losses, and exports a model."""

    untrained: Untrained
    needs_survey = False  # the loss has a statistic of the whole batch, so micro-batches take a first pass

    def forward(self, batch: Batch, survey: bool = False) -> dict[str, Tensor]:
        """Means over the batch, "loss" among them. A survey only gathers the whole batch's statistics."""
        raise NotImplementedError

    def after_update(self, progress: float) -> None:
        """Called after each applied step, with the parameters whole."""

    def diagnostics(self) -> dict[str, float]:
        """Figures of the last step that are worth a wait for the device. Every rank calls it."""
        return {}

    def export(self) -> tuple[nn.Module, ModelCard]:
        """The model as users get it, sharing no trained module with the recipe. Called with the parameters whole."""
        raise NotImplementedError

    def predictor(self, model: Any) -> Callable[[Batch], Tensor] | None:
        """A faster way than the usual one to the exported model's logits, where the recipe has one."""
        return None

    def hot_modules(self) -> list[nn.Module]:
        """The repeated modules that are worth compiling."""
        return []

    def compile_hot_modules(self, **options: Any) -> None:
        """Block by block: far quicker to compile than the whole network."""
        # One function serves every block, so it has a graph for each stage, shift, view size and number of kept rows.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 512
        # Recomputed activations must meet the graph that made them.
        torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
        for module in self.hot_modules():
            module.forward = torch.compile(module.forward, **options)
