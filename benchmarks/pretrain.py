"""One step of preset=paper beside the plain baseline: Swin-B, 2 + 10 views, a ViT-B teacher, random weights."""

import os
import statistics
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import torch
import torch.distributed as dist
from timm.models.eva import EvaBlock
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.swin_transformer import ShiftedWindowAttention
from torchvision.ops import MLP

from benchmarks.plain_deo import PlainPretraining, PlainViews
from benchmarks.timing import (
    DEVICE,
    ON_GPU,
    OUR_SIDES,
    against_best,
    compile_baseline,
    in_new_process,
    medians,
    seconds,
)
from deo_ray.bands import MULTISPECTRAL, Units
from deo_ray.models.backbone import STUDENTS
from deo_ray.models.linear import linear
from deo_ray.models.spares import keep_freed_memory
from deo_ray.models.swin import SwinStudent
from deo_ray.models.teachers import TimmTeacher
from deo_ray.recipes.base import Batch
from deo_ray.recipes.pretrain import Method, Pretraining, ProjectionConfig
from deo_ray.recipes.views import ViewsConfig, make_views

LEAST_GRADIENT_COSINE = 0.95


def chips(count: int, side: int) -> Batch:
    image = torch.from_numpy(np.random.default_rng(0).integers(200, 3000, (count, 10, side, side), dtype=np.uint16))
    valid, extent = torch.ones(count, side, side, dtype=torch.bool), np.full((count, 2), side)
    return Batch(image, valid, MULTISPECTRAL, Units.REFLECTANCE, extent, total=count)


def build_recipe(quick: bool, teacher: str = "vit_base_patch16_dinov3") -> Pretraining:
    torch.manual_seed(0)
    if quick:
        method = Method(ViewsConfig(32, 32, 1), projection=ProjectionConfig(64, 16))
        return Pretraining(SwinStudent(STUDENTS["swin_small"]), TimmTeacher("vit_tiny_patch16_224"), method, True)
    return Pretraining(SwinStudent(STUDENTS["swin_b"]), TimmTeacher(teacher), Method(), multispectral=True)


def _under_adamw(model: nn.Module, loss_of: Callable[[Batch], torch.Tensor]) -> Callable[[Batch], None]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step(batch: Batch) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=ON_GPU):
            loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 3)
        optimiser.step()
        optimiser.zero_grad()
        model.after_update(0.5)

    return step


def _under_deepspeed(recipe: Pretraining, options: Namespace) -> Callable[[Batch], None]:
    """The training loop's own engine, on one rank."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", DS_ACCELERATOR=DEVICE.type)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    from deo_ray.training.config import OptimConfig, TrainConfig
    from deo_ray.training.engine import Engine

    dist.init_process_group("nccl" if ON_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    engine = Engine(recipe, TrainConfig(batch_size=options.batch, compile=options.compile), OptimConfig(), DEVICE)

    def step(batch: Batch) -> None:
        if not engine.step([batch.to(DEVICE)], 1e-5, 0.04)[1]:
            raise SystemExit("DeepSpeed skipped a step, since its gradient was not finite")
        recipe.after_update(0.5)

    return step


def _stepper(side: str, options: Namespace) -> Callable[[Batch], None]:
    recipe = build_recipe(options.quick).to(DEVICE).train()
    recipe.untrained.to(DEVICE)
    if side == "ours, under DeepSpeed":
        return _under_deepspeed(recipe, options)
    if side in OUR_SIDES:
        if not ON_GPU:
            keep_freed_memory()  # both as the training loop does
        elif options.compile:
            recipe.compile_hot_modules()
        return OUR_SIDES[side](_under_adamw(recipe, lambda batch: recipe(batch.to(DEVICE))["loss"]))
    plain = PlainPretraining(recipe).to(DEVICE).train()
    for network in (plain.swin, plain.averaged[0], plain.teacher) if side == "plain, compiled" else ():
        compile_baseline(network, ShiftedWindowAttention, MLP, EvaBlock)
    return _under_adamw(plain, lambda batch: plain(batch.image, DEVICE))


def step_seconds(side: str, options: Namespace) -> float:
    """Views, both teachers, forward, backward, clipping, AdamW and the average. The first step is not counted."""
    step, batch = _stepper(side, options), chips(options.batch, 128)
    times = [seconds(lambda n=number: step(replace(batch, step=n))) for number in range(1 + options.repeats)]
    return statistics.median(times[1:])


def gflop_per_image(quick: bool, teacher: str = "vit_base_patch16_dinov3") -> float:
    """Counted on tensors with no values, over whole runs of stochastic depth."""
    with torch.device("meta"):
        recipe = build_recipe(quick, teacher).train()
    with FlopCounterMode(display=False) as counter:
        recipe(chips(16, 128).to(torch.device("meta")))["loss"].backward()
    return counter.get_total_flops() / 16e9


def matrix_rate(quick: bool) -> float:
    """GFLOP a second, in the precision and by the kernel that the step uses."""
    side, repeats = (8192, 20) if ON_GPU else (256 if quick else 4096, 1)
    square = torch.randn(side, side, device=DEVICE, dtype=torch.bfloat16 if ON_GPU else torch.float32)
    time = medians({"": lambda: [linear(square, square).shape for _ in range(repeats)]}, 3)[""]
    return 2 * side**3 * repeats / 1e9 / time


def compare_steps(options: Namespace) -> None:
    sides = ["plain", *["plain, compiled"] * options.compile, *OUR_SIDES]
    if find_spec("deepspeed"):
        sides.append("ours, under DeepSpeed")
    else:
        print("DeepSpeed is not installed, so the step is not run under it")
    times, memories = {}, {}
    for side in sides:
        times[side], memories[side] = in_new_process(step_seconds, side, options)
        print(f"step, {side}: {times[side] / options.batch:.4f} s an image, peak {memories[side]:.2f} GB", flush=True)
    least = min(memories[side] for side in sides if side.startswith("plain"))
    print(f"step: {memories['ours'] / least:.0%} of the memory; {against_best(times)}")
    work, rate = gflop_per_image(options.quick), matrix_rate(options.quick)
    print(f"{work:.0f} GFLOP an image, at {work * options.batch / times['ours'] / rate:.0%} of {rate:,.0f} GFLOP/s")
    if not options.quick:
        print(f"with a ViT-L teacher, {gflop_per_image(False, 'vit_large_patch16_dinov3'):.0f} GFLOP an image")


def compare_precisions(options: Namespace) -> None:
    recipe, batch, found = build_recipe(options.quick).to(DEVICE).train(), chips(min(8, options.batch), 128), []
    recipe.untrained.to(DEVICE)
    trained = [parameter for parameter in recipe.parameters() if parameter.requires_grad]
    for is_low in (False, True):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_low):
            loss = recipe(batch.to(DEVICE))["loss"]
        found.append((loss.item(), torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)]).double()))
    (full_loss, full), (low_loss, low) = found
    cosine = float(torch.cosine_similarity(full, low, dim=0))
    print(f"bf16 against fp32: loss {low_loss:.4f} against {full_loss:.4f}; the gradients' cosine is {cosine:.4f}")
    if not cosine > LEAST_GRADIENT_COSINE:
        raise SystemExit("bf16 does not train what fp32 does")


def _print_view_rates(sides: tuple[int, ...], count: int) -> None:
    keep_freed_memory()  # as the training loop does, and here for both
    config = ViewsConfig()
    plain = PlainViews(config)
    for side in sides:
        batch = chips(count, side)
        works = {
            "plain": lambda b=batch: plain(b.image),
            "ours": lambda b=batch: make_views(b.to(DEVICE), config, True),
        }
        times = medians(works, 5)
        rates = ", ".join(f"{name} {count / time:.0f}" for name, time in times.items())
        print(f"views of {side}-pixel chips, images a second: {rates}; {times['plain'] / times['ours']:.2f} times")


def compare_views(options: Namespace) -> None:
    in_new_process(_print_view_rates, *(((64,), 1) if options.quick else ((64, 128, 256), 16)))
