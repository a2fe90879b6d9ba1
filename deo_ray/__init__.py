"""Earth observation from imagery in a bucket to delivered maps."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Resolved on first use, so that importing the package does not import torch.
_PUBLIC = {
    "load": "deo_ray.models.bundle",
    "open_scene": "deo_ray.imagery.opening",
    "map_scene": "deo_ray.mapping.maps",
    "embed_scene": "deo_ray.mapping.embeddings",
}


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'deo_ray' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
