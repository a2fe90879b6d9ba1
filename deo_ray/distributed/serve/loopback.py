"""Keeps a private server's replicas off the network."""

import ray
from ray.serve._private import replica


def keep_replica_on_loopback() -> None:
    """Serve opens a gRPC port in each replica on every interface, even where the rest of Ray is on loopback.

    It does so after the deployment's constructor has run, which is where this is called.
    """
    if ray.util.get_node_ip_address() == "127.0.0.1":
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))
