"""Eight-bit matrix products for a ViT on a CPU."""

import warnings

import torch
from torch import Tensor, nn


class Int8Linear(nn.Module):
    """A linear layer for inference, with one scale for each output channel and one for each token."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach().float()
        scales = weight.abs().amax(1).clamp(min=1e-12).double() / 127
        with warnings.catch_warnings():
            # Quantised tensors are deprecated, but torch has no other int8 product that is fast without AVX-512.
            warnings.simplefilter("ignore", UserWarning)
            quantised = torch.quantize_per_channel(weight, scales, torch.zeros(len(weight)).long(), 0, torch.qint8)
            self.packed = torch.ops.quantized.linear_prepack(quantised, None)
        self.bias = torch.zeros(len(weight)) if linear.bias is None else linear.bias.detach().float()

    def forward(self, x: Tensor) -> Tensor:
        # A few of DINO's tokens are far larger than the rest, and would take the whole range of a shared scale.
        x = x.detach().float()
        peak = x.abs().amax(-1, keepdim=True).clamp(min=1e-12)
        # The last argument keeps a bit spare, without which sums overflow on AVX2.
        return torch.addcmul(self.bias, torch.ops.quantized.linear_dynamic(x / peak, self.packed, True), peak)


def quantise_blocks(blocks: nn.Module) -> None:
    """Replace every linear layer of timm's blocks, in place."""
    for module in list(blocks.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, nn.Linear):
                setattr(module, name, Int8Linear(child))
