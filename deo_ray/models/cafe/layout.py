"""Where each of our weights lies in the authors' checkpoint, and strict reading of it."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from deo_ray.errors import InputError

BACKBONE = "backbone.visual_model.backbone."
HEAD = "backbone.visual_model.head."
TEXT = "backbone.text_model.backbone."
_ATTENTION = "upsampler.cross_decode.cross_attn."

# From our names to theirs. Every rule that matches is applied, in order.
_RENAMES = (
    (r"^logit_scale$", "backbone.logit_scale"),
    (r"^image\.backbone\.", BACKBONE),
    (r"^image\.head\.", HEAD),
    (r"reg_token$", "storage_tokens"),
    (r"rope\.periods$", "rope_embed.periods"),
    (r"gamma_(\d)$", r"ls\1.gamma"),
    (r"attn\.[qv]_bias$", "attn.qkv.bias"),
    (r"mlp\.fc1_g\.", "mlp.w1."),
    (r"mlp\.fc1_x\.", "mlp.w2."),
    (r"(head\.blocks\.\d+\.mlp)\.fc2\.", r"\1.w3."),
    (r"^text\.tower\.model\.text_projection$", "backbone.text_model.head.linear_projection.weight"),
    (r"^text\.tower\.model\.", TEXT),
    (r"transformer\.resblocks\.", "blocks."),
    (r"ln_1\.", "attention_norm."),
    (r"ln_2\.", "ffn_norm."),
    (r"attn\.in_proj_weight$", "attention.qkv.weight"),
    (r"attn\.out_proj\.", "attention.proj."),
    (r"mlp\.c_fc\.", "feed_forward.fc1."),
    (r"mlp\.c_proj\.", "feed_forward.fc2."),
    (r"^aggregation\.cost_embedding\.", "corr_embed."),
    (r"^aggregation\.image_guidance\.", "vis_guidance_projection.0."),
    (r"^aggregation\.text_guidance\.", "text_guidance_projection.0."),
    (r"^aggregation\.spatial\.(\d+)\.", r"aggregator.\1.spatial_agg."),
    (r"^aggregation\.classwise\.(\d+)\.", r"aggregator.\1.class_agg."),
    (r"^(upsampler\..*)\.first_norm\.", r"\1.block.0."),
    (r"^(upsampler\..*)\.first\.", r"\1.block.2."),
    (r"^(upsampler\..*)\.second_norm\.", r"\1.block.3."),
    (r"^(upsampler\..*)\.second\.", r"\1.block.5."),
    (r"^upsampler\.query_conv\.", "upsampler.cross_decode.conv2d."),
    (r"^upsampler\.query_gain$", _ATTENTION + "norm_q.weight"),
    (r"^upsampler\.key_norm\.", _ATTENTION + "norm_k."),
    (r"^upsampler\.(?:query|key)_projection\.", _ATTENTION + "attention.in_proj_"),
    (r"^reduction\.first\.", "reduce_d.0."),
    (r"^reduction\.first_norm\.", "reduce_d.1."),
    (r"^reduction\.second\.", "reduce_d.3."),
    (r"^reduction\.second_norm\.", "reduce_d.4."),
    (r"^reduction\.last\.", "reduce_d.6."),
)

# Stored, but no output depends on them. A bias mask is folded into its bias.
_UNUSED = re.compile(
    rf"{re.escape(BACKBONE)}(mask_token|blocks\.\d+\.attn\.qkv\.bias_mask)"
    rf"|{re.escape(_ATTENTION)}attention\.out_proj\.(weight|bias)"
)


class _Packing(NamedTuple):
    stored_shape: Callable[[torch.Size], tuple[int, ...]]
    unpack: Callable[[Tensor], Tensor]


def _third(index: int) -> _Packing:
    return _Packing(lambda shape: (3 * shape[0], *shape[1:]), lambda stored: stored.chunk(3)[index].clone())


_AS_IT_IS = _Packing(tuple, lambda stored: stored)
_POINTWISE = _Packing(lambda shape: (*shape, 1, 1), lambda convolution: convolution.flatten(1))
_PACKINGS = {
    r"attn\.q_bias$|^upsampler\.query_projection\.": _third(0),
    r"^upsampler\.key_projection\.": _third(1),
    r"attn\.v_bias$": _third(2),
    r"^reduction\.(first|second|last)\.weight$": _POINTWISE,
    r"^upsampler\..*(encoder\.0|\.first|\.second)\.weight$": _POINTWISE,
    # The first half is aligned with the class token, the second with patches.
    r"\.text_projection$": _Packing(lambda shape: (2 * shape[1], shape[0]), lambda both: both.chunk(2)[1].T),
}


def translate(published: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Fill a state dict like `wanted` (which may be on the meta device) from one in the authors' layout."""
    state, read = {}, set()
    for ours, like in wanted.items():
        if ours.endswith("attn.k_bias"):
            state[ours] = torch.zeros(like.shape)
        elif ours.endswith(".attn_mask"):
            state[ours] = torch.full(like.shape, -torch.inf).triu(1)
        else:
            theirs = _their_name(ours)
            packing = next((packing for name, packing in _PACKINGS.items() if re.search(name, ours)), _AS_IT_IS)
            stored = _stored(published, theirs, packing.stored_shape(like.shape))
            if f"{theirs}_mask" in published:
                stored = stored * _stored(published, f"{theirs}_mask", tuple(stored.shape))
            state[ours] = packing.unpack(stored).to(like.dtype).contiguous()
            read.add(theirs)
    if unexpected := [key for key in published if key not in read and not _UNUSED.fullmatch(key)]:
        others = f" and {len(unexpected) - 1} more" if len(unexpected) > 1 else ""
        raise InputError(f"The checkpoint has the unexpected weight {unexpected[0]}{others}. Give the published file.")
    return state


def _their_name(ours: str) -> str:
    for pattern, replacement in _RENAMES:
        ours = re.sub(pattern, replacement, ours)
    return ours


def _stored(published: Mapping[str, Tensor], key: str, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(published.get(key), Tensor):
        raise InputError(f"The checkpoint lacks the weight {key}. Give the whole published file.")
    if published[key].shape != shape:
        raise InputError(
            f"The checkpoint's {key} has shape {tuple(published[key].shape)}, not {shape}. "
            "Give the published file for ViT-L/16."
        )
    return published[key].detach()
