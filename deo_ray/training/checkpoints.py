"""Checkpoints hold whole tensors by name, so any number of workers and any ZeRO stage can resume from them."""

import re
from dataclasses import asdict, dataclass
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from deo_ray import storage
from deo_ray.errors import ChecksumError, InputError
from deo_ray.models.weights import sha256

FORMAT_VERSION = 1
MARKER, STATE = "checkpoint.json", "state.safetensors"


@dataclass
class Checkpoint:
    step: int  # steps taken
    updates: int  # of those, the ones that were not skipped
    identity: dict[str, Any]
    sha256: str = ""
    format_version: int = FORMAT_VERSION


def _url(run: str, step: int) -> str:
    return f"{run}/checkpoints/step-{step:09d}"


def _steps(run: str, file: str) -> list[int]:
    found = (re.search(rf"/step-(\d{{9}})/{file}$", url) for url in storage.list_files(f"{run}/checkpoints"))
    return sorted({int(match[1]) for match in found if match})


def latest(run: str) -> Checkpoint | None:
    """The newest checkpoint whose marker, written last, is there."""
    if not (steps := _steps(run, MARKER)):
        return None
    return storage.read_record(f"{_url(run, steps[-1])}/{MARKER}", Checkpoint, FORMAT_VERSION)


def check_unchanged(run: str, checkpoint: Checkpoint | None, identity: dict[str, Any]) -> None:
    before = checkpoint.identity if checkpoint else identity
    # A setting that a later release adds is absent from older checkpoints, and does not count as a change.
    if changed := [
        f"{key}: was {was}, now {identity.get(key)}" for key, was in before.items() if identity.get(key, was) != was
    ]:
        differences = "\n  ".join(changed)
        raise InputError(
            f"{run} holds a run with other settings:\n  {differences}\nRestore them to resume it, "
            "or give another run.name"
        )


def load_state(run: str, checkpoint: Checkpoint) -> dict[str, Tensor]:
    url = f"{_url(run, checkpoint.step)}/{STATE}"
    with storage.reading(url) as path:
        if sha256(path) != checkpoint.sha256:
            raise ChecksumError(f"{url} fails its checksum. Delete its folder to resume from the checkpoint before it")
        return load_file(path)


def save(run: str, checkpoint: Checkpoint, state: dict[str, Tensor], keep: int) -> None:
    with storage.writing(f"{_url(run, checkpoint.step)}/{STATE}") as path:
        save_file(state, path)
        checkpoint.sha256 = sha256(path)
    storage.write_json(f"{_url(run, checkpoint.step)}/{MARKER}", asdict(checkpoint))
    for step in set(_steps(run, ".+")) - set(_steps(run, MARKER)[-keep:]):
        storage.remove(f"{_url(run, step)}/{MARKER}")  # first, so that a half-deleted one is never chosen
        storage.remove(_url(run, step))
