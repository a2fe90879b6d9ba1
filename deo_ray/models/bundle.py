"""A bundle is the whole model: a folder with model.json and safetensors. It loads strictly, offline, with no pickle."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from deo_ray import storage
from deo_ray.errors import InputError
from deo_ray.models import CARD
from deo_ray.models.backbone import BackboneConfig
from deo_ray.models.blank import blank_weights
from deo_ray.models.card import FORMAT_VERSION, ModelCard
from deo_ray.models.heads import HeadConfig, TaskModel, build_backbone
from deo_ray.models.weights import load_strictly, sha256


@dataclass
class Bundle:
    model: Any
    card: ModelCard


def _weights_url(url: str, card: ModelCard) -> str:
    # Named by content, so a card never points at weights that a later, unfinished save has replaced.
    return f"{url}/weights-{card.weights_sha256[:12]}.safetensors"


def build_model(card: ModelCard) -> nn.Module:
    if card.kind == "cafe":
        from deo_ray.models.cafe.config import CafeConfig
        from deo_ray.models.cafe.model import CafeDino

        with torch.device("meta"):
            return CafeDino(CafeConfig(**card.architecture))
    with blank_weights():
        backbone = build_backbone(BackboneConfig(**card.architecture["backbone"]))
        return backbone if card.kind == "backbone" else TaskModel(backbone, HeadConfig(**card.architecture["head"]))


def save_bundle(location: storage.Location, model: nn.Module, card: ModelCard) -> ModelCard:
    url = storage.absolute(location)
    previous = _weights_url(url, read_card(url)) if storage.exists(f"{url}/{CARD}") else None
    with storage.scratch_folder(f"{url}/{CARD}") as folder:
        path = folder / "weights.safetensors"
        save_file({key: value.detach().cpu().contiguous() for key, value in model.state_dict().items()}, path)
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask and leaves it private
        card = replace(card, weights_sha256=sha256(path))
        storage.publish(path, _weights_url(url, card))
    storage.write_json(f"{url}/{CARD}", asdict(card))
    if previous and previous != _weights_url(url, card):
        storage.remove(previous)
    return card


def read_card(location: storage.Location) -> ModelCard:
    url = storage.absolute(location)
    storage.check_bucket(url)
    if not storage.exists(f"{url}/{CARD}"):
        cure = (
            f"Did you mean {url}/model?"
            if storage.exists(f"{url}/model/{CARD}")
            else "Make one with `deo-ray import` or a training run"
        )
        raise InputError(f"{url} is not a model bundle: it has no {CARD}. {cure}")
    return storage.read_record(f"{url}/{CARD}", ModelCard, FORMAT_VERSION)


def open_bundle(location: storage.Location, device: torch.device | str = "cpu", low_precision: bool = False) -> Bundle:
    card = read_card(location)
    if low_precision and card.kind != "cafe" and torch.device(device).type == "cpu":
        raise InputError("on a CPU, --low-precision is for CAFe-DINO only")
    weights = _weights_url(storage.absolute(location), card)
    try:
        model = build_model(card)
    except (TypeError, KeyError) as error:
        raise InputError(f"the architecture in {location}/{CARD} is damaged: {error}") from None
    with storage.reading(weights) as path:
        if sha256(path) != card.weights_sha256:
            raise InputError(f"{weights} does not match the checksum in {CARD}: it is damaged or was replaced")
        state = load_file(path)
    if card.kind == "cafe":
        model.load_state_dict(state, assign=True)  # its tokeniser is a buffer whose size only the file knows
    else:
        load_strictly(model, state, weights)
    bundle = Bundle(model.to(device).eval(), card)
    if low_precision and card.kind == "cafe":
        bundle.model.use_low_precision()
    elif low_precision:
        bundle.model.forward = torch.autocast("cuda", torch.bfloat16)(bundle.model.forward)
    return bundle


def load(url: storage.Location) -> nn.Module:
    """The model in a bundle, in eval mode. It takes normalised input; `model.card` says how to normalise."""
    bundle = open_bundle(url)
    bundle.model.card = bundle.card
    return bundle.model


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
