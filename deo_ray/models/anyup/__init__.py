"""AnyUp (Wimmer et al.): upsample any features to an image's resolution, guided by that image."""

from deo_ray.models.anyup.model import AnyUp
from deo_ray.models.anyup.stencil import Stencil

__all__ = ["AnyUp", "Stencil"]
