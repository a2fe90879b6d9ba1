"""Commands on models: evaluate, compare, analyse, import and export."""

import json
from typing import Annotated

from typer import Argument, Option

from deo_ray.cli import options as o
from deo_ray.errors import InputError

ShardSet = Annotated[str, Argument(metavar="SHARDS")]


def evaluate(
    model: o.Model,
    shards: ShardSet,
    split: Annotated[str | None, Option(help="By default test; for a backbone, five folds over every sample.")] = None,
    as_json: o.Json = False,
    out: Annotated[
        str | None, Option(help="A folder for the JSON and the pictures; by default a temporary one.")
    ] = None,
    classes: o.PromptedClasses = None,
    threshold: Annotated[
        float | None, Option(help="For CAFe-DINO: score the background class, as what falls below this.")
    ] = None,
) -> None:
    """Score a model on labelled shards. A bare backbone gets k-NN and linear probes."""
    from tempfile import mkdtemp

    from deo_ray.console import say
    from deo_ray.recipes.metrics import METRICS
    from deo_ray.training import evaluation
    from deo_ray.training.evaluation_files import write_evaluation

    outcome = evaluation.evaluate(model, shards, split, o.typed_list(classes), threshold)
    result = outcome.result
    if as_json:
        print(json.dumps(result, indent=1))
    elif "classes" in result:
        print(f"{result['protocol']['samples']} samples of {result['protocol']['split']}")
        o.print_table(
            ["class", "IoU", "F1", "accuracy", "count"],
            ([name, *own.values()] for name, own in result["classes"].items()),
        )
        o.print_table(
            ["score", "model", "majority class"],
            ([m, result[m], result["majority_baseline"][m]] for m in METRICS if m in result),
        )
    else:
        print(
            f"{result['samples']} samples, {result['protocol']['probe']}: linear probe {result['linear']:.1%}, "
            f"k-NN {result['knn']:.1%}"
        )
    if out or outcome.examples:
        say(f"wrote {', '.join(write_evaluation(outcome, out or mkdtemp(prefix='deo-ray-')))}")


def compare(results: Annotated[list[str], Argument(metavar="JSON...")], metric: str | None = None) -> None:
    """Rank results of `evaluate --json`, if they were scored by the same protocol."""
    from deo_ray.training.evaluation import rank

    metric, ranking = rank(results, metric)
    o.print_table(["model", metric], ranking)


def analyse(
    model: o.Model,
    shards: ShardSet,
    teacher: Annotated[
        str | None, Option(help="timm's name of the ViT to compare with; by default the model's teacher.")
    ] = None,
    teacher_weights: str | None = None,
    country: Annotated[str, Option(help="The ISO code of the grid that carbon is reckoned for.")] = "USA",
) -> None:
    """A backbone's likeness to its teacher (linear CKA), and its speed, memory, FLOPs, energy and carbon."""
    from deo_ray.training.analysis import analyse_backbone

    print(json.dumps(analyse_backbone(model, shards, teacher, teacher_weights, country), indent=1))


def import_(
    places: Annotated[
        list[str], Argument(metavar="CHECKPOINT... DEST", help="Paths, URLs or Hugging Face names; then the bundle.")
    ],
    overwrite: o.Overwrite = False,
) -> None:
    """Make a bundle of published weights. No code in them is run."""
    from deo_ray.models.importing import import_checkpoints

    if len(places) < 2:
        raise InputError("give the checkpoint and then the destination: deo-ray import CHECKPOINT DEST")
    print(f"{places[-1]}: a {import_checkpoints(places[:-1], places[-1], overwrite).kind} bundle")


def export(
    model: o.Model,
    destination: o.Destination,
    layout: Annotated[str, Option("--format", help="torchgeo (the trunk) or onnx (a head).")],
    overwrite: o.Overwrite = False,
) -> None:
    """Write a model for other tools, checked against our own outputs."""
    from deo_ray.models.exporting import export_model

    print(f"{destination}: its outputs match ours to {export_model(model, destination, layout.lower(), overwrite):.1e}")
