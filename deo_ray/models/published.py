"""The published layouts of DEO's weights: TorchGeo's, and the authors' training checkpoints."""

import re
from collections.abc import Mapping
from dataclasses import asdict, replace

import torch
from torch import Tensor

from deo_ray.errors import InputError
from deo_ray.models.backbone import STUDENTS, BackboneConfig
from deo_ray.models.blank import blank_weights
from deo_ray.models.card import AERIAL, MULTISPECTRAL, SENTINEL2_RGB, ModelCard
from deo_ray.models.swin import SwinStudent
from deo_ray.models.weights import State, load_strictly
from deo_ray.models.window_attention import relative_offsets

# Published prefix: ours.
_PREFIXES = {
    "conv_ms.0.": "multispectral_stem.conv.",
    "conv_ms.2.": "multispectral_stem.norm.",
    "conv_rgb.0.": "rgb_stem.conv.",
    "conv_rgb.2.": "rgb_stem.norm.",
    **{f"features.{2 * stage}.": f"stages.{stage}." for stage in range(4)},
    **{f"features.{2 * stage + 1}.": f"merges.{stage}." for stage in range(3)},
}
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.|backbone\.|feat_extr\.)+")
_PRETRAINING_HEADS = re.compile(r"(head_ms|cls_head|patch_head_late|patch_head_mid)\.mlp\.[024]\.(weight|bias)")
_INDEX = "relative_position_index"


def _renamed(key: str, prefixes: Mapping[str, str]) -> str:
    return next((new + key.removeprefix(old) for old, new in prefixes.items() if key.startswith(old)), key)


def our_key(published: str) -> str:
    return _renamed(_WRAPPERS.sub("", published), _PREFIXES)


def is_deo(state: Mapping[str, Tensor]) -> bool:
    return any("conv_ms." in key or "conv_rgb." in key for key in state)


def _position_index(window: int) -> Tensor:
    return torch.from_numpy(relative_offsets(window, window, window)).flatten()


def _read_config(state: State, source: str) -> BackboneConfig:
    try:
        tables = [state[f"stages.{stage}.0.attn.relative_position_bias_table"] for stage in range(4)]
        width = len(state["stages.0.0.norm1.weight"])
    except KeyError as error:
        raise InputError(f"the weights in {source} do not fit the model: {error} is missing") from None
    depths = [len({key.split(".")[2] for key in state if key.startswith(f"stages.{stage}.")}) for stage in range(4)]
    # Depths come from the known sizes where the width is known, so that a missing last block is noticed.
    known = next(
        (c for c in STUDENTS.values() if c.family == "swin" and c.width == width), BackboneConfig("swin", width, depths)
    )
    return replace(known, heads=[table.shape[1] for table in tables], window=(round(len(tables[0]) ** 0.5) + 1) // 2)


def from_published(published: Mapping[str, Tensor], source: str) -> tuple[SwinStudent, ModelCard]:
    state = {our_key(key): value for key, value in published.items()}
    state = {key: value for key, value in state.items() if not _PRETRAINING_HEADS.fullmatch(key)}
    config = _read_config(state, source)
    for key in [key for key in state if key.endswith(_INDEX)]:
        if not torch.equal(state.pop(key).flatten().long(), _position_index(config.window)):
            raise InputError(f"{source} has a {key} that is not torchvision's")
    with blank_weights():
        student = SwinStudent(config)
    load_strictly(student, state, source)
    return student.eval(), ModelCard(
        "backbone", {"backbone": asdict(config)}, [MULTISPECTRAL, SENTINEL2_RGB, AERIAL], 224
    )


def to_torchgeo(student: SwinStudent) -> State:
    theirs = {ours: published for published, ours in _PREFIXES.items()}
    state = {"feat_extr." + _renamed(key, theirs): value for key, value in student.state_dict().items()}
    tables = [key for key in state if key.endswith("relative_position_bias_table")]
    return state | {key.replace("bias_table", "index"): _position_index(student.config.window) for key in tables}
