"""UPerNet, with the widest convolution run before upsampling instead of after."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deo_ray.models.linear import linear
from deo_ray.models.spares import Spares
from deo_ray.models.winograd import TILE, Winograd

POOLS = (1, 2, 3, 6)
# Below these, Winograd's transforms cost more than they save.
WINOGRAD_CHANNELS, WINOGRAD_PIXELS = 128, 32 * 32


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """A convolution that keeps the size."""
    height, width = x.shape[2:]
    large = weight.shape[-1] == 3 and x.shape[1] >= WINOGRAD_CHANNELS and height * width >= WINOGRAD_PIXELS
    if not (large and x.is_cpu and torch.is_inference_mode_enabled()):
        return F.conv2d(x, weight, padding=weight.shape[-1] // 2)
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % TILE, 1, 1 + -height % TILE))
    winograd, spares = Winograd(weight), Spares(enabled=True)
    return torch.cat([winograd(image, spares) for image in padded.split(1)])[:, :height, :width].permute(0, 3, 1, 2)


class ConvNormReLU(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
        self.batch_norm = nn.BatchNorm2d(outputs)

    def activate(self, x: Tensor) -> Tensor:
        norm = self.batch_norm
        # One value a channel has no batch statistics, unless other ranks add theirs.
        if self.training and x.numel() == x.shape[1] and not isinstance(norm, nn.SyncBatchNorm):
            return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias).relu_()
        return norm(x).relu_()

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(self.conv(x) if self.training else convolve(x, self.conv.weight))


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, tuple(size), mode="bilinear")


def _pooling(source: int, target: int, like: Tensor) -> Tensor:
    """Adaptive average pooling along one axis, as a (target, source) matrix: ONNX has no such operator."""
    places, cells = torch.arange(source, device=like.device), torch.arange(target, device=like.device)[:, None]
    inside = ((places + 1) * target > cells * source) & (places * target < (cells + 1) * source)
    return inside / inside.sum(1, keepdim=True)


def _shifted_upsampling(source: int, target: int, like: Tensor) -> Tensor:
    """Bilinear upsampling along one axis, then each of a padded convolution's three taps: (target, source * 3)."""
    centres = ((torch.arange(target, device=like.device) + 0.5) * (source / target) - 0.5).clamp(0, source - 1)
    matrix = (1 - (centres[:, None] - torch.arange(source, device=like.device)).abs()).clamp(min=0)
    padded = F.pad(matrix, (0, 0, 1, 1))
    return torch.stack([padded[tap : tap + target] for tap in range(3)], dim=2).flatten(1).to(like.dtype)


def convolve_upsampled(x: Tensor, weight: Tensor, size: Sequence[int]) -> Tensor:
    """conv2d(resize(x, size), weight, padding=1). Both are linear, so channels are mixed on the small grid."""
    batch, _, height, width = x.shape
    outputs = len(weight)
    rows = x.permute(0, 2, 3, 1)
    across = _shifted_upsampling(width, size[1], x)
    taps = [
        linear(rows, tap.flatten(0, 1)).view(batch, height, width * 3, outputs) for tap in weight.permute(2, 3, 0, 1)
    ]
    widened = torch.stack([across @ tap for tap in taps], dim=2).view(batch, height * 3, size[1] * outputs)
    return (_shifted_upsampling(height, size[0], x) @ widened).view(batch, *size, outputs).permute(0, 3, 1, 2)


class UPerNet(nn.Module):
    def __init__(self, widths: Sequence[int], width: int, classes: int) -> None:
        super().__init__()
        self.pools = nn.ModuleList(ConvNormReLU(widths[-1], width, 1) for _ in POOLS)
        self.context = ConvNormReLU(widths[-1] + len(POOLS) * width, width, 3)
        self.laterals = nn.ModuleList(ConvNormReLU(inputs, width, 1) for inputs in widths[:-1])
        self.refiners = nn.ModuleList(ConvNormReLU(width, width, 3) for _ in widths[:-1])
        self.fusion = ConvNormReLU(len(widths) * width, width, 3)
        self.classifier = nn.Conv2d(width, classes, 1)

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        """Four stages, finest first, to logits on the finest one's grid."""
        top = stages[-1]
        height, width = top.shape[2:]
        pooled = [
            resize(layer(_pooling(height, cells, top) @ top @ _pooling(width, cells, top).T), (height, width))
            for layer, cells in zip(self.pools, POOLS, strict=True)
        ]
        merged = self.context(torch.cat([top, *pooled], dim=1))
        levels = [merged]
        for stage, lateral, refiner in reversed(list(zip(stages, self.laterals, self.refiners, strict=False))):
            merged = lateral(stage) + resize(merged, stage.shape[2:])
            levels.insert(0, refiner(merged))
        finest, *coarser = self.fusion.conv.weight.chunk(len(levels), dim=1)
        fused = convolve(levels[0], finest)
        for level, weight in zip(levels[1:], coarser, strict=True):
            fused += convolve_upsampled(level, weight, fused.shape[2:])
        return self.classifier(self.fusion.activate(fused))
