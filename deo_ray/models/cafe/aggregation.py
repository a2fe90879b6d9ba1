"""Cost aggregation: attention across space, then across classes, on a volume of shape (B, K, h * w, width)."""

import torch
import torch.nn.functional as F
from timm.layers import DropPath, Mlp
from timm.models.swin_transformer import get_relative_position_index, window_partition
from torch import Tensor, nn

from deo_ray.models.anyup.chunks import in_chunks
from deo_ray.models.cafe.config import AGGREGATION_HEADS as HEADS
from deo_ray.models.cafe.config import SWIN_WINDOW, CafeConfig
from deo_ray.models.linear import Linear, linear, with_own_linears

AREA = SWIN_WINDOW**2
MLP_RATIO = 4


class Windows:
    """A grid's positions in the order of its Swin windows, after a cyclic shift."""

    def __init__(self, grid: tuple[int, int], shift: int, device: torch.device) -> None:
        height, width = grid
        down, across = (shift if side > SWIN_WINDOW else 0 for side in grid)  # as in timm: one window is not shifted
        positions = torch.arange(height * width, device=device).view(1, height, width, 1)
        order = window_partition(positions.roll((-down, -across), (1, 2)), (SWIN_WINDOW, SWIN_WINDOW)).view(-1, AREA)
        self.order = order.flatten()
        self.inverse = self.order.argsort()
        # Positions that wrapped around an edge must not meet those that did not.
        wrapped = 2 * (order // width < down) + (order % width < across)
        self.mask = -100.0 * (wrapped[:, None, :, None] != wrapped[:, None, None, :])  # (windows, 1, 49, 49)
        self.offsets = get_relative_position_index(SWIN_WINDOW, SWIN_WINDOW).to(device)


class GuidedProjections(nn.Module):
    """Queries and keys read the volume and its guidance; values read the volume."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.q = Linear(2 * width, width)
        self.k = Linear(2 * width, width)
        self.v = Linear(width, width)

    def project(self, x: Tensor, guidance: Tensor) -> list[Tensor]:
        """Queries, keys and values, each (..., heads, width / heads). The guidance broadcasts against x."""

        def guided(layer: nn.Linear) -> Tensor:
            # Projected apart, the guidance costs one product, not one for each class or position.
            own, shared = layer.weight.split(self.width, 1)
            return linear(x, own).add_(linear(guidance, shared, layer.bias))

        return [part.unflatten(-1, (HEADS, -1)) for part in (guided(self.q), guided(self.k), self.v(x))]


class WindowAttention(GuidedProjections):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        table = torch.empty((2 * SWIN_WINDOW - 1) ** 2, HEADS)
        self.relative_position_bias_table = nn.Parameter(nn.init.normal_(table, std=0.02))
        self.proj = Linear(width, width)

    def forward(self, x: Tensor, guidance: Tensor, windows: Windows) -> Tensor:
        parts = self.project(x.index_select(2, windows.order), guidance.index_select(2, windows.order))
        # (B * K, windows * heads, 49, width / heads), so that one bias serves every class
        q, k, v = (part.flatten(0, 1).unflatten(1, (-1, AREA)).transpose(2, 3).flatten(1, 2) for part in parts)
        bias = self.relative_position_bias_table[windows.offsets].permute(2, 0, 1) + windows.mask
        mixed = F.scaled_dot_product_attention(q, k, v, bias.flatten(0, 1)[None].to(q.dtype).contiguous())
        mixed = mixed.unflatten(1, (-1, HEADS)).transpose(2, 3).reshape(x.shape)
        return self.proj(mixed).index_select(2, windows.inverse)


class SwinBlock(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttention(width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = with_own_linears(Mlp(width, MLP_RATIO * width, drop=dropout))
        self.dropout = nn.Dropout(dropout)
        self.drop_path = DropPath(dropout)

    def forward(self, x: Tensor, guidance: Tensor, windows: Windows) -> Tensor:
        x = self.norm1(x)  # the published weights add the residual to the normalised input
        x = x + self._drop_maps(self.dropout(self.attn(x, guidance, windows)))
        return x + self._drop_maps(self.mlp(self.norm2(x)))

    def _drop_maps(self, x: Tensor) -> Tensor:
        return self.drop_path(x.flatten(0, 1)).view(x.shape)


class SpatialAggregation(nn.Module):
    """Two Swin blocks on each class's map. guidance: (B, 1, h * w, width)."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.swin1 = SwinBlock(width, dropout)
        self.swin2 = SwinBlock(width, dropout)
        self.guidance_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, guidance: Tensor, aligned: Windows, shifted: Windows) -> Tensor:
        guidance = self.guidance_norm(guidance)

        def mix(classes: slice) -> Tensor:
            return self.swin2(self.swin1(x[:, classes], guidance, aligned), guidance, shifted)

        return in_chunks(mix, x.shape[1], MLP_RATIO * x[:, 0].numel(), x, dim=1)


def _across_classes(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Softmax across classes. Here and below, all four tensors are (B, K, positions, heads, d)."""
    q, k, v = (part.flatten(2, 3).transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).unflatten(2, (-1, HEADS))


def _across_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Softmax across the heads of one class, as in the released code: classes never meet."""
    return F.scaled_dot_product_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)).reshape(q.shape)


def _linear(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k = F.elu(q) + 1, F.elu(k) + 1
    summary = torch.einsum("bknhd,bknhe->bnhde", k, v)
    return torch.einsum("bknhd,bnhde->bknhe", q, summary) / ((q * k.sum(1, keepdim=True)).sum(-1, keepdim=True) + 1e-6)


_CLASS_ATTENTION = {"classes": _across_classes, "heads": _across_heads, "linear": _linear}


class ClassAggregation(GuidedProjections):
    """One transformer block at each position. guidance: (K, 1, width)."""

    def __init__(self, width: int, attention: str) -> None:
        super().__init__(width)
        self.attend = _CLASS_ATTENTION[attention]
        self.norm = nn.LayerNorm(width)
        self.ffn = nn.Sequential(Linear(width, MLP_RATIO * width), nn.GELU(), Linear(MLP_RATIO * width, width))
        self.guidance_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, guidance: Tensor) -> Tensor:
        guidance = self.guidance_norm(guidance)

        def mix(positions: slice) -> Tensor:
            part = x[:, :, positions].contiguous()
            part = self.norm(part + self.attend(*self.project(part, guidance)).flatten(-2))
            return part + self.ffn(part)

        return in_chunks(mix, x.shape[2], MLP_RATIO * x[:, :, 0].numel(), x, dim=2)


class Aggregation(nn.Module):
    def __init__(self, config: CafeConfig, embedding_width: int) -> None:
        super().__init__()
        width, layers = config.aggregation_width, range(config.aggregation_layers)
        self.cost_embedding = nn.Conv2d(1, width, 7, padding=3)
        self.image_guidance = nn.Conv2d(embedding_width, width, 3, padding=1)
        self.text_guidance = Linear(embedding_width, width)
        self.spatial = nn.ModuleList(SpatialAggregation(width, config.dropout) for _ in layers)
        self.classwise = nn.ModuleList(ClassAggregation(width, config.class_attention) for _ in layers)

    def forward(self, cost: Tensor, patches: Tensor, text: Tensor) -> Tensor:
        """cost: (B, K, h, w). patches: (B, D, h, w). text: (K, D). Returns (B, K, h, w, width)."""
        batch, classes, height, width = cost.shape
        x = self.cost_embedding(cost.reshape(-1, 1, height, width)).flatten(2).mT.unflatten(0, (batch, classes))
        image_guidance = self.image_guidance(patches).relu().flatten(2).mT[:, None]
        text_guidance = self.text_guidance(text).relu()[:, None]
        aligned, shifted = (Windows((height, width), shift, cost.device) for shift in (0, SWIN_WINDOW // 2))
        for spatial, classwise in zip(self.spatial, self.classwise, strict=True):
            x = classwise(spatial(x, image_guidance, aligned, shifted), text_guidance)
        return x.unflatten(2, (height, width))
