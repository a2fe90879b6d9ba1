"""Linear layers that reach the full rate of AMD's processors.

torch multiplies float32 matrices with MKL, which leaves their AVX-512 unused. oneDNN, which torch has too, uses it.
"""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

Network = TypeVar("Network", bound=nn.Module)

PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)
LEAST_PRODUCTS = 2**22  # below this, oneDNN's set-up costs more than it saves
LEAST_WIDTH = 128  # of a weight whose gradient repays a transposed copy


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # oneDNN falls back to a slow loop for a weight that is neither whole rows nor whole columns.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()  # it ignores a bias's strides
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _product(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _product(gradient, weight.T) if of_x else None,
            _summed_outer_products(gradient, x) if of_weight else None,
            gradient.sum(0) if of_bias else None,
        )


def _summed_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right. oneDNN copies its first argument, so that is the narrower."""
    if min(left.shape[1], right.shape[1]) < LEAST_WIDTH:
        return left.T @ right
    return _product(left.T, right.T) if left.shape[1] <= right.shape[1] else _product(right.T, left.T).T.contiguous()


def takes_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        PREFERS_ONEDNN
        and x.is_cpu
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"))
        and bool(torch.backends.mkldnn.enabled)
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * len(weight) >= LEAST_PRODUCTS
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not takes_onednn(x, weight):
        return F.linear(x, weight, bias)
    product = _Product.apply if torch.is_grad_enabled() else _product
    # Reshaped out here, since autograd forbids changing in place a view that a Function returns.
    return product(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def with_own_linears(network: Network) -> Network:
    """Another library's network, changed in place. Its weights and their names stay."""
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
        if hasattr(module, "qkv_bias_separate"):
            module.qkv_bias_separate = True  # type: ignore[assignment]  # or timm reads the layer's weight itself
    return network
