"""A real server on loopback beside the local engine: small uploads, a batch job, and memory over 1,000 requests.

python -m benchmarks.serving [--requests 1000] [--side 256]
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.scenes import write_scene
from benchmarks.timing import seconds
from deo_ray.mapping.maps import map_scene
from deo_ray.models.bundle import open_bundle
from tests.helpers import random_bundle
from tests.servers import serving

CLIENTS, JOB_SCENES, JOB_SIDE = 6, 32, 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--side", type=int, default=256)
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "in").mkdir()
        model, upload = (
            random_bundle(folder / "model", "segment", tile=256, width=64),
            write_scene(folder / "a.tif", arguments.side),
        )
        scenes, bundle = [write_scene(folder / f"in/{n}.tif", JOB_SIDE) for n in range(JOB_SCENES)], open_bundle(model)

        def local(paths: list[Path]) -> float:
            return seconds(lambda: [map_scene(bundle, path, folder / "map.tif", overwrite=True) for path in paths])

        local([upload])
        local_upload, local_job = local([upload] * 50) / 50, local(scenes)
        with (
            serving(folder / "log", {"m": model}, "--root", folder, "--min-replicas", 2) as server,
            ThreadPoolExecutor(CLIENTS) as clients,
        ):

            def request(_: int) -> float:
                return seconds(lambda: server.map("m", upload).raise_for_status())

            def memory() -> float:
                return sum(process.memory_info().rss for process in server.processes("ServeReplica")) / 1e6

            list(clients.map(request, range(60)))
            start, latencies, held = time.perf_counter(), [], [memory()]
            for latency in clients.map(request, range(arguments.requests)):
                latencies.append(latency)
                held += [memory()] if len(latencies) % (arguments.requests // 5) == 0 else []
            each, cuts = (time.perf_counter() - start) / arguments.requests, statistics.quantiles(latencies, n=20)
            print(f"{CLIENTS} clients: {1 / each:.1f} uploads a second, {local_upload / each:.0%} of the local engine")
            print(f"latency: median {cuts[9]:.2f} s, 95th percentile {cuts[18]:.2f} s, alone {request(0):.2f} s")
            print(
                f"replicas' MB, at first and after each fifth of the requests: {', '.join(f'{mb:.0f}' for mb in held)}"
            )
            start = time.perf_counter()
            job = server.post(
                "/v1/jobs", json={"model": "m", "prefix": f"{folder}/in", "output": f"{folder}/out"}
            ).json()
            answered = time.perf_counter() - start
            assert server.finished(job["id"])["done"] == JOB_SCENES
            print(f"job: id in {answered:.3f} s, {local_job / (time.perf_counter() - start):.0%} of the local engine")


if __name__ == "__main__":
    main()
