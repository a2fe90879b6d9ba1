"""Scoring a bare backbone by how well its frozen features separate the labelled classes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from deo_ray.classes import UNLABELLED
from deo_ray.data.shards import Shards
from deo_ray.data.stream import in_order, own_share
from deo_ray.errors import InputError
from deo_ray.models.card import InputProfile, ModelCard
from deo_ray.recipes import probes

QUICK_PROBE_SAMPLES = 2000
Encoder = Callable[[Tensor], Tensor]  # images to one vector each


def check_labelled(shards: Shards) -> None:
    if shards.manifest.task not in ("classify", "segment") or shards.manifest.multilabel:
        raise InputError(f"a probe needs shards with one class an image, or with masks, and {shards.url} has neither")


@torch.no_grad()
def vectors(
    model: Encoder,
    profile: InputProfile,
    shards: Shards,
    rows: np.ndarray,
    device: torch.device,
    size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each sample's global vector and class, gathered from all ranks. A mask counts as its commonest class."""
    found = []
    for batch in in_order(shards, own_share(rows), device):
        x, labels = batch.model_inputs(profile)[0], batch.target
        labels = torch.zeros(len(x)) if labels is None else labels
        if labels.ndim == 3:
            labels = torch.stack([mask[mask != UNLABELLED].long().bincount().argmax() for mask in labels])
        found.append(
            (model(F.interpolate(x, (size, size), mode="bilinear") if size else x).float().cpu(), labels.cpu())
        )
    if dist.is_initialized():
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, found)
        found = [pair for own in by_rank for pair in own]
    return torch.cat([features for features, _ in found]), torch.cat([labels for _, labels in found])


def some_of(rows: np.ndarray, most: int = QUICK_PROBE_SAMPLES) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])


def quick_probe(
    model: Encoder, card: ModelCard, shards: Shards, held: np.ndarray, device: torch.device, size: int | None = None
) -> dict[str, float]:
    """Fitted on some of the training samples, and scored on some that training never saw."""
    profile = card.input_for(shards.manifest.bands, shards.manifest.units, shards.url)
    known, unknown = (
        vectors(model, profile, shards, some_of(rows), device, size) for rows in (shards.rows(["train"]), held)
    )
    return probes.held_out(*known, *unknown)


def probe(model: Encoder, card: ModelCard, shards: Shards, split: str | None, device: torch.device) -> dict[str, Any]:
    """With a split, fitted on train and scored on it. Without, five folds over every sample."""
    check_labelled(shards)
    profile = card.input_for(shards.manifest.bands, shards.manifest.units, shards.url)
    rows = shards.rows([split or "all"])
    features = vectors(model, profile, shards, rows, device)
    if split in (None, "all", "train"):
        if len(rows) < probes.FOLDS:
            raise InputError(f"a probe needs at least {probes.FOLDS} samples, and {shards.url} has {len(rows)}")
        scores, method = probes.cross_validated(*features), f"{probes.FOLDS} folds"
    else:
        scores = probes.held_out(*vectors(model, profile, shards, shards.rows(["train"]), device), *features)
        method = "fitted on train"
    return scores | {"samples": len(rows), "probe": method, "bands": list(profile.bands)}
