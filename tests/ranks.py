"""Run the training loop in plain processes, as Ray's workers would."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

# Each rank is forked from a server that has paid for the imports once.
CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = [
    "deo_ray.training.loop",
    "deo_ray.training.pretrain",
    "deo_ray.training.finetune",
    "deo_ray.data.sharding",
    "webdataset",
]


def _rank(function, arguments, rank, ranks, folder, environment):
    import torch
    import torch.distributed as dist

    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(int(environment.get("TEST_THREADS", "1")))
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    try:
        outcome = function(*arguments)
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcome = error
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    os._exit(0)


def on_ranks(ranks, function, *arguments, timeout=240):
    """Each rank's result. The first exception is raised here."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            CONTEXT.Process(target=_rank, args=(function, arguments, rank, ranks, folder, dict(os.environ)))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(timeout)
            process.kill()
        outcomes = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes
