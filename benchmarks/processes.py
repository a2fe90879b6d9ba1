"""The time and memory of other processes."""

import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

LOOK_EVERY_SECONDS, LIST_EVERY = 0.02, 15


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # the most that any one process held


def tree_cost(pid: int, work: Callable[[], object]) -> Cost:
    """The time of the work, and meanwhile the memory of this process and its descendants."""
    peak, looks, processes = 0, 0, []
    with ThreadPoolExecutor(1) as thread:
        start, running = time.perf_counter(), thread.submit(work)
        while not looks or wait([running], LOOK_EVERY_SECONDS).not_done:
            with suppress(psutil.Error):
                if looks % LIST_EVERY == 0:
                    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
                    processes = sorted(processes, key=lambda process: -process.memory_info().rss)[:4]
                peak = max(peak, *(process.memory_info().rss for process in processes))
            looks += 1
        running.result()
    return Cost(time.perf_counter() - start, peak / 1e9)


def process_cost(command: Sequence[object], **options: Any) -> tuple[Cost, str]:
    """And its output."""
    words, outputs = list(map(str, command)), []
    process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    cost = tree_cost(process.pid, lambda: outputs.append(process.communicate()[0]))
    if process.returncode:
        raise SystemExit(f"{outputs[0][-3000:]}\n{' '.join(words)} failed")
    return cost, outputs[0]
