"""A run's record: a line on the screen, metrics.jsonl, and TensorBoard events."""

import json
import math
import time
from datetime import timedelta
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from deo_ray import storage

COLLAPSED_RANK = 2.0
# Features start out alike, so a low rank means nothing in the first steps or in a tiny batch.
COLLAPSE_FROM_STEP, COLLAPSE_FROM_BATCH = 50, 8
QUIET = ("step", "keys", "weight_decay", "seconds", "skipped", "workers", "data_wait", "checkpoint_wait", "collapsed")


def read_metrics(run: str) -> list[dict[str, Any]]:
    url = f"{run}/metrics.jsonl"
    return [json.loads(line) for line in storage.read_text(url).splitlines()] if storage.exists(url) else []


def reportable(row: dict[str, Any], steps: int) -> dict[str, float]:
    """The numbers of a row, and how far through the run it is."""
    return {key: value for key, value in row.items() if isinstance(value, int | float)} | {
        "percent": 100 * row["step"] / steps
    }


class RunLog:
    def __init__(self, run: str, first_step: int, steps: int, batch_size: int) -> None:
        self.run, self.steps, self.batch_size = run, steps, batch_size
        # Steps after the checkpoint are about to be taken again.
        self.rows = [row for row in read_metrics(run) if row["step"] <= first_step]
        self._events = [
            Event(wall_time=time.time(), step=first_step + 1, session_log=SessionLog(status=SessionLog.START))
        ]
        self._last = (first_step, time.monotonic())

    def record(self, step: int, values: dict[str, Any]) -> dict[str, Any]:
        seconds, taken = time.monotonic() - self._last[1], step - self._last[0]
        self._last = (step, time.monotonic())
        row = {"step": step, **values, "images_per_second": taken * self.batch_size / seconds}
        row["seconds"] = seconds + (self.rows[-1]["seconds"] if self.rows else 0)
        if ranks := [value for key, value in row.items() if key.endswith("_rank")]:
            telling = step >= COLLAPSE_FROM_STEP and self.batch_size >= COLLAPSE_FROM_BATCH
            row["collapsed"] = telling and min(ranks) < COLLAPSED_RANK
        shown = "  ".join(f"{key} {value:.4g}" for key, value in row.items() if key not in QUIET)
        left = timedelta(seconds=round((self.steps - step) * seconds / taken))
        print(f"step {step}/{self.steps}  {shown}  time left {left}", flush=True)
        if row.get("collapsed"):
            print(
                f"warning: the features have collapsed to an effective rank of {min(ranks):.2f}. "
                "Raise loss.gamma or lower optim.lr, and start a new run",
                flush=True,
            )
        row = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
        }
        numbers = {key: value for key, value in row.items() if key != "step" and isinstance(value, int | float)}
        self._events += [Event(wall_time=time.time(), step=step, summary=scalar(*pair)) for pair in numbers.items()]
        self.rows.append(row)
        return row

    def upload(self) -> None:
        """Objects cannot be appended to: metrics.jsonl is written whole, and new events get a file of their own."""
        storage.write_bytes(
            f"{self.run}/metrics.jsonl", "".join(json.dumps(row) + "\n" for row in self.rows[:]).encode()
        )
        if not (count := len(self._events)):
            return
        with storage.writing(f"{self.run}/tensorboard/events.out.tfevents.{time.time():.6f}") as path:
            writer = RecordWriter(str(path))
            for event in self._events[:count]:
                writer.write(event.SerializeToString())
            writer.close()
        del self._events[:count]
