"""A server's settings and limits."""

import re
from dataclasses import dataclass, field

from deo_ray import storage
from deo_ray.errors import InputError


@dataclass
class ServeConfig:
    models: dict[str, str]  # name: bundle
    roots: list[str] = field(default_factory=list)  # the only places that jobs read and write
    state: str | None = None  # where job records are kept; by default under the first root
    min_replicas: int = 0
    max_replicas: int = 2
    idle_seconds: float = 300  # before a replica is let go
    cpus: float = 1  # reserved for each replica
    threads: int = 1
    gpus: float = 0  # for each replica; a fraction shares a card
    low_precision: bool = False
    max_upload_mb: float = 256
    max_upload_pixels: int = 8192**2
    max_bands: int = 64
    max_queue: int = 32  # uploads waiting or running
    max_jobs: int = 100  # waiting or running
    max_job_sources: int = 100_000

    def is_low_precision(self, kind: str) -> bool:
        return self.low_precision and (kind == "cafe" or self.gpus > 0)

    def __post_init__(self) -> None:
        if not self.models:
            raise InputError("name at least one model: deo-ray serve NAME=MODEL")
        for name in self.models:
            if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", name):
                raise InputError(f"the model name {name!r} may hold only letters, digits, dots, dashes and underscores")
        if not 0 <= self.min_replicas <= self.max_replicas or self.max_replicas < 1:
            raise InputError("the most replicas must be at least 1, and at least the fewest")
        self.models = {name: storage.absolute(url) for name, url in self.models.items()}
        self.roots = [storage.absolute(root) for root in self.roots]
        for root in self.roots:
            storage.check_bucket(root)
            if not storage.is_remote(root) and not storage.is_folder(root):
                raise InputError(f"the root {root} is not a folder")
        self.state = (
            storage.absolute(self.state) if self.state else f"{self.roots[0]}/.deo-ray-jobs" if self.roots else None
        )
