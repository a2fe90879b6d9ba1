"""Models from published state dicts, and the starting point for new training."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

from deo_ray.errors import InputError
from deo_ray.models.anyup import AnyUp
from deo_ray.models.cafe.aggregation import Aggregation
from deo_ray.models.cafe.config import CafeConfig
from deo_ray.models.cafe.layout import BACKBONE, HEAD, TEXT, translate
from deo_ray.models.cafe.model import CafeDino
from deo_ray.models.cafe.reduction import Reduction
from deo_ray.models.cafe.towers import MINILM, MiniLmTower

# For each kind of file: how its keys begin, and where they lie in the authors' whole checkpoint.
_KINDS = {
    "cafe": (("corr_embed.", "aggregator."), ""),
    "dinotxt": (("text_model.", "visual_model.head."), "backbone."),
    "dinov3": (("storage_tokens", "rope_embed."), BACKBONE),
    "anyup": (("key_features_encoder.", "cross_decode."), "upsampler."),
}
_ENCODER_SETTINGS = ("image_encoder", "image_depth", "head_depth", "text_tower", "text_depth")
_AGGREGATION_SETTINGS = (
    "aggregate",
    "aggregation_layers",
    "aggregation_width",
    "class_attention",
    "reduce_first",
    "tokens",
)


def recognise(state: Mapping[str, Tensor]) -> str | None:
    """Which published file this is: "cafe", "dinotxt", "dinov3", "anyup", or None."""
    keys = [_unwrapped(key) for key in state if isinstance(key, str)]
    return next((kind for kind, (marks, _) in _KINDS.items() if any(key.startswith(marks) for key in keys)), None)


def from_published(states: Sequence[Mapping[str, Tensor]]) -> CafeDino:
    """The authors' model from their checkpoint, or the baseline from Meta's files and, optionally, AnyUp's.

    The model is in eval mode, and shares memory with the state dicts.
    """
    files = _by_kind(states)
    merged = {
        prefix + _unwrapped(key): value
        for kind, (_, prefix) in _KINDS.items()
        for key, value in files.get(kind, {}).items()
    }
    if "cafe" in files:
        config = CafeConfig(class_attention="heads", aggregation_layers=_depth(merged, "aggregator."))
    elif "dinotxt" not in files:
        raise InputError(
            "Meta's DINOv3.txt file (the vision head and text encoder) is missing. "
            "Give it together with the DINOv3 ViT-L/16 backbone, or give the CAFe-DINO checkpoint alone."
        )
    elif not any(key.startswith(BACKBONE) for key in merged):
        raise InputError("The DINOv3.txt file holds no image backbone. Give Meta's DINOv3 ViT-L/16 file with it.")
    else:
        config = CafeConfig(aggregate=False, tokens="head", keep_upsampler="anyup" in files)
    config = replace(
        config,
        image_depth=_depth(merged, f"{BACKBONE}blocks."),
        head_depth=_depth(merged, f"{HEAD}blocks."),
        text_depth=_depth(merged, f"{TEXT}blocks."),
    )
    with torch.device("meta"):
        model = CafeDino(config)
    model.load_state_dict(translate(merged, model.state_dict()), assign=True)
    return model.eval()


def start_training(config: CafeConfig, source: CafeDino | None) -> CafeDino:
    """A model in training mode, with pretrained encoders and a new aggregation.

    A source gives its encoders and its upsampler, if it has one, whose settings replace those in `config`. It also
    gives its aggregation if every setting of that agrees. Those weights are shared with the source, not copied.
    """
    if source is None:
        return _with_downloaded_encoders(config)
    config = replace(config, **{name: getattr(source.config, name) for name in _ENCODER_SETTINGS})
    if source.upsampler is not None:
        config = replace(config, upsampler_width=source.config.upsampler_width)
    with torch.device("meta"):
        model = CafeDino(config)
    state = source.state_dict()
    new: dict[str, nn.Module] = {}
    if model.upsampler is not None and source.upsampler is None:
        new["upsampler"] = AnyUp(config.upsampler_width)
    if config.aggregate and any(getattr(config, n) != getattr(source.config, n) for n in _AGGREGATION_SETTINGS):
        new["aggregation"] = Aggregation(config, model.image.width)
        new["reduction"] = Reduction(config.aggregation_width)
    state |= nn.ModuleDict(new).to(source.logit_scale.device).state_dict()
    model.load_state_dict({key: state[key] for key in model.state_dict()}, assign=True)
    return model


def _with_downloaded_encoders(config: CafeConfig) -> CafeDino:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    if config.text_tower != "minilm" or config.head_depth:
        raise InputError(
            "DINOv3.txt's weights are gated, so they are not downloaded. "
            "Import them and start from that bundle, or use the small preset."
        )
    model = CafeDino(config)
    tower = model.text.tower
    assert isinstance(tower, MiniLmTower)
    try:
        image_state = timm.create_model(config.image_encoder, pretrained=True, num_classes=0).state_dict()
        text_state = load_file(hf_hub_download(MINILM, "model.safetensors"))
        tower.set_tokeniser(Path(hf_hub_download(MINILM, "tokenizer.json")).read_bytes())
    except Exception as error:  # the hub's clients raise errors of many unrelated types
        raise InputError(
            f"{config.image_encoder} and {MINILM} could not be downloaded ({error}). "
            "Check the connection to Hugging Face, or start from a bundle."
        ) from error
    for module, state, setting in ((model.image.backbone, image_state, "image"), (tower.model, text_state, "text")):
        if missing := [name for name, _ in module.named_parameters() if name not in state]:
            raise InputError(f"The pretrained {setting} encoder has no {missing[0]}. Lower {setting}_depth.")
        module.load_state_dict(state, strict=False)  # a shallower encoder takes the first blocks
    return model


def _by_kind(states: Sequence[Mapping[str, Tensor]]) -> dict[str, Mapping[str, Tensor]]:
    files = {}
    for number, state in enumerate(states, 1):
        kind = recognise(state)
        if kind is None:
            raise InputError(f"File {number} is not a CAFe-DINO, DINOv3.txt, DINOv3 or AnyUp checkpoint. Leave it out.")
        if kind in files:
            raise InputError(f"Two of the files are {kind} checkpoints. Give one of each kind.")
        files[kind] = state
    if "cafe" in files and len(files) > 1:
        raise InputError("The CAFe-DINO checkpoint holds every part of the model. Give it alone.")
    return files


def _unwrapped(key: str) -> str:
    """The key without what torch.compile and DistributedDataParallel put before it."""
    return re.sub(r"^(_orig_mod\.|module\.)+", "", key)


def _depth(state: Mapping[str, Tensor], prefix: str) -> int:
    """How many numbered blocks follow the prefix. At least one, so that strict reading names what is missing."""
    return max(1, len({found[1] for key in state if (found := re.match(rf"{re.escape(prefix)}(\d+)\.", key))}))
