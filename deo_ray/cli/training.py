"""The training commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from deo_ray.cli import options as o


def _train(name: str, words: list[str] | None) -> None:
    from deo_ray.demo import use_synthetic_data_if_none
    from deo_ray.distributed.train import run_job
    from deo_ray.training.presets import compose_job, parse_words

    job = compose_job(name, parse_words(words or []))
    use_synthetic_data_if_none(job)
    print(f"model: {run_job(job)}")


def pretrain(settings: o.Settings = None) -> None:
    """Pretrain DEO. The same command again resumes the run."""
    _train("pretrain", settings)


def finetune(settings: o.Settings = None) -> None:
    """Train a head for classification, segmentation or change on backbone=<bundle>."""
    _train("finetune", settings)


def train_cafe(settings: o.Settings = None) -> None:
    """Train CAFe-DINO on shards with masks."""
    _train("train-cafe", settings)


def sweep(settings: o.Settings = None) -> None:
    """Run sweep=<name or .yaml file> with Ray Tune, and write its report."""
    from deo_ray.distributed.tune import run_sweep
    from deo_ray.training.presets import parse_words
    from deo_ray.training.sweeps.definition import compose_sweep

    print(f"report: {run_sweep(compose_sweep(parse_words(settings or [])))}")


def demo(folder: Annotated[Path, Argument(metavar="[DIR]")] = Path("demo")) -> None:
    """From synthetic scenes to a finished map, with no data, bucket or GPU."""
    from deo_ray.demo import run_demo

    run_demo(folder)
