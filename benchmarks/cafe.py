"""CAFe-DINO beside the plain version, on the published architecture with seeded random weights."""

import json
import os
import re
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from timm.models.eva import EvaBlock
from torch import Tensor, nn

from benchmarks.plain_cafe import Layer, PlainAnyUp, PlainCafe
from benchmarks.timing import DEVICE, ON_GPU, OUR_SIDES, against_best, compile_baseline, medians, stock_copy
from deo_ray.models.cafe.config import CafeConfig
from deo_ray.models.cafe.layout import translate
from deo_ray.models.cafe.model import CafeDino
from tests.reference import seeded

BOUND = 1e-4


def build(depth: int) -> tuple[CafeDino, PlainCafe]:
    """Both models on one ViT's weights. Class vectors are given, so there is no text tower."""
    layout = json.loads((seeded.HERE / "cafe_full.layout.json").read_text())
    fixed = seeded.vectors("cafe_full")

    def is_used(key: str) -> bool:
        block = re.search(r"backbone\.blocks\.(\d+)\.", key)
        return ".text_model." not in key and not (block and int(block[1]) >= depth)

    state = {
        key: fixed[f"fixed/{key}"] if f"fixed/{key}" in fixed else seeded.weight(key, shape)
        for key, shape in layout.items()
        if is_used(key)
    }
    config = CafeConfig(image_depth=depth, class_attention="heads", dropout=0.0, text_tower="minilm", text_depth=1)
    with torch.device("meta"):
        fast = CafeDino(config)
    fast.text.tower = fast.text.projection = nn.Identity()
    published = {key.removeprefix("_orig_mod."): value for key, value in state.items()}
    fast.load_state_dict(translate(published, fast.state_dict()), assign=True)
    return fast.to(DEVICE).eval(), PlainCafe(stock_copy(fast.image), state).to(DEVICE).eval()


def one_at_a_time(model: nn.Module, x: Tensor, text: Tensor) -> Tensor:
    return torch.cat([model(window, text) for window in x.split(1)])


def peak_bytes(work: Callable[[], object]) -> int:
    """The most memory that tensors made by `work` hold at one time."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler otherwise logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=False) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


class Race:
    def __init__(self, options: Namespace) -> None:
        self.options, self.side = options, 112 if options.quick else 224
        self.fast, self.plain = build(1 if options.quick else 24)
        self.baselines = {"plain": self.plain}
        if options.compile:
            self.baselines["plain, compiled"] = compiled = stock_copy(self.plain)
            compile_baseline(compiled, PlainAnyUp, Layer, EvaBlock)
            compiled.reduce = torch.compile(compiled.reduce, dynamic=False)

    def inputs(self, windows: int, classes: int) -> tuple[Tensor, Tensor]:
        text = F.normalize(seeded.noise("classes", classes, 1024))
        return seeded.image("window", windows, 3, self.side, self.side).to(DEVICE), text.to(DEVICE)

    def _race(self, title: str, x: Tensor, text: Tensor, baselines_in_bf16: bool = False) -> None:
        """Ours takes the windows as a batch, and the baselines one by one."""
        run = torch.autocast(DEVICE.type, torch.bfloat16, enabled=baselines_in_bf16)(one_at_a_time)
        for model in self.baselines.values():
            run(model, x[:1], text)
        works = {name: partial(run, model, x, text) for name, model in self.baselines.items()}
        works |= {name: wrap(lambda: self.fast(x, text)) for name, wrap in OUR_SIDES.items()}
        times = medians(works, self.options.repeats, warm_up=ON_GPU)
        each = "; ".join(f"{name} {time / len(x):.4f}" for name, time in times.items())
        print(f"{title}, seconds a window: {each}\n{against_best(times)}", flush=True)

    @torch.inference_mode()
    def inference(self, classes: int) -> None:
        (x, text), found = self.inputs(self.options.windows, classes), []
        plain_peak = peak_bytes(lambda: found.append(self.plain(x[:1], text)))
        fast_peak = peak_bytes(lambda: self.fast(x[:1], text))
        found.append(self.fast(x, text)[:1])
        if not (error := float((found[1] - found[0]).norm() / found[0].norm())) < BOUND:
            raise SystemExit(f"The outputs differ by {error:.1e} at {classes} classes.")
        peaks = f"one window peaks at {fast_peak / 1e6:.0f} MB against {plain_peak / 1e6:.0f} MB"
        print(f"{classes} classes: error {error:.0e}; {peaks}")
        self._race(f"{classes} classes in fp32", x, text)

    def training(self, classes: int) -> None:
        x, text = self.inputs(1, classes)
        labels = seeded.noise("labels", 1, classes, self.side, self.side).argmax(1).to(DEVICE)

        def step(model: nn.Module) -> None:
            F.cross_entropy(model.train()(x, text), labels, label_smoothing=0.1).backward()
            model.eval().zero_grad()

        works = {"plain": partial(step, self.plain), "ours": partial(step, self.fast)}
        plain, ours = medians(works, self.options.repeats, warm_up=ON_GPU).values()
        print(
            f"forward and backward, {classes} classes: plain {plain:.3f} s, ours {ours:.3f} s, {plain / ours:.2f} times"
        )

    @torch.inference_mode()
    def low_precision(self, class_counts: list[int]) -> None:
        """As --low-precision: int8 on a CPU, or on a GPU bf16 against baselines in bf16. It cannot be undone."""
        cases = [self.inputs(self.options.windows, classes) for classes in class_counts]
        maps = [self.fast(*case).argmax(1) for case in cases]
        self.fast.use_low_precision()
        for (x, text), expected in zip(cases, maps, strict=True):
            changed = float((self.fast(x, text).argmax(1) != expected).float().mean())
            print(f"low precision, {len(text)} classes: {changed:.2%} of the pixels change from fp32")
            if ON_GPU:
                self._race(f"{len(text)} classes in bf16", x, text, baselines_in_bf16=True)
            else:
                time = medians({"": partial(self.fast, x, text)}, self.options.repeats, warm_up=False)[""]
                print(f"{len(text)} classes in int8, seconds a window: {time / len(x):.4f}")


def compare_cafe(options: Namespace) -> None:
    torch.backends.cudnn.allow_tf32 = False
    race = Race(options)
    for classes in options.classes:
        race.inference(classes)
    race.training(options.classes[0])
    race.low_precision(options.classes if ON_GPU else options.classes[:1])
