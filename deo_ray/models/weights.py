"""Reading other people's weight files without running their code, and loading them strictly."""

import argparse
import hashlib
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from deo_ray import storage
from deo_ray.errors import InputError

State = dict[str, Tensor]
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")
_HUB_NAME = re.compile(r"(?:hf://)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w.-]+))?(?:/(?P<file>.+))?")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _only_weight_file(files: list[str], source: str) -> str:
    found = [file for file in files if file.endswith(WEIGHT_SUFFIXES)]
    found = [file for file in found if file.endswith(".safetensors")] or found
    if len(found) != 1:
        raise InputError(f"{source} holds {len(found)} weight files. Name the one to use: {', '.join(found[:5])}")
    return found[0]


def _from_hub(source: str, repo: str, revision: str | None, file: str | None) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache

    try:
        file = file or _only_weight_file(list_repo_files(repo, revision=revision), source)
        cached = try_to_load_from_cache(repo, file, revision=revision)  # so that a run can start offline
        return Path(cached if isinstance(cached, str) else hf_hub_download(repo, file, revision=revision))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{source} is not a local file, and Hugging Face did not give it ({type(error).__name__}). "
            "A gated model needs its licence accepted and HF_TOKEN set; or download it and give its path"
        ) from error


@contextmanager
def fetched(source: str) -> Iterator[Path]:
    """The weight file at a path, folder, bucket, web address or Hugging Face name (owner/repo[@revision][/file])."""
    if source.startswith(("https://", "http://")):
        with TemporaryDirectory() as folder:
            path = Path(folder) / (storage.name(source.split("?")[0]) or "weights")
            try:
                torch.hub.download_url_to_file(source, str(path))
            except OSError as error:
                raise InputError(f"cannot download {source.split('?')[0]}: {error}") from error
            yield path
    elif hub := _hub_name(source):
        yield _from_hub(source, **hub.groupdict())
    else:
        url = storage.absolute(source)
        storage.check_bucket(url)
        if storage.is_folder(url):
            url = _only_weight_file(list(storage.list_files(url)), source)
        with storage.reading(url) as path:
            yield path


def _hub_name(source: str) -> re.Match[str] | None:
    """owner/repo reads like a relative path. It is one if the folder exists or the second part names a file."""
    hub = _HUB_NAME.fullmatch(source)
    return None if not hub or Path(source.split("/")[0]).exists() or hub["repo"].endswith(WEIGHT_SUFFIXES) else hub


def absolute_source(source: str) -> str:
    return source if source.startswith(("https://", "http://")) or _hub_name(source) else storage.absolute(source)


def read_checkpoint(source: str, expected_sha256: str | None = None) -> tuple[Any, str]:
    """A weight file's content and its SHA-256, which is checked where it is given or is part of the file's name."""
    with fetched(source) as path:
        digest = sha256(path)
        named = re.search(r"[0-9a-f]{64}", path.name)
        if (expected := expected_sha256 or (named and named[0])) and digest != expected.lower():
            raise InputError(f"{source} has SHA-256 {digest}, not {expected}. Download it again")
        try:
            if path.suffix == ".safetensors":
                return load_file(path), digest
            with torch.serialization.safe_globals([argparse.Namespace]):
                return torch.load(path, map_location="cpu", weights_only=True), digest
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{source} is not plain weights: it is damaged, or holds code, which is never run"
            ) from error
        except (SafetensorError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
            raise InputError(f"{source} is not a readable weight file: {error}") from error


def load_strictly(module: nn.Module, state: Mapping[str, Tensor], source: str) -> None:
    """Every weight of the module comes from state, and state holds nothing else."""
    wanted = module.state_dict()
    problems = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "of the wrong shape": [key for key in wanted if key in state and state[key].shape != wanted[key].shape],
    }
    if found := [f"{len(keys)} {problem} ({', '.join(keys[:3])})" for problem, keys in problems.items() if keys]:
        raise InputError(f"the weights in {source} do not fit the model: {'; '.join(found)}")
    module.load_state_dict({key: state[key].to(wanted[key].dtype) for key in wanted}, assign=True)


def load_timm_vit(vit: nn.Module, name: str, source: str | None, expected_sha256: str | None = None) -> str:
    """Fill a ViT of timm's from its own repository, or from a copy in timm's or Meta's layout. Gives the SHA-256."""
    from timm.models import eva, get_pretrained_cfg, vision_transformer

    source = source or f"hf://{get_pretrained_cfg(name).hf_hub_id}/model.safetensors"
    state, digest = read_checkpoint(source, expected_sha256)
    if not isinstance(state, dict):
        raise InputError(f"{source} holds no named weights")
    if any(key.endswith("qkv.bias_mask") for key in state) and isinstance(vit, eva.Eva) and "_qkvb" not in name:
        # timm's filter would drop them without complaint.
        biases = [value for key, value in state.items() if key.endswith("qkv.bias")]
        if any(bias.any() for bias in biases):
            raise InputError(f"{source} has qkv biases and {name} has none. Use timm's _qkvb variant of that name")
    if "mask_token" in state:
        state = (eva if isinstance(vit, eva.Eva) else vision_transformer).checkpoint_filter_fn(state, vit)
    load_strictly(vit, state, source)
    return digest
