"""Measuring side by side."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import nn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


def compile_baseline(network: nn.Module, *parts: type) -> None:
    """Whole on a GPU. On a CPU every layer is C++ to build, so there only its repeated parts, of these types."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 512
    for module in [network] if ON_GPU else [module for module in network.modules() if isinstance(module, parts)]:
        module.compile(dynamic=False)


def against_best(ours: float, baselines: dict[str, float]) -> str:
    best = min(baselines, key=baselines.__getitem__)
    return f"{baselines[best] / ours:.2f} times as fast as the quicker baseline ({best})"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def medians(works: dict[str, Callable[[], object]], repeats: int, warm_up: bool = True) -> dict[str, float]:
    """Median seconds of each. They take turns, so that a busy moment slows all alike."""
    rounds = [{name: seconds(work) for name, work in works.items()} for _ in range(warm_up + repeats)][warm_up:]
    return {name: statistics.median(times[name] for times in rounds) for name in works}


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    result = function(*arguments)
    if ON_GPU and torch.cuda.max_memory_allocated():
        return result, torch.cuda.max_memory_allocated() / 1e9
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def in_new_process(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result, and the process's peak gigabytes: on its GPU if it used one, and otherwise resident."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()
