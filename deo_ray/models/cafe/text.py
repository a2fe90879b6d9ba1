"""From class names to unit vectors in the patches' space."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deo_ray.classes import MAX_PROMPTED_CLASSES
from deo_ray.errors import InputError, LimitError
from deo_ray.models.cafe.config import CafeConfig
from deo_ray.models.cafe.towers import DinoTxtTower, MiniLmTower, Tower
from deo_ray.models.cafe.weights import is_frozen

# The paper's Table 8.
TEMPLATES = (
    "a photo of {}",
    "an image of {}",
    "a photograph of {}",
    "a picture of {}",
    "a photo of a {}",
    "an image of a {}",
    "a photo of the {}",
    "an image of the {}",
    "a close-up photo of {}",
    "a cropped image featuring {}",
)
CACHED_PHRASES = 4096

# Shared by all models, because a lock inside a module would stop it being copied or pickled.
_cache_lock = threading.Lock()


def check_class_count(count: int) -> None:
    if not count:
        raise InputError('No classes were given. Name at least one, for example "road".')
    if count > MAX_PROMPTED_CLASSES:
        raise LimitError(f"{count} classes were given and the limit is {MAX_PROMPTED_CLASSES}. Merge or drop some.")


def phrasings(names: Sequence[str | Sequence[str]]) -> list[list[str]]:
    """Each class as a list of tidied phrases, once the names are known to be usable."""
    if isinstance(names, str):
        raise InputError(f"The classes are one string. Give a list of names, such as [{names!r}].")
    check_class_count(len(names))
    classes = [[" ".join(phrase.split()) for phrase in ([name] if isinstance(name, str) else name)] for name in names]
    seen = set()
    for number, phrases in enumerate(classes, 1):
        if not phrases or not all(phrases):
            raise InputError(f"Class {number} has a blank name. Name it or remove it.")
        if any("\ud800" <= letter <= "\udfff" for letter in "".join(phrases)):
            raise InputError(f"The name of class {number} is not valid text. Give it in UTF-8.")
        meaning = frozenset(phrase.lower() for phrase in phrases)
        if meaning in seen:
            raise InputError(f"The class {phrases[0]!r} is given twice. Name each class once.")
        seen.add(meaning)
    return classes


class TextEncoder(nn.Module):
    def __init__(self, config: CafeConfig, width: int) -> None:
        super().__init__()
        self.tower: Tower
        self.projection: nn.Module
        if config.text_tower == "dinotxt":
            self.tower, self.projection = DinoTxtTower(config.text_depth, width), nn.Identity()
        else:
            self.tower, self.projection = MiniLmTower(config.text_depth), nn.Linear(MiniLmTower.width, width)
        self._cache: OrderedDict[str, Tensor] = OrderedDict()

    def forward(self, names: Sequence[str | Sequence[str]]) -> Tensor:
        """(K, D) unit vectors. A class's phrasings count equally."""
        classes = phrasings(names)
        phrases = [phrase for phrases in classes for phrase in phrases]
        if is_frozen(self.tower):
            weight = next(self.tower.parameters())
            vectors = torch.stack([self._remembered(phrase) for phrase in phrases]).to(weight)
        else:
            self.forget()
            vectors = self._ensemble(phrases)
        vectors = F.normalize(self.projection(vectors), dim=-1)
        means = [group.mean(0) for group in vectors.split([len(phrases) for phrases in classes])]
        return F.normalize(torch.stack(means), dim=-1)

    def tokenise(self, phrase: str) -> list[list[int]]:
        """The token ids of a phrase in each template."""
        prompts = [self.tower.tokenise(template.format(phrase)) for template in TEMPLATES]
        longest = max(map(len, prompts))
        if longest > self.tower.longest_prompt:
            raise InputError(
                f"The class {phrase[:40]!r}... is too long: its prompt has {longest} tokens "
                f"and the text tower reads {self.tower.longest_prompt}. Shorten it."
            )
        return prompts

    def forget(self) -> None:
        """Empty the cache of phrases, whose vectors are stale once the tower's weights change."""
        with _cache_lock:
            self._cache.clear()

    def _ensemble(self, phrases: Sequence[str]) -> Tensor:
        """(phrases, tower width): the mean over the templates."""
        prompts = [prompt for phrase in phrases for prompt in self.tokenise(phrase)]
        return self.tower(prompts).unflatten(0, (-1, len(TEMPLATES))).mean(1)

    def _remembered(self, phrase: str) -> Tensor:
        with _cache_lock:
            if phrase in self._cache:
                self._cache.move_to_end(phrase)
                return self._cache[phrase]
        # Alone and without autocast, so that the vector does not depend on the call that first asked for it.
        with torch.autocast(next(self.tower.parameters()).device.type, enabled=False):
            vector = self._ensemble([phrase])[0].cpu()
        with _cache_lock:
            self._cache[phrase] = vector
            if len(self._cache) > CACHED_PHRASES:
                self._cache.popitem(last=False)
        return vector

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.forget()
        super()._load_from_state_dict(*args, **kwargs)
