"""Batch norms whose statistics cover every rank, so that a head does not depend on how many workers train it."""

from typing import Any

import torch
from torch import Tensor, nn

from deo_ray.recipes.base import sum_over_ranks


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return sum_over_ranks(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return sum_over_ranks(gradient.contiguous())


class _CpuSyncBatchNorm(nn.SyncBatchNorm):
    """torch's own trains only on GPUs."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        variance, mean = (part.double() for part in torch.var_mean(x, [0, *range(2, x.ndim)], correction=0))
        own = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * x[:, 0].numel()
        count, total, squares = _SumOverRanks.apply(own)
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        with torch.no_grad():
            self.running_mean.lerp_(mean.float(), self.momentum or 0)
            self.running_var.lerp_((variance * count / (count - 1)).float(), self.momentum or 0)
            self.num_batches_tracked += 1
        scale, by_channel = self.weight * (variance + self.eps).rsqrt().float(), (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(self.bias.view(by_channel), x - mean.float().view(by_channel), scale.view(by_channel))


def share_statistics(network: nn.Module, device: torch.device) -> None:
    nn.SyncBatchNorm.convert_sync_batchnorm(network)
    for module in network.modules() if device.type == "cpu" else ():
        if isinstance(module, nn.SyncBatchNorm):
            module.__class__ = _CpuSyncBatchNorm
