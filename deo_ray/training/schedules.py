"""Schedules are functions of the step, so a resumed run has nothing to restore."""

from deo_ray.recipes.base import cosine
from deo_ray.training.config import OptimConfig


def learning_rate(optim: OptimConfig, batch_size: int, step: int, steps: int) -> float:
    """step counts from 0."""
    peak = optim.lr * (batch_size / optim.lr_batch if optim.lr_batch else 1)
    warmup = round(optim.warmup * steps)
    if step < warmup:
        return peak * (optim.first_lr_share + (1 - optim.first_lr_share) * (step + 1) / warmup)
    return cosine(peak, min(optim.final_lr, peak), (step - warmup) / max(1, steps - warmup))


def weight_decay(optim: OptimConfig, step: int, steps: int) -> float:
    return cosine(optim.weight_decay, optim.final_weight_decay, step / steps)
