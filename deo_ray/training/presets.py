"""From key=value words to a checked job, through Hydra's presets."""

import difflib
from collections.abc import Sequence
from importlib import import_module, resources
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from deo_ray.errors import InputError
from deo_ray.training.config import flattened

JOBS = {
    "pretrain": ("deo_ray.training.pretrain", "PretrainJob"),
    "finetune": ("deo_ray.training.finetune", "FinetuneJob"),
    "train-cafe": ("deo_ray.training.cafe", "CafeJob"),
}
NOTHING = ("", "null", "none")


def preset_names(group: str) -> list[str]:
    files = (resources.files("deo_ray.conf") / group).iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def parse_words(words: Sequence[str]) -> dict[str, Any]:
    """Values stay text until the schema types them, so a path with spaces or commas needs no quoting."""
    settings: dict[str, Any] = {}
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not equals or not key:
            raise InputError(f"{word!r} is not a setting. Write key=value, such as train.steps=100")
        try:
            settings[key] = yaml.safe_load(text) if text.startswith("[") else None if text.lower() in NOTHING else text
        except yaml.YAMLError:
            raise InputError(f"{word!r} is not a list. Write it like key=[1,2]") from None
    return settings


def apply_settings(config: DictConfig, settings: dict[str, Any]) -> Any:
    """The config's dataclass with these settings, each checked against its type."""
    known = flattened(OmegaConf.to_container(config))  # type: ignore[arg-type]
    for key, value in settings.items():
        if key not in known:
            near = [name for name in known if name.startswith(f"{key}.") or name.endswith(f".{key}")]
            near = near or difflib.get_close_matches(key, known, 3)
            raise InputError(
                f"unknown key {key!r}. "
                + (f"Did you mean {' or '.join(near)}?" if near else f"The keys are: {', '.join(known)}")
            )
        if isinstance(known[key], list) and isinstance(value, str):
            value = [entry.strip() for entry in value.split(",")]
        try:
            OmegaConf.update(config, key, value.replace("${", r"\${") if isinstance(value, str) else value, merge=False)
        except OmegaConfBaseException as error:
            raise InputError(f"{key}={value}: {str(error).splitlines()[0]}") from None
    try:
        return OmegaConf.to_object(config)
    except OmegaConfBaseException as error:
        raise InputError(str(error).splitlines()[0]) from None


def compose_job(name: str, settings: dict[str, Any]) -> Any:
    if name not in JOBS:
        raise InputError(f"the job is one of {', '.join(JOBS)}, not {name!r}")
    module, schema = JOBS[name]
    settings = dict(settings)
    preset = str(settings.pop("preset", "small")).lower()
    if preset not in preset_names(name):
        raise InputError(f"preset={preset} is not one of {', '.join(preset_names(name))}")
    if "train.epochs" in settings:
        settings.setdefault("train.steps", None)  # or the preset's steps would override it
    ConfigStore.instance().store(f"{name}_schema", getattr(import_module(module), schema))
    with initialize_config_module("deo_ray.conf", version_base="1.3"):
        config = compose(f"{name}_schema", [f"+{name}@_global_={preset}"])
    return apply_settings(config, settings | {"preset": preset})
