"""Time every feature through each interface beside its floor, on a small input and one ten times as large.

python -m benchmarks.interfaces [FEATURE...] [--through python command job http] [--folder DIR]
"""

import argparse
import json
import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from benchmarks.interfaces.features import FEATURES, Feature
from benchmarks.processes import Cost, process_cost, tree_cost
from tests.servers import local_cluster, serving

ROOT, BIN = Path(__file__).parents[2], Path(sys.executable).parent
INTERFACES = ("python", "command", "job", "http")


class Session:
    def __init__(self, folder: Path, features: list[Feature]) -> None:
        self.folder, self.features = folder, features
        self.floors: dict[tuple[str, int], tuple[Cost, Cost]] = {}  # of the work alone, and of its whole process
        self.rows: dict[tuple[str, str], list[tuple[Cost, Cost]]] = defaultdict(list)  # ours and its floor, by size

    def make_inputs(self) -> None:
        if not (self.folder / "10/map.tif").exists():
            self.python("from benchmarks.interfaces.inputs import *; write_models(Path('{models}'))", 1)
            for times in (1, 10):
                self.python("from benchmarks.interfaces.inputs import *; write_inputs(Path('{in}'), {times})", times)
                self.python(
                    "import deo_ray; deo_ray.map_scene('{models}/segment', '{in}/scene.tif', '{in}/map.tif')", times
                )

    def cases(self) -> Iterator[tuple[Feature, int]]:
        return ((feature, times) for feature in self.features for times in (1, 10)[: 1 + feature.has_sizes])

    def filled(self, text: str, times: int) -> str:
        for earlier in self.folder.glob("out-*"):
            shutil.rmtree(earlier)
        self.out = Path(mkdtemp(prefix="out-", dir=self.folder))
        places = {"models": self.folder / "models", "in": self.folder / str(times), "out": self.out, "times": times}
        return text.format_map(places | {f"{steps}_times": steps * times for steps in range(11)})

    def python(self, code: str, times: int) -> tuple[Cost, Cost]:
        """The cost of the last statement, and of the whole process."""
        *before, last = self.filled(code, times).split("; ")
        timed = ["from time import perf_counter as now", "start = now()", last, "print('timed', now() - start)"]
        whole, output = process_cost([sys.executable, "-c", "\n".join([*before, *timed])], cwd=ROOT)
        return Cost(float(output.rpartition("timed ")[2].split()[0]), whole.gigabytes), whole

    def add(self, feature: Feature, times: int, interface: str, cost: Cost, starts: bool) -> None:
        """starts: it includes starting a process, so its floor does too."""
        floor = self.floors[feature.name, times][starts]
        self.rows[feature.name, interface].append((cost, floor))
        print(
            f"{feature.name}, {interface}, {times}x: {cost.seconds:.2f} s, floor {floor.seconds:.2f} s", file=sys.stderr
        )

    def run_locally(self, interfaces: list[str]) -> None:
        for feature, times in self.cases():
            self.floors[feature.name, times] = self.python(feature.floor, times)
            if feature.python and "python" in interfaces:
                self.add(feature, times, "Python", self.python(feature.python, times)[0], False)
            if feature.command and "command" in interfaces:
                cost, _ = process_cost([BIN / "deo-ray", *self.filled(feature.command, times).split()])
                self.add(feature, times, "command", cost, True)
                if feature.trains:
                    last = json.loads(next(self.out.glob("*/metrics.jsonl")).read_text().splitlines()[-1])
                    self.add(feature, times, "its steps", Cost(last["seconds"], cost.gigabytes), False)

    def run_jobs(self) -> None:
        if not (cases := [(feature, times) for feature, times in self.cases() if feature.job]):
            return
        with local_cluster(self.folder / "cluster.log") as (head, address):

            def submit(*words: str) -> None:
                process_cost(
                    [BIN / "ray", "job", "submit", "--", "python", *words], env=os.environ | {"RAY_ADDRESS": address}
                )

            submit("-V")  # the first job on a cluster waits for its agent
            print(f"a job that does nothing: {tree_cost(head, partial(submit, '-V')).seconds:.2f} s", file=sys.stderr)
            for feature, times in cases:
                words = self.filled(feature.job, times).split()
                self.add(feature, times, "Ray job", tree_cost(head, partial(submit, *words)), True)

    def run_server(self) -> None:
        starting = [feature for feature in self.features if feature.name == "start serving"]
        if not (starting or any(feature.upload or feature.http_job for feature in self.features)):
            return
        models = {name: self.folder / "models" / name for name in ("segment", "cafe")}
        with ExitStack() as stack:
            start = time.perf_counter()
            server = stack.enter_context(serving(self.folder / "server.log", models, "--root", self.folder))
            seconds, cost_of = time.perf_counter() - start, partial(tree_cost, server.process.pid)

            def upload(times: int, model: str, file: str, fields: dict[str, str]) -> None:
                server.map(model, self.folder / str(times) / file, **fields).raise_for_status()

            def job(prefix: str) -> None:
                request = {"model": "segment", "prefix": prefix, "output": str(self.out)}
                assert server.finished(server.post("/v1/jobs", json=request).json()["id"])["status"] == "done"

            for feature in starting:
                self.add(feature, 1, "HTTP", Cost(seconds, cost_of(lambda: None).gigabytes), True)
            for feature, times in self.cases():
                if feature.upload or feature.http_job:
                    upload(1, *feature.upload or ("segment", "narrow.tif", {}))  # wakes its replica
                    prefix = self.filled(f"{{in}}/{feature.http_job}", times)
                    work = partial(upload, times, *feature.upload) if feature.upload else partial(job, prefix)
                    self.add(feature, times, "HTTP", cost_of(work), False)

    def print_table(self) -> None:
        print(
            "| Feature | Through | Seconds | Times the floor | Peak GB | Growth in time, memory |\n" + "|---" * 6 + "|"
        )
        names = [feature.name for feature in self.features]
        for (name, interface), sizes in sorted(self.rows.items(), key=lambda row: names.index(row[0][0])):
            costs = [cost for cost, _ in sizes]
            cells = [
                ", ".join(f"{cost.seconds:.{1 + (cost.seconds < 1)}f}" for cost in costs),
                ", ".join(f"{cost.seconds / floor.seconds:.1f}" for cost, floor in sizes),
                ", ".join(f"{cost.gigabytes:.1f}" for cost in costs),
                ", ".join(f"{large / small:.1f}" for small, large in zip(*costs, strict=True)) if costs[1:] else "",
            ]
            print(f"| {name} | {interface} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", help=f"of: {', '.join(feature.name for feature in FEATURES)}")
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--folder", type=Path, help="keeps the inputs for another run")
    arguments = parser.parse_args()
    if unknown := set(arguments.features) - {feature.name for feature in FEATURES}:
        parser.error(f"there is no feature {unknown.pop()!r}")
    features = [feature for feature in FEATURES if feature.name in (arguments.features or [feature.name])]
    with TemporaryDirectory() as scratch:
        session = Session((arguments.folder or Path(scratch)).absolute(), features)
        session.folder.mkdir(parents=True, exist_ok=True)
        session.make_inputs()
        session.run_locally(arguments.through)
        if "job" in arguments.through:
            session.run_jobs()
        if "http" in arguments.through:
            session.run_server()
        session.print_table()


if __name__ == "__main__":
    main()
