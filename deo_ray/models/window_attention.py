"""torchvision's shifted-window attention, exactly, with no work on padding.

torchvision pads a stage to a multiple of the window and lets real tokens attend to the padding. Every padded token
has the same key and value, the qkv bias, so a window's padding acts as one extra key whose position bias is the
log-sum-exp of the padded places. The regions of a shifted window never see each other, so each is its own window.
"""

from collections import defaultdict
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deo_ray.models.linear import Linear


class WindowGroup(NamedTuple):
    """Windows of one shape."""

    windows: int
    real_offsets: Tensor  # (tokens, tokens) rows of the position bias table
    padded_offsets: Tensor | None  # (tokens, padded places)


class WindowPlan(NamedTuple):
    order: Tensor | None  # tokens group by group and window by window; None where that is their natural order
    inverse: Tensor | None
    groups: tuple[WindowGroup, ...]


def relative_offsets(height: int, width: int, window: int) -> np.ndarray:
    """For each pair of places in a rectangle, its row in the position bias table."""
    rows, columns = np.divmod(np.arange(height * width), width)
    return (rows[:, None] - rows + window - 1) * (2 * window - 1) + columns[:, None] - columns + window - 1


def _spans(length: int, window: int, shift: int) -> dict[tuple[int, int], list[int]]:
    """Where an axis's windows start, by (real length, length with padding)."""
    padded = -(-length // window) * window
    edges = sorted({0, *range(shift if padded > window else 0, padded, window), padded})
    starts = defaultdict(list)
    for start, end in pairwise(edges):
        if start < length:
            starts[min(end, length) - start, end - start].append(start)
    return starts


@lru_cache(maxsize=256)
@torch.inference_mode(False)  # a plan made while mapping may later be used in training
def plan_windows(height: int, width: int, window: int, shift: int, device: torch.device) -> WindowPlan:
    def tensor(values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(device)

    tokens = np.arange(height * width).reshape(height, width)
    members, groups = [], []
    spans = product(_spans(height, window, shift).items(), _spans(width, window, shift).items())
    for ((rows, all_rows), tops), ((columns, all_columns), lefts) in spans:
        members += [tokens[top : top + rows, left : left + columns].ravel() for top, left in product(tops, lefts)]
        real = np.outer(np.arange(all_rows) < rows, np.arange(all_columns) < columns).ravel()
        offsets = relative_offsets(all_rows, all_columns, window)[real]
        padded = None if real.all() else tensor(offsets[:, ~real])
        groups.append(WindowGroup(len(tops) * len(lefts), tensor(offsets[:, real]), padded))
    order = np.concatenate(members)
    if np.array_equal(order, tokens.ravel()):
        return WindowPlan(None, None, tuple(groups))
    return WindowPlan(tensor(order), tensor(np.argsort(order)), tuple(groups))


class _Reorder(torch.autograd.Function):
    """A permutation of tokens, whose gradient is a gather where autograd's would be a scatter."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return tokens.index_select(1, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(1, ctx.saved_tensors[0]), None, None


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    if query.is_cuda or not bias.requires_grad:
        return F.scaled_dot_product_attention(query, key, value, bias)
    # The fused CPU kernel has no gradient for the bias, and its fallback makes several more passes than this.
    logits = (query * query.shape[-1] ** -0.5) @ key.transpose(-2, -1)
    return logits.add_(bias).softmax(-1) @ value


class WindowAttention(nn.Module):
    def __init__(self, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = Linear(width, 3 * width)
        self.proj = Linear(width, width)
        self.relative_position_bias_table = nn.Parameter(torch.empty((2 * window - 1) ** 2, heads))
        nn.init.trunc_normal_(self.relative_position_bias_table, std=0.02)

    def forward(self, tokens: Tensor, plan: WindowPlan) -> Tensor:
        """tokens: (batch, height * width, channels), row by row."""
        if plan.order is not None:
            tokens = _Reorder.apply(tokens, plan.order, plan.inverse)
        sizes = [group.windows * len(group.real_offsets) for group in plan.groups]
        parts = self.qkv(tokens).split(sizes, dim=1)
        attended = [self._attend_group(part, group) for part, group in zip(parts, plan.groups, strict=True)]
        tokens = torch.cat(attended, dim=1) if len(attended) > 1 else attended[0]
        if plan.order is not None:
            tokens = _Reorder.apply(tokens, plan.inverse, plan.order)
        return self.proj(tokens)

    def _position_bias(self, offsets: Tensor) -> Tensor:
        return self.relative_position_bias_table.T.index_select(1, offsets.flatten()).unflatten(1, offsets.shape)

    def _attend_group(self, qkv: Tensor, group: WindowGroup) -> Tensor:
        batch, count, width = qkv.shape[0], qkv.shape[1], qkv.shape[2] // 3
        windows, depth = batch * group.windows, width // self.heads
        by_window = qkv.reshape(windows, len(group.real_offsets), 3, self.heads, depth)
        query, key, value = (part.transpose(1, 2) for part in by_window.unbind(2))
        bias = self._position_bias(group.real_offsets)
        if group.padded_offsets is not None:
            _, padding_key, padding_value = self.qkv.bias.to(qkv.dtype).view(3, 1, self.heads, 1, depth)
            key = torch.cat([key, padding_key.expand(windows, -1, -1, -1)], dim=2)
            value = torch.cat([value, padding_value.expand(windows, -1, -1, -1)], dim=2)
            bias = torch.cat([bias, self._position_bias(group.padded_offsets).logsumexp(-1, keepdim=True)], dim=2)
        attended = _attend(query, key, value, bias[None].to(qkv.dtype))
        return attended.transpose(1, 2).reshape(batch, count, width)
