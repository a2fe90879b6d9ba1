"""The pretraining job."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import torch
from torch import nn

from deo_ray import bands, storage
from deo_ray.console import say
from deo_ray.data.shards import Shards
from deo_ray.errors import InputError
from deo_ray.models.backbone import STUDENTS, Student
from deo_ray.models.blank import blank_weights
from deo_ray.models.bundle import open_bundle
from deo_ray.models.card import OPTICAL, PHOTOGRAPH, ModelCard
from deo_ray.models.heads import build_backbone
from deo_ray.models.teachers import OpticalTeacher, RadioTeacher, TimmTeacher
from deo_ray.models.weights import absolute_source, load_timm_vit
from deo_ray.recipes.base import Recipe
from deo_ray.recipes.pretrain import Method, Pretraining
from deo_ray.recipes.probes import PROBES
from deo_ray.training import probing
from deo_ray.training.config import require
from deo_ray.training.job import Job


@dataclass
class StudentConfig:
    size: str = "swin_b"
    stochastic_depth: float | None = None  # by default the size's own
    init: str | None = None  # a bundle to go on from, which then decides the size
    rgb_only: bool = False  # train the optical path alone, whatever else the shards hold

    def __post_init__(self) -> None:
        require(self.size in STUDENTS, f"student.size is one of {', '.join(STUDENTS)}, not {self.size!r}")
        require(0 <= (self.stochastic_depth or 0) < 1, "student.stochastic_depth runs from 0 to below 1")


@dataclass
class TeacherConfig:
    name: str = "vit_large_patch16_dinov3.lvd1689m"  # timm's name, or a RADIO version such as radio_v2.5-b
    weights: str | None = None  # a file, folder or bucket with a copy
    sha256: str | None = None  # checked where given, and recorded otherwise
    size: int | None = None  # pixels a side that it sees; by default those of a global view

    def load(self) -> OpticalTeacher:
        if self.name.startswith("radio"):
            try:
                radio = torch.hub.load(
                    "NVlabs/RADIO",
                    "radio_model",
                    version=self.weights or self.name,
                    trust_repo=True,
                    skip_validation=True,
                )
            except Exception as error:
                raise InputError(f"cannot load {self.name} through torch.hub: {error}") from error
            return RadioTeacher(radio, self.size)
        with blank_weights():
            teacher = TimmTeacher(self.name, self.size)
        self.sha256 = load_timm_vit(teacher.backbone.vit, self.name, self.weights, self.sha256)
        return teacher.requires_grad_(False)


@dataclass
class PretrainJob(Method, Job):
    name: ClassVar[str] = "pretrain"

    student: StudentConfig = field(default_factory=StudentConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)

    def is_multispectral(self, shards: Shards) -> bool:
        manifest = shards.manifest
        if problem := OPTICAL.mismatch(manifest.bands, manifest.units):
            raise InputError(f"cannot pretrain on {shards.url}: {problem}")
        missing = [band for band in bands.MULTISPECTRAL if band not in manifest.bands]
        optical_only = manifest.units is bands.Units.DISPLAY or len(manifest.bands) <= 3 or self.student.rgb_only
        if missing and not optical_only:
            raise InputError(
                f"{shards.url} lacks {', '.join(missing)}, which the ten-band stem needs. "
                "Shard all ten bands, or train the optical path alone with student.rgb_only=true"
            )
        return not optical_only

    def check(self, shards: Shards) -> None:
        if not self.is_multispectral(shards):
            require(
                self.loss.distils,
                "RGB imagery trains only through the optical teacher, and loss.a1, a2 and a3 are all 0",
            )
            say("RGB only: training the optical path alone")
        self.student.init = self.student.init and storage.absolute(self.student.init)
        self.teacher.weights = self.teacher.weights and absolute_source(self.teacher.weights)
        if self.train.validate_every:
            require(self.data.validation is not None, "train.validate_every needs data.validation")
            probing.check_labelled(self.validation_set(shards)[0])
        if self.student.init:
            self.load_student()
        if self.loss.distils:
            self.teacher.load()

    def load_student(self) -> Student:
        if self.student.init:
            student = open_bundle(self.student.init).model
            require(
                isinstance(student, Student), f"student.init must be a DEO backbone, and {self.student.init} is not"
            )
        else:
            student = build_backbone(replace(STUDENTS[self.student.size]))
        if self.student.stochastic_depth is not None:
            student.config.stochastic_depth = self.student.stochastic_depth
        student.recompute_activations = self.train.activation_checkpointing
        return student

    def build(self, shards: Shards) -> Recipe:
        student = self.load_student()
        with torch.random.fork_rng(devices=[]):  # the heads' first weights do not depend on how the teacher loads
            teacher = self.teacher.load() if self.loss.distils else None
        return Pretraining(
            student, teacher, Method(self.views, self.loss, self.projection), self.is_multispectral(shards)
        )

    def scores(self) -> tuple[str, ...]:
        return tuple(PROBES)

    def baselines(self, shards: Shards) -> dict[str, Callable[[], dict[str, float]]]:
        student = {f"untrained {self.student.init or self.student.size}": partial(self.untrained_scores, shards)}
        teacher = {f"{self.teacher.name} alone, on RGB": partial(self._teacher_scores, shards)}
        return {**student, **(teacher if self.loss.distils else {})}

    def _teacher_scores(self, shards: Shards) -> dict[str, float]:
        teacher = self.teacher.load()
        as_photograph = ModelCard("backbone", {}, [PHOTOGRAPH], 0)
        size = self.teacher.size or self.views.global_size
        return probing.quick_probe(
            lambda rgb: teacher(rgb).vector, as_photograph, *self.validation_set(shards), torch.device("cpu"), size
        )

    def validate(
        self, recipe: Recipe, model: nn.Module, card: ModelCard, shards: Shards, device: torch.device
    ) -> dict[str, float]:
        return probing.quick_probe(model, card, *self.validation_set(shards), device)
