"""One step of preset=paper beside the plain baseline: Swin-B, 2 + 10 views, a ViT-B teacher, random weights.

python -m benchmarks.pretrain [--batch 4] [--steps 2] [--only views]
On a GPU both are compiled and run in bf16. It needs only torch, torchvision and timm.
"""

import argparse
import statistics
from dataclasses import replace

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain_deo import PlainPretraining, PlainViews
from benchmarks.timing import in_new_process, medians, seconds
from deo_ray.bands import MULTISPECTRAL, Units
from deo_ray.models.backbone import STUDENTS
from deo_ray.models.spares import keep_freed_memory
from deo_ray.models.swin import SwinStudent
from deo_ray.models.teachers import TimmTeacher
from deo_ray.recipes.base import Batch
from deo_ray.recipes.pretrain import Method, Pretraining
from deo_ray.recipes.views import ViewsConfig, make_views

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def chips(count: int, side: int) -> Batch:
    image = torch.from_numpy(np.random.default_rng(0).integers(200, 3000, (count, 10, side, side), dtype=np.uint16))
    valid, extent = torch.ones(count, side, side, dtype=torch.bool), np.full((count, 2), side)
    return Batch(image, valid, MULTISPECTRAL, Units.REFLECTANCE, extent, total=count)


def paper_recipe(teacher: str = "vit_base_patch16_dinov3") -> Pretraining:
    torch.manual_seed(0)
    return Pretraining(SwinStudent(STUDENTS["swin_b"]), TimmTeacher(teacher), Method(), multispectral=True)


def step_seconds(plain: bool, batch_size: int, steps: int) -> float:
    """Views, both teachers, forward, backward, clipping, AdamW and the average. The first step is not counted."""
    recipe, batch, on_gpu = paper_recipe(), chips(batch_size, 128), DEVICE.type == "cuda"
    recipe.untrained.to(DEVICE)
    model = (PlainPretraining(recipe) if plain else recipe).to(DEVICE).train()
    if on_gpu and plain:
        for network in (model.swin, model.averaged[0], model.teacher):
            network.compile()
    elif on_gpu:
        recipe.compile_hot_modules()
    elif not plain:
        keep_freed_memory()  # as the training loop does
    del recipe
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step(number: int) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            loss = model(batch.image, DEVICE) if plain else model(replace(batch, step=number).to(DEVICE))["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 3)
        optimiser.step()
        optimiser.zero_grad()
        model.after_update(0.5)

    return statistics.median([seconds(lambda n=number: step(n)) for number in range(1 + steps)][1:])


def gflop_per_image(teacher: str) -> float:
    """Counted on tensors with no values, over whole runs of stochastic depth."""
    with torch.device("meta"):
        recipe = paper_recipe(teacher).train()
    with FlopCounterMode(display=False) as counter:
        recipe(chips(16, 128).to(torch.device("meta")))["loss"].backward()
    return counter.get_total_flops() / 16e9


def compare_views(side: int, count: int = 16) -> None:
    batch, config = chips(count, side), ViewsConfig()
    plain = PlainViews(config)
    times = medians(
        {"plain": lambda: plain(batch.image), "ours": lambda: make_views(batch.to(DEVICE), config, True)}, 5
    )
    rates = ", ".join(f"{name} {count / time:.0f}" for name, time in times.items())
    print(f"views of {side}-pixel chips, images a second: {rates}; {times['plain'] / times['ours']:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32 if DEVICE.type == "cuda" else 4)
    parser.add_argument("--steps", type=int, default=10 if DEVICE.type == "cuda" else 2)
    parser.add_argument("--only", choices=["views", "step"])
    arguments = parser.parse_args()
    for side in (64, 128, 256) if arguments.only != "step" else ():
        compare_views(side)
    if arguments.only == "views":
        return
    results = {
        name: in_new_process(step_seconds, name == "plain", arguments.batch, arguments.steps)
        for name in ("plain", "ours")
    }
    for name, (time, memory) in results.items():
        print(f"{name}: {time / arguments.batch:.3f} s an image, peak memory {memory:.2f} GB")
    (plain_time, plain_memory), (time, memory) = results.values()
    print(f"{plain_time / time:.2f} times the images a second, in {memory / plain_memory:.0%} of the memory")
    square = torch.randn(4096, 4096, device=DEVICE, dtype=torch.bfloat16 if DEVICE.type == "cuda" else torch.float32)
    matrix_rate = 2 * 4096**3 / 1e9 / medians({"product": lambda: square @ square}, 3)["product"]
    work = gflop_per_image("vit_base_patch16_dinov3")
    print(
        f"{work:.0f} GFLOP an image: {work * arguments.batch / time / matrix_rate:.0%} of the matrix rate, "
        f"{matrix_rate:.0f} GFLOP/s"
    )
    print(f"with a ViT-L teacher, {gflop_per_image('vit_large_patch16_dinov3'):.0f} GFLOP an image")


if __name__ == "__main__":
    main()
