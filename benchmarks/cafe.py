"""Time CAFe-DINO beside the plain version, on the published architecture with seeded random weights.

python -m benchmarks.cafe [--device cuda] [--classes 5 41] [--windows 4] [--repeats 2]
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.plain_cafe import PlainCafe
from deo_ray.models.cafe.config import CafeConfig
from deo_ray.models.cafe.layout import translate
from deo_ray.models.cafe.model import CafeDino
from tests.reference import seeded

BOUND = 1e-4


def build(device: torch.device) -> tuple[CafeDino, PlainCafe]:
    """Both models on one ViT. Class vectors are given, so there is no text tower."""
    layout = json.loads((seeded.HERE / "cafe_full.layout.json").read_text())
    fixed = seeded.vectors("cafe_full")
    state = {
        key: fixed[f"fixed/{key}"] if f"fixed/{key}" in fixed else seeded.weight(key, shape)
        for key, shape in layout.items()
        if ".text_model." not in key
    }
    with torch.device("meta"):
        fast = CafeDino(CafeConfig(class_attention="heads", dropout=0.0, text_tower="minilm", text_depth=1))
    fast.text.tower = fast.text.projection = nn.Identity()
    published = {key.removeprefix("_orig_mod."): value for key, value in state.items()}
    fast.load_state_dict(translate(published, fast.state_dict()), assign=True)
    return fast.to(device).eval(), PlainCafe(fast.image, state).to(device).eval()


def inputs(windows: int, classes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    text = F.normalize(seeded.noise("classes", classes, 1024))
    return seeded.image("window", windows, 3, 224, 224).to(device), text.to(device)


def one_at_a_time(model: nn.Module, x: Tensor, text: Tensor) -> Tensor:
    return torch.cat([model(window, text) for window in x.split(1)])


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most memory that tensors made by `work` hold at one time."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler otherwise logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=False) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.device = torch.device(options.device)
        self.fast, self.plain = build(self.device)

    def race(self, *works: Callable[[], Tensor]) -> tuple[list[float], list[Tensor]]:
        """Each one's median seconds, and its result. They take turns, so that a busy machine slows all alike."""
        seconds: list[list[float]] = [[] for _ in works]
        warm_up = self.device.type == "cuda"  # a GPU picks its kernels when it first meets a shape
        for _ in range(warm_up + self.options.repeats):
            results = []
            for times, work in zip(seconds, works, strict=True):
                start = self.clock()
                results.append(work())
                times.append(self.clock() - start)
        return [statistics.median(times[warm_up:]) for times in seconds], results

    def clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.process_time() if self.options.cpu_time else time.perf_counter()

    @torch.inference_mode()
    def inference(self, classes: int) -> None:
        x, text = inputs(self.options.windows, classes, self.device)
        # These two calls also warm both models up. The plain one costs the same for every window.
        plain_peak = peak_bytes(partial(self.plain, x[:1], text), self.device)
        fast_peak = peak_bytes(partial(self.fast, x, text), self.device)
        works = partial(one_at_a_time, self.plain, x, text), partial(self.fast, x, text)
        (plain, fast), (expected, logits) = self.race(*works)
        error = float((logits - expected).norm() / expected.norm())
        if not error < BOUND:
            raise SystemExit(f"The outputs differ by {error:.1e} at {classes} classes.")
        print(
            f"{classes} classes: plain {plain / len(x):.3f} s a window, ours {fast / len(x):.3f} s, "
            f"{plain / fast:.2f} times as fast; peak {plain_peak / 1e6:.0f} MB against {fast_peak / 1e6:.0f} MB, "
            f"{fast_peak / plain_peak:.2f} of it; relative error {error:.0e}"
        )

    def training(self, classes: int) -> None:
        x, text = inputs(1, classes, self.device)
        labels = seeded.noise("labels", 1, classes, 224, 224).argmax(1).to(self.device)

        def step(model: nn.Module) -> Tensor:
            loss = F.cross_entropy(model.train()(x, text), labels, label_smoothing=0.1)
            loss.backward()
            model.eval().zero_grad()
            return loss.detach()

        (plain, fast), _ = self.race(partial(step, self.plain), partial(step, self.fast))
        print(
            f"forward and backward, one image, {classes} classes: plain {plain:.3f} s, ours {fast:.3f} s, "
            f"{plain / fast:.2f} times as fast"
        )

    @torch.inference_mode()
    def low_precision(self, classes: int) -> None:
        x, text = inputs(self.options.windows, classes, self.device)
        expected = self.fast(x, text).argmax(1)
        self.fast.use_low_precision()
        (seconds,), (logits,) = self.race(partial(self.fast, x, text))
        changed = float((logits.argmax(1) != expected).float().mean())
        print(f"low precision, {classes} classes: {seconds / len(x):.3f} s a window; {changed:.2%} of pixels change")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--classes", type=int, nargs="+", default=[5, 41])
    parser.add_argument("--windows", type=int, default=4, help="ours takes them as a batch, the plain one singly")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="count this process's CPU time, on a shared machine")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    bench = Bench(options)
    print(f"{options.device}, {torch.get_num_threads()} threads, fp32, {options.windows} windows of 224 pixels")
    for classes in options.classes:
        bench.inference(classes)
    bench.training(options.classes[0])
    bench.low_precision(options.classes[0])  # last, because it cannot be undone


if __name__ == "__main__":
    main()
