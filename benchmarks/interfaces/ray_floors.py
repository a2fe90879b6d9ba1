"""What Ray itself takes to start: a Ray Train run and a Serve application that do nothing."""

from deo_ray.distributed import cluster


def empty_run(folder: str) -> None:
    from ray.train import RunConfig
    from ray.train.torch import TorchTrainer

    with cluster.connected():
        TorchTrainer(lambda: None, run_config=RunConfig(storage_path=folder)).fit()


def empty_server() -> None:
    from ray import serve

    from deo_ray.distributed.serve.loopback import keep_replica_on_loopback
    from tests.servers import free_ports

    @serve.deployment
    class Empty:
        def __init__(self) -> None:
            keep_replica_on_loopback()

    with cluster.connected():
        serve.start(http_options={"host": "127.0.0.1", "port": free_ports(1)[0]})
        serve.run(Empty.bind())
