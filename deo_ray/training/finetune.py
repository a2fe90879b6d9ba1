"""The fine-tuning job."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from deo_ray import storage
from deo_ray.console import say
from deo_ray.data.shards import Shards
from deo_ray.errors import InputError
from deo_ray.models.backbone import BackboneConfig, Student
from deo_ray.models.blank import blank_weights
from deo_ray.models.bundle import Bundle, open_bundle
from deo_ray.models.card import IMAGENET, ModelCard
from deo_ray.models.heads import HeadConfig, TaskModel, build_backbone
from deo_ray.models.weights import absolute_source, load_timm_vit
from deo_ray.recipes.base import Recipe
from deo_ray.recipes.metrics import METRICS
from deo_ray.recipes.supervised import HeadTraining
from deo_ray.training import evaluation
from deo_ray.training.config import require
from deo_ray.training.job import Job

MOST_VALIDATIONS = 50


@dataclass
class SupervisedJob(Job):
    metric: str | None = None  # by default the usual one for the task

    def check_supervised(self, shards: Shards) -> None:
        manifest = shards.manifest
        require(manifest.task is not None, f"{shards.url} has no labels. Shard with --labels or --dataset")
        by_task = {
            "classify": "micro_f1" if manifest.multilabel else "accuracy",
            "segment": "macro_iou",
            "change": "change_f1",
        }
        self.metric = self.metric or by_task[manifest.task or ""]
        require(self.metric in METRICS, f"metric is one of {', '.join(METRICS)}, not {self.metric!r}")
        require(self.metric != "change_f1" or manifest.task == "change", "metric=change_f1 is for task=change")
        require(
            self.run_identity(shards, self.train.min_workers or self.train.workers)
            == self.run_identity(shards, self.train.workers),
            "this model's batch norms see one micro-batch at a time, so its result would change with the workers. "
            "Raise train.micro_batch_size, or drop train.min_workers",
        )
        if self.data.validation:
            held = self.validation_set(shards)[0].manifest
            fits = held.task == manifest.task and (self.name == "train-cafe" or held.classes == manifest.classes)
            require(
                fits,
                "data.validation_url must have the same kind of labels as data.url, "
                f"and {self.data.validation_url} has not",
            )
            epoch = math.ceil(len(shards.rows(self.data.splits)) / self.train.batch_size)
            self.train.validate_every = self.train.validate_every or max(epoch, self.steps // MOST_VALIDATIONS)
        else:
            self.train.validate_every = None

    def run_identity(self, shards: Shards, workers: int | None = None) -> dict[str, Any]:
        manifest = shards.manifest
        # Samples hold only indices, so their checksums do not show that the classes were renamed.
        found = super().run_identity(shards) | {
            "classes": list(manifest.classes),
            "class ids": list(manifest.class_ids),
        }
        if workers and manifest.task != "classify":
            # A dense model's batch norms see all the workers, but only one micro-batch of each.
            parts = self.train.micro_batches(workers)
            seen = f"1 of {parts} micro-batches on {workers} worker(s)" if parts > 1 else "the whole batch"
            found["what batch norms see (train.micro_batch_size, train.workers)"] = seen
        return found

    def best_by(self) -> str | None:
        return self.metric if self.data.validation else None

    def scores(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.metric or "", *(name for name in METRICS if name != "change_f1")]))

    def validate(
        self, recipe: Recipe, model: nn.Module, card: ModelCard, shards: Shards, device: torch.device
    ) -> dict[str, float]:
        return evaluation.validate(Bundle(model, card), *self.validation_set(shards), device, recipe.predictor(model))


@dataclass
class HeadSettings:
    width: int = 512
    train_backbone: bool | None = None  # by default only for change
    flips: bool = True
    balance: float = 0.0  # classes are weighted by their frequency to the power of minus this
    cache_gb: float = 4.0  # of a frozen trunk's features, on each worker

    def __post_init__(self) -> None:
        require(
            self.width > 0 and self.cache_gb >= 0 and 0 <= self.balance <= 1,
            "head.width must be positive, head.cache_gb at least 0, and head.balance from 0 to 1",
        )


@dataclass
class FinetuneJob(SupervisedJob):
    name: ClassVar[str] = "finetune"

    backbone: str | None = None  # a bundle, or timm's name of a plain DINOv2 or DINOv3
    backbone_weights: str | None = None  # a copy of that plain ViT's weights
    backbone_sha256: str | None = None  # checked where given, and recorded otherwise
    task: str | None = None  # by default what the shards' labels are for
    head: HeadSettings = field(default_factory=HeadSettings)

    def _is_timm_name(self) -> bool:
        return str(self.backbone).startswith("vit_") and not storage.exists(storage.absolute(self.backbone or ""))

    def load_backbone(self) -> Bundle:
        require(
            self.backbone is not None,
            "give backbone=<bundle>, or timm's name of a ViT such as vit_small_patch14_dinov2.lvd142m",
        )
        if self._is_timm_name():
            with blank_weights():
                vit = build_backbone(BackboneConfig("timm", name=self.backbone or ""))
            self.backbone_sha256 = load_timm_vit(
                vit.get_submodule("vit"), vit.config.name, self.backbone_weights, self.backbone_sha256
            )
            return Bundle(vit, ModelCard("backbone", {}, [IMAGENET], 224))
        self.backbone = storage.absolute(self.backbone or "")
        bundle = open_bundle(self.backbone)
        require(bundle.card.kind != "cafe", f"{self.backbone} is CAFe-DINO. Train it with `deo-ray train-cafe`")
        require(
            self.backbone_sha256 in (None, bundle.card.weights_sha256),
            f"{self.backbone} does not have the weights that backbone_sha256 names",
        )
        self.backbone_sha256 = bundle.card.weights_sha256
        return Bundle(bundle.model.backbone if isinstance(bundle.model, TaskModel) else bundle.model, bundle.card)

    def check(self, shards: Shards) -> None:
        manifest = shards.manifest
        require(
            self.task in (None, "classify", "segment", "change"),
            f"task is classify, segment or change, not {self.task!r}",
        )
        self.check_supervised(shards)
        if (self.task or manifest.task) != manifest.task:
            raise InputError(f"task={self.task}, but the labels of {shards.url} are for task={manifest.task}")
        self.task = manifest.task
        self.backbone_weights = self.backbone_weights and absolute_source(self.backbone_weights)
        profile = self.load_backbone().card.input_for(manifest.bands, manifest.units, shards.url)
        say(
            f"Training on {', '.join(profile.stored_bands(manifest.bands))} ({manifest.units}) for "
            f"{', '.join(manifest.classes)}"
        )

    def build(self, shards: Shards) -> Recipe:
        manifest, bundle = shards.manifest, self.load_backbone()
        assert manifest.task is not None
        if isinstance(bundle.model, Student):
            bundle.model.recompute_activations = self.train.activation_checkpointing
        if manifest.task == "change" and bundle.model.config.layers == [3, 5, 8, 11]:
            bundle.model.config.layers = [3, 5, 7, 11]  # as the supplement has it
        # The head learns one kind of imagery, so that is all that its bundle accepts.
        profile = bundle.card.input_for(manifest.bands, manifest.units, shards.url).only_for(manifest.units)
        head = HeadConfig(manifest.task, len(manifest.classes), self.head.width)
        card = ModelCard(
            manifest.task,
            {"backbone": asdict(bundle.model.config), "head": asdict(head)},
            [profile],
            max(manifest.shape),
            manifest.resolution,
            list(manifest.classes),
            list(manifest.class_ids),
            manifest.multilabel,
            # A benchmark's files say nothing about the user's.
            provenance={} if manifest.dataset else {"reading": manifest.preparation.get("reading", {})},
        )
        counts = np.sum(
            [c for split, c in manifest.class_counts.items() if {split, "all"} & set(self.data.splits)], axis=0
        )
        weights = counts.clip(min=1) ** -self.head.balance
        return HeadTraining(
            bundle.model,
            card,
            train_backbone=manifest.task == "change" if self.head.train_backbone is None else self.head.train_backbone,
            flips=self.head.flips,
            cache_bytes=self.head.cache_gb * 1e9,
            class_weights=(weights * counts.sum() / (weights @ counts)).tolist() if self.head.balance else None,
        )
