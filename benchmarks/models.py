"""The networks beside plain versions. It needs only torch, torchvision, timm and transformers, and uses any GPU.

python -m benchmarks.models [views] [step] [precision] [cafe]
"""

import argparse

import torch

from benchmarks import cafe, pretrain
from benchmarks.timing import ON_GPU

PARTS = {
    "views": pretrain.compare_views,
    "step": pretrain.compare_steps,
    "precision": pretrain.compare_precisions,
    "cafe": cafe.compare_cafe,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default all, but precision only on a GPU")
    parser.add_argument("--batch", type=int, default=32 if ON_GPU else 2, help="images in a step")
    parser.add_argument("--windows", type=int, default=16 if ON_GPU else 4, help="16 cover a 512-pixel image")
    parser.add_argument("--classes", type=int, nargs="+", default=[5, 41])
    parser.add_argument("--repeats", type=int, default=10 if ON_GPU else 2)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--quick", action="store_true", help="tiny networks, which show only that it runs")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    print(torch.cuda.get_device_name() if ON_GPU else f"CPU, {torch.get_num_threads()} threads", flush=True)
    for part in options.parts or [part for part in PARTS if ON_GPU or part != "precision"]:
        PARTS[part](options)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
