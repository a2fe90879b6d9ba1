"""Measuring side by side."""

import copy
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from deo_ray.models import linear

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
# Each wraps our work. Where oneDNN's products are used, the second shows what other processors can expect.
OUR_SIDES: dict[str, Callable[[Any], Any]] = {"ours": lambda work: work}
if linear.PREFERS_ONEDNN and not ON_GPU:
    OUR_SIDES["ours, on MKL"] = patch.object(linear, "PREFERS_ONEDNN", False)


def stock_copy(network: linear.Network) -> linear.Network:
    """With the same parameters, but torch's own linear layers, for a baseline."""
    stock = copy.deepcopy(network, {id(parameter): parameter for parameter in network.parameters()})
    for module in stock.modules():
        if type(module) is linear.Linear:
            module.__class__ = nn.Linear
        if hasattr(module, "qkv_bias_separate"):
            module.qkv_bias_separate = False
    return stock


def compile_baseline(network: nn.Module, *parts: type) -> None:
    """Whole on a GPU. On a CPU every layer is C++ to build, so there only its repeated parts, of these types."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 512
    for module in [network] if ON_GPU else [module for module in network.modules() if isinstance(module, parts)]:
        module.compile(dynamic=False)


def against_best(times: dict[str, float]) -> str:
    best = min((side for side in times if side.startswith("plain")), key=times.__getitem__)
    ratios = "; ".join(f"{side} {times[best] / time:.2f}" for side, time in times.items() if side.startswith("ours"))
    return f"times as fast as the quicker baseline ({best}): {ratios}"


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
