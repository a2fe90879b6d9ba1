"""The loader's samples a second on one core from S3, and what a run spends waiting on data and checkpoints.

python -m benchmarks.loading SHARDS [RUN]
"""

import argparse
import time

from deo_ray.data.shards import Shards
from deo_ray.data.stream import Steps
from deo_ray.storage import absolute
from deo_ray.training.logs import read_metrics

BATCH, STEPS = 64, 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("run", nargs="?", help="the folder of a finished run")
    arguments = parser.parse_args()
    shards = Shards(arguments.shards)
    steps = Steps(shards, shards.rows(["all"]), 0, BATCH)
    steps[STEPS]
    start = time.process_time()
    for step in range(STEPS):
        steps[step]
    rate = BATCH * STEPS / (time.process_time() - start)
    print(f"{rate:.0f} samples a second a core, of {shards.index['length'].mean() / 1e3:.0f} kB each")
    if arguments.run:
        last = read_metrics(absolute(arguments.run))[-1]
        for name in ("data_wait", "checkpoint_wait"):
            print(f"{name}: {last.get(name, 0) / last['seconds']:.2%} of {last['seconds']:.0f} s")


if __name__ == "__main__":
    main()
