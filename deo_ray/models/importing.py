"""Published checkpoints to bundles. The layout is recognised from the keys."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from deo_ray import __version__, storage
from deo_ray.errors import InputError
from deo_ray.models import CARD, published
from deo_ray.models.bundle import save_bundle
from deo_ray.models.card import IMAGENET, ModelCard
from deo_ray.models.weights import State, read_checkpoint


def _weights_in(content: Any, source: str) -> State:
    for key in ("student", "model", "state_dict"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not (isinstance(content, dict) and content and all(isinstance(value, Tensor) for value in content.values())):
        raise InputError(f"{source} holds no weights in a known layout")
    return content


def import_checkpoints(sources: Sequence[str], destination: storage.Location, overwrite: bool = False) -> ModelCard:
    """DEO's weights or CAFe-DINO's; or Meta's DINOv3.txt and backbone files together, with AnyUp's if wanted."""
    url = storage.absolute(destination)
    storage.check_bucket(url)
    if storage.exists(f"{url}/{CARD}") and not overwrite:
        raise InputError(f"{url} already holds a model. Give --overwrite to replace it")
    contents, digests = zip(*map(read_checkpoint, sources), strict=True)
    states = [_weights_in(content, source) for content, source in zip(contents, sources, strict=True)]
    model: Any
    if len(states) == 1 and published.is_deo(states[0]):
        model, card = published.from_published(states[0], sources[0])
    else:
        from deo_ray.models.cafe import published as cafe

        for source, state in zip(sources, states, strict=True):
            if cafe.recognise(state) is None:
                raise InputError(
                    f"{source} is not DEO, CAFe-DINO, DINOv3.txt, DINOv3 or AnyUp. "
                    f"Its first key is {next(iter(state))!r}"
                )
        model = cafe.from_published(states)
        card = ModelCard("cafe", asdict(model.config), [IMAGENET], model.config.window)
    # A download link's query is a credential.
    origins = {storage.name(source.split("?")[0]): digest for source, digest in zip(sources, digests, strict=True)}
    return save_bundle(url, model, replace(card, provenance={"deo_ray": __version__, "imported_sha256": origins}))
