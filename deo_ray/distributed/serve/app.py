"""The Serve application: one ingress, and an autoscaling deployment for each model."""

import math
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from ray import serve

from deo_ray.console import say
from deo_ray.distributed import cluster
from deo_ray.distributed.serve.config import ServeConfig
from deo_ray.distributed.serve.guard import is_loopback, token_digest
from deo_ray.distributed.serve.ingress import Ingress
from deo_ray.distributed.serve.replica import MAX_ONGOING, ModelReplica
from deo_ray.errors import InputError
from deo_ray.models.bundle import read_card

QUIET = {"enable_access_log": False, "log_level": "WARNING"}


def _token(required: bool) -> str | None:
    token = os.environ.get("DEO_RAY_TOKEN", "").strip()
    if required and not token:
        raise InputError("serving on any address but loopback needs a token. Set DEO_RAY_TOKEN")
    if not token.isascii():
        raise InputError("DEO_RAY_TOKEN must be ASCII, since it travels in a header")
    return token_digest(token) if token else None


def read_cards(config: ServeConfig) -> dict[str, dict[str, Any]]:
    cards = {name: asdict(read_card(url)) for name, url in config.models.items()}
    if bare := [name for name, card in cards.items() if card["kind"] == "backbone"]:
        raise InputError(f"{bare[0]} is a bare backbone, with no classes to map. Fine-tune a head on it")
    return cards


def _application(config: ServeConfig, token: str | None) -> Any:
    cards = read_cards(config)
    scaling = {
        "min_replicas": config.min_replicas,
        "max_replicas": config.max_replicas,
        "target_ongoing_requests": 1.5,
        "upscale_delay_s": 1,
        "downscale_delay_s": config.idle_seconds,
        "look_back_period_s": min(10, max(2, config.idle_seconds)),
        "metrics_interval_s": 1,
    }
    models = {
        name: serve.deployment(
            ModelReplica,
            name=f"model-{name}",
            autoscaling_config=scaling,
            max_ongoing_requests=MAX_ONGOING,
            ray_actor_options={"num_cpus": config.cpus, "num_gpus": config.gpus},
            logging_config=QUIET,
        ).bind(url, config.gpus > 0, config.threads, config.is_low_precision(cards[name]["kind"]))
        for name, url in config.models.items()
    }
    # One replica, since it also runs the jobs.
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name="ingress",
        max_ongoing_requests=config.max_queue + 256,
        ray_actor_options={"num_cpus": 0},
        logging_config=QUIET,
    )
    return ingress.bind(config, cards, token, models)


def build(arguments: dict[str, Any]) -> Any:
    """For `serve deploy`. The arguments are ServeConfig's fields. A cluster always needs DEO_RAY_TOKEN."""
    return _application(ServeConfig(**arguments), _token(required=True))


def _shared_out(config: ServeConfig) -> ServeConfig:
    """Every replica of every model must fit at once, or a request could wait for ever for another model to go idle."""
    cores, cards = cluster.node_resources("CPU") or [1.0], sum(cluster.node_resources("GPU"))
    replicas = len(config.models) * config.max_replicas
    return replace(
        config,
        cpus=math.floor(100 * min(1, sum(cores) / replicas)) / 100,
        threads=1 if cards else max(1, int(min(cores)) // config.max_replicas),
        gpus=math.floor(100 / math.ceil(replicas / cards)) / 100 if cards else 0,
    )


@contextmanager
def serving(config: ServeConfig, host: str, port: int) -> Iterator[None]:
    token = _token(required=not is_loopback(host))
    read_cards(config)
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {error}. Choose another --port") from None
    with cluster.connected():
        serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port}, logging_config=QUIET)
        try:
            serve.run(_application(_shared_out(config), token), name="deo-ray")
            yield
        finally:
            serve.shutdown()


def serve_until_stopped(config: ServeConfig, host: str, port: int) -> None:
    with serving(config, host, port):
        stopped = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopped.set())
        say(f"Serving {', '.join(config.models)} at http://{host}:{port}/ (Ctrl-C stops it)")
        stopped.wait()
