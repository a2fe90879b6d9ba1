"""The least that training must do: the recipe under plain AdamW, with no Ray, DeepSpeed, loader or checkpoint."""

import torch

from deo_ray.data.stream import Steps
from deo_ray.models.bundle import best_device
from deo_ray.models.spares import keep_freed_memory
from deo_ray.training.presets import compose_job, parse_words


def prepared_steps(command: str):
    """Gives a function that takes the steps of this command."""
    name, *words = command.split()
    job, device = compose_job(name, parse_words(words)), best_device()
    shards = job.prepare()
    recipe = job.build(shards).to(device).train()
    recipe.untrained.to(device)
    steps = Steps(shards, shards.rows(job.data.splits), 0, job.train.batch_size)
    optimiser = torch.optim.AdamW([p for p in recipe.parameters() if p.requires_grad], 1e-4, fused=True)
    batches = [batch for [batch] in steps.stream(range(job.steps), 0)]
    keep_freed_memory()

    def take() -> None:
        for batch in batches:
            with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
                loss = recipe(batch.to(device))["loss"]
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            recipe.after_update(0.5)
        loss.item()

    return take
