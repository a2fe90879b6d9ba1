"""DeepSpeed, behind the few things that the loop asks of it."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed import utils as fragments
from torch import Tensor

from deo_ray.models.spares import keep_freed_memory
from deo_ray.recipes.base import Batch, Recipe
from deo_ray.training.batch_norm import share_statistics
from deo_ray.training.config import OptimConfig, TrainConfig

# Otherwise DeepSpeed spends a minute compiling a CPU collective that gloo already has.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
fragments.logger.setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # in DeepSpeed's own calls

MOMENTS = ("exp_avg", "exp_avg_sq")
BUCKET_ELEMENTS = 25_000_000


def deepspeed_config(train: TrainConfig, optim: OptimConfig, ranks: int, on_gpu: bool) -> dict[str, Any]:
    micro_batches = train.micro_batches(ranks)
    return {
        "train_micro_batch_size_per_gpu": max(1, train.batch_size // (ranks * micro_batches)),
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": 0.0 if optim.clip_each_tensor else optim.clip,
        # Parameters stay in fp32, which an EMA at 0.996 needs.
        "torch_autocast": {"enabled": on_gpu, "dtype": "bfloat16"},
        "zero_optimization": {
            "stage": train.zero_stage,
            "overlap_comm": on_gpu,
            "reduce_bucket_size": BUCKET_ELEMENTS if on_gpu else BUCKET_ELEMENTS // 10,
            "allgather_bucket_size": 8 * BUCKET_ELEMENTS,
        },
    }


class Engine:
    def __init__(self, recipe: Recipe, train: TrainConfig, optim: OptimConfig, device: torch.device) -> None:
        self.recipe, self.optim, self.device, self.stage = recipe, optim, device, train.zero_stage
        self.ranks = dist.get_world_size()
        if self.ranks > 1:
            share_statistics(recipe, device)
        if device.type == "cpu":
            keep_freed_memory()
        recipe.to(device).train()
        recipe.untrained.to(device)
        if device.type == "cuda" and train.compile and self.stage < 3:  # ZeRO-3 has a hook on every layer
            recipe.compile_hot_modules()
        self.parameters = {name: p for name, p in recipe.named_parameters() if p.requires_grad}
        groups = [
            {"params": members, "decays": decays}
            for decays in (True, False)
            if (members := [p for p in self.parameters.values() if (p.ndim > 1) == decays])
        ]
        self.adam = torch.optim.AdamW(groups, fused=True)
        config = deepspeed_config(train, optim, self.ranks, device.type == "cuda")
        self.deepspeed = deepspeed.initialize(
            model=recipe, optimizer=self.adam, config=config, dist_init_required=None
        )[0]
        self.updates = 0
        # DeepSpeed links to Adam's state when its first group has stepped, and so misses that of the second.
        zero = self.deepspeed.optimizer
        for shard in zero.fp32_partitioned_groups_flat if self.stage == 3 else zero.single_partition_of_fp32_groups:
            self.adam.state[shard] = {"step": shard.new_zeros(())} | {name: torch.zeros_like(shard) for name in MOMENTS}
        if self.stage < 3:
            zero._lazy_init_hp_params_optimizer_state()

    def step(self, batches: Sequence[Batch], lr: float, weight_decay: float) -> tuple[dict[str, Tensor], bool]:
        """This rank's part of each term, and whether the update was applied. No rank applies a non-finite one."""
        for group in self.adam.param_groups:
            group["lr"], group["weight_decay"] = lr, weight_decay * group["decays"]
        if len(batches) > 1 and self.recipe.needs_survey:
            with torch.no_grad():
                for batch in batches:
                    self.deepspeed(batch, survey=True)
        parts: dict[str, Tensor] = {}
        statistics = [(b, b.clone()) for name, b in self.recipe.named_buffers() if ".running_" in name]
        for batch in batches:
            terms, share = self.deepspeed(batch), len(batch) / batch.total
            # DeepSpeed skips a step whose gradient is not finite, on all ranks. A bad loss must reach the gradient.
            poison = torch.where(terms["loss"].isfinite(), 1.0, torch.nan)
            self.deepspeed.backward(terms["loss"] * poison * (share * self.ranks * len(batches)))
            if self.optim.clip_each_tensor and self.optim.clip and batch is batches[-1]:
                self._clip_each_tensor()
            self.deepspeed.step()
            parts = {name: parts.get(name, 0) + share * value.detach() for name, value in terms.items()}
        applied = self.deepspeed.was_step_applied()
        self.updates += applied
        for buffer, before in () if applied else statistics:
            buffer.copy_(before)  # or a batch norm would keep the bad step's values for ever
        return parts, applied

    def _clip_each_tensor(self) -> None:
        for parameter in self.parameters.values():
            gradient = fragments.safe_get_full_grad(parameter)
            gradient = gradient * (self.optim.clip / (gradient.norm() + 1e-6)).clamp(max=1)
            if self.stage == 3:
                fragments.safe_set_local_grad(parameter, self._own_slice(parameter, gradient))
            else:
                fragments.safe_set_full_grad(parameter, gradient)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """The recipe's parameters whole, to be read."""
        if self.stage == 3:
            # Small parameters are otherwise kept as they were before the step.
            self.deepspeed.optimizer.empty_partition_cache()
        with deepspeed.zero.GatheredParameters(list(self.recipe.parameters()), enabled=self.stage == 3):
            yield

    def moments(self, keep: bool) -> dict[str, Tensor]:
        """Adam's state by parameter name, whole, on the host of the ranks that keep it. Every rank calls it."""
        found = {}
        for name, parameter in self.parameters.items():
            for moment in MOMENTS:
                whole = fragments.safe_get_full_optimizer_state(parameter, moment)
                if keep:
                    found[f"{moment}/{name}"] = whole.to("cpu", copy=True)
        return found

    def _own_slice(self, parameter: Any, whole: Tensor) -> Tensor:
        """ZeRO-3 pads each parameter to a multiple of the ranks, which its own setters overlook."""
        padded = F.pad(whole.flatten(), (0, parameter.ds_tensor.numel() * self.ranks - whole.numel()))
        return padded.chunk(self.ranks)[dist.get_rank()]

    def restore_moments(self, moments: dict[str, Tensor], updates: int) -> None:
        """Share whole moments out among today's ranks and ZeRO stage, whatever they were when saved."""
        self.updates = updates
        for state in self.adam.state.values():
            state["step"].fill_(updates)
        for name, parameter in self.parameters.items():
            for moment in MOMENTS:
                whole = moments[f"{moment}/{name}"].to(self.device)
                if self.stage == 3:
                    fragments.safe_set_local_optimizer_state(parameter, self._own_slice(parameter, whole), moment)
                else:
                    fragments.safe_set_full_optimizer_state(parameter, whole, moment)
