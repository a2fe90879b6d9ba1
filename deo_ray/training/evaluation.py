"""Scoring a model on labelled shards, in validation and from the command line alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deo_ray import __version__, storage
from deo_ray.classes import UNLABELLED, Prompts, fold
from deo_ray.data.shards import Shards
from deo_ray.data.stream import in_order, own_share
from deo_ray.errors import InputError
from deo_ray.models.bundle import Bundle, best_device, open_bundle
from deo_ray.models.inference import encode_prompts, in_prompt_order, sliding_logits, with_other
from deo_ray.recipes import metrics
from deo_ray.recipes.base import Batch, sum_over_ranks
from deo_ray.training import probing

Predict = Callable[[Batch], Tensor]
EXAMPLES = 8


@dataclass
class Protocol:
    """How a model's outputs are set against a shard set's labels."""

    classes: list[str]
    relabel: Tensor  # from the shards' class index to the scored one
    predict: Predict
    notes: dict[str, Any] = field(default_factory=dict)


def _relabelling(stored: Sequence[str], scored: Sequence[str]) -> Tensor:
    index_of = {fold(name): index for index, name in enumerate(scored)}
    table = torch.full((UNLABELLED + 1,), UNLABELLED)
    table[: len(stored)] = torch.tensor([index_of.get(fold(name), UNLABELLED) for name in stored])
    return table


def _head_protocol(bundle: Bundle, shards: Shards) -> Protocol:
    card, manifest = bundle.card, shards.manifest
    if (card.kind, card.multilabel) != (manifest.task, manifest.multilabel):
        raise InputError(
            f"the model is for task={card.kind}, and the labels of {shards.url} are for task={manifest.task}"
        )
    known = [fold(name) for name in card.classes]
    strays = [name for name in manifest.classes if fold(name) not in known]
    if strays or (card.multilabel and known != [fold(name) for name in manifest.classes]):
        raise InputError(
            f"{shards.url} has the classes {', '.join(manifest.classes)}; the model has {', '.join(card.classes)}"
        )
    if card.resolution and manifest.resolution and not 1 / 1.5 < card.resolution / manifest.resolution < 1.5:
        raise InputError(
            f"the model was trained at {card.resolution:g} m a pixel, and {shards.url} is at {manifest.resolution:g} m"
        )
    profile = card.input_for(manifest.bands, manifest.units, shards.url)
    return Protocol(
        card.classes, _relabelling(manifest.classes, card.classes), lambda b: bundle.model(*b.model_inputs(profile))
    )


def _open_protocol(bundle: Bundle, shards: Shards, names: Sequence[str] | None, threshold: float | None) -> Protocol:
    """CAFe-DINO's: windows at half their size apart, with their logits averaged."""
    manifest, background = shards.manifest, shards.manifest.background
    if manifest.task != "segment":
        raise InputError(f"CAFe-DINO is scored on masks, and {shards.url} has none")
    classes = [name for name in manifest.classes if name != background]
    prompts = Prompts.parse(names or classes)
    if len(prompts.names) != len(classes):
        raise InputError(f"--classes needs a prompt for each of these, in order: {', '.join(classes)}")
    if threshold is not None and background is None:
        raise InputError(f"--threshold scores a background class, and {shards.url} has none")
    profile = bundle.card.input_for(manifest.bands, manifest.units, shards.url)
    window, text = bundle.card.tile, encode_prompts(bundle.model, prompts)

    def predict(batch: Batch) -> Tensor:
        logits = sliding_logits(lambda x: bundle.model(x, text), batch.model_inputs(profile)[0], window, window // 2)
        logits = in_prompt_order(logits, prompts)
        return logits if threshold is None else with_other(logits.softmax(1), threshold)

    scored = classes + ([background] if background and threshold is not None else [])
    rule = "none" if background is None else "ignored" if threshold is None else "below the threshold"
    notes = {
        "prompts": prompts.phrasings,
        "threshold": threshold,
        "background": rule,
        "window": window,
        "stride": window // 2,
    }
    return Protocol(scored, _relabelling(manifest.classes, scored), predict, notes)


def make_protocol(
    bundle: Bundle, shards: Shards, names: Sequence[str] | None = None, threshold: float | None = None
) -> Protocol:
    if bundle.card.kind == "cafe":
        return _open_protocol(bundle, shards, names, threshold)
    if names or threshold is not None:
        raise InputError("--classes and --threshold are for CAFe-DINO; this model's classes are fixed")
    return _head_protocol(bundle, shards)


def _target(protocol: Protocol, batch: Batch) -> Tensor:
    assert batch.target is not None
    is_flags = batch.target.dtype == torch.bool
    return batch.target if is_flags else protocol.relabel.to(batch.target.device)[batch.target.long()]


@torch.no_grad()
def count_over(protocol: Protocol, shards: Shards, rows: np.ndarray, device: torch.device) -> Tensor:
    classes, multilabel = len(protocol.classes), shards.manifest.multilabel
    counts = torch.zeros((classes, 2, 2) if multilabel else (classes, classes), dtype=torch.long, device=device)
    for batch in in_order(shards, own_share(rows), device):
        counts += metrics.count(protocol.predict(batch), _target(protocol, batch), multilabel)
    return sum_over_ranks(counts).cpu()


def _scores(counts: Tensor, protocol: Protocol, shards: Shards) -> dict[str, Any]:
    change = {"change_f1": metrics.change_f1(counts)} if shards.manifest.task == "change" else {}
    return change | metrics.scores(counts, protocol.classes)


def validate(
    bundle: Bundle, shards: Shards, rows: np.ndarray, device: torch.device, predict: Predict | None = None
) -> dict[str, float]:
    protocol = make_protocol(bundle, shards)
    protocol.predict = predict or protocol.predict
    scores = _scores(count_over(protocol, shards, rows, device), protocol, shards)
    return {name: scores[name] or 0.0 for name in metrics.METRICS if name in scores}


@dataclass
class Evaluation:
    result: dict[str, Any]
    examples: Batch | None = None  # with its target in the scored classes
    predicted: Tensor | None = None  # for the examples, shaped like their target


def evaluate(
    model: storage.Location,
    location: storage.Location,
    split: str | None = None,
    classes: Sequence[str] | None = None,
    threshold: float | None = None,
) -> Evaluation:
    """By default a head is scored on test, or on val where there is no test; a backbone is probed."""
    device, shards = best_device(), Shards(location)
    bundle, manifest = open_bundle(model, device), shards.manifest
    if bundle.card.kind != "backbone":
        split = split or ("test" if "test" in manifest.splits else "val")
    rows = shards.rows([split or "all"])
    about = {
        "model": storage.absolute(model),
        "weights_sha256": bundle.card.weights_sha256,
        "shards": shards.url,
        "deo_ray": __version__,
    }
    notes = {
        "dataset": manifest.dataset,
        "split": split or "all",
        "samples": len(rows),
        "samples_sha256": shards.content_hash(rows),
    }
    notes |= {"chip": manifest.preparation.get("chip"), "resize": manifest.preparation.get("resize")}
    if bundle.card.kind == "backbone":
        scores = probing.probe(bundle.model, bundle.card, shards, split, device)
        return Evaluation(about | {"protocol": notes | {"probe": scores.pop("probe")}} | scores)
    protocol = make_protocol(bundle, shards, classes, threshold)
    counts = count_over(protocol, shards, rows, device)
    totals = torch.zeros(UNLABELLED + 1, dtype=torch.long)
    seen = torch.tensor(manifest.class_counts.get("train") or manifest.class_counts[next(iter(manifest.class_counts))])
    commonest = int(totals.index_add_(0, protocol.relabel[: len(seen)], seen)[: len(protocol.classes)].argmax())
    majority = _scores(metrics.majority_counts(counts, commonest), protocol, shards)
    result = (
        about | {"protocol": notes | {"classes": protocol.classes} | protocol.notes} | _scores(counts, protocol, shards)
    )
    result |= {"majority_baseline": {k: v for k, v in majority.items() if k != "classes"}, "confusion": counts.tolist()}
    examples = shards.batch(probing.some_of(rows, EXAMPLES)).to(device)
    with torch.no_grad():
        logits = protocol.predict(examples).cpu()
    examples.target = _target(protocol, examples)
    return Evaluation(result, examples.to(torch.device("cpu")), logits > 0 if manifest.multilabel else logits.argmax(1))


def rank(urls: Sequence[str], metric: str | None = None) -> tuple[str, list[tuple[str, float]]]:
    """Results from best to worst. Scores from different protocols are not comparable, and are refused."""
    results = [storage.read_json(storage.absolute(url)) for url in urls]
    for url, result in zip(urls, results, strict=True):
        if not isinstance(result, dict) or "protocol" not in result:
            raise InputError(f"{url} is not a result of `deo-ray evaluate --json`")
        first, own = results[0]["protocol"], result["protocol"]
        if keys := [key for key in first | own if first.get(key) != own.get(key)]:
            differences = "; ".join(f"{key}: {first.get(key)} against {own.get(key)}" for key in keys)
            raise InputError(
                f"{urls[0]} and {url} were scored by different protocols, so they cannot be ranked. {differences}"
            )
    metric = metric or next(name for name in ("linear", "change_f1", "macro_iou") if name in results[0])
    if not all(isinstance(result.get(metric), float) for result in results):
        raise InputError(f"these results have no score called {metric!r}")
    return metric, sorted(((result["model"], result[metric]) for result in results), key=lambda pair: -pair[1])
