"""Building a network whose weights are all about to be loaded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _SkipFilling(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: dict[str, Any] | None = None
    ) -> Any:
        options, name = options or {}, getattr(function, "__name__", "")
        target = arguments[0] if arguments else options.get("tensor")
        is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        return target if is_in_place and isinstance(target, torch.nn.Parameter) else function(*arguments, **options)


@contextmanager
def blank_weights() -> Iterator[None]:
    """Parameters are left unfilled, since random ones take seconds to draw. Buffers are computed as usual.

    The meta device would lose timm's buffers, and its first use imports torch's compiler, which takes over a second.
    """
    # trunc_normal_ redraws whatever it finds out of bounds, so the random state would depend on unfilled memory.
    with torch.random.fork_rng(devices=[]), _SkipFilling():
        yield
