"""The CAFe-DINO training job."""

from dataclasses import asdict, dataclass, field, replace
from typing import ClassVar

from deo_ray import storage
from deo_ray.data.shards import Shards
from deo_ray.models.bundle import open_bundle
from deo_ray.models.cafe.config import SMALL, CafeConfig
from deo_ray.models.cafe.model import TRAIN_CHOICES, CafeDino
from deo_ray.models.cafe.published import start_training
from deo_ray.models.card import IMAGENET, ModelCard
from deo_ray.recipes.base import Recipe
from deo_ray.recipes.cafe import CafeTraining
from deo_ray.training.config import require
from deo_ray.training.finetune import SupervisedJob


@dataclass
class CafeSettings:
    init: str | None = None  # a bundle from `deo-ray import` or an earlier run; without one, the ungated small model
    init_sha256: str | None = None  # checked where given, and recorded otherwise
    encoders: str = "vision"  # which are trained: vision, text, both or neither
    train_upsampler: bool = False
    tokens: str | None = None  # "backbone" or "head"; by default the head's where there is one, as in the paper
    class_attention: str = "classes"
    reduce_first: bool = False
    label_smoothing: float = 0.1
    augment: bool = True

    def __post_init__(self) -> None:
        require(
            self.encoders in TRAIN_CHOICES, f"cafe.encoders is one of {', '.join(TRAIN_CHOICES)}, not {self.encoders!r}"
        )
        require(0 <= self.label_smoothing < 1, "cafe.label_smoothing runs from 0 to below 1")
        self.changing(CafeConfig())

    def changing(self, config: CafeConfig) -> CafeConfig:
        tokens = self.tokens or ("head" if config.head_depth else "backbone")
        return replace(
            config,
            aggregate=True,
            keep_upsampler=False,
            tokens=tokens,
            class_attention=self.class_attention,
            reduce_first=self.reduce_first,
        )


@dataclass
class CafeJob(SupervisedJob):
    name: ClassVar[str] = "train-cafe"

    cafe: CafeSettings = field(default_factory=CafeSettings)

    def load_model(self) -> CafeDino:
        cafe, source = self.cafe, None
        if cafe.init:
            cafe.init = storage.absolute(cafe.init)
            bundle = open_bundle(cafe.init)
            require(bundle.card.kind == "cafe", f"cafe.init must be CAFe-DINO or DINOv3.txt, and {cafe.init} is not")
            require(
                cafe.init_sha256 in (None, bundle.card.weights_sha256),
                f"{cafe.init} does not have the weights that cafe.init_sha256 names",
            )
            cafe.init_sha256, source = bundle.card.weights_sha256, bundle.model
            require(
                source.upsampler is not None or cafe.train_upsampler,
                f"{cafe.init} has no upsampler. Import AnyUp's file with it, or set cafe.train_upsampler=true",
            )
        else:
            require(
                self.preset == "small",
                f"preset={self.preset} needs cafe.init: a bundle that `deo-ray import` made of DINOv3.txt and AnyUp",
            )
            require(
                cafe.train_upsampler,
                "the small model's upsampler starts from random weights, so it needs cafe.train_upsampler=true",
            )
        model = start_training(cafe.changing(source.config if source else SMALL), source)
        model.freeze(cafe.encoders, cafe.train_upsampler)
        return model

    def check(self, shards: Shards) -> None:
        require(shards.manifest.task == "segment", f"CAFe-DINO trains on masks, and {shards.url} has none")
        self.check_supervised(shards)
        recipe = self.build(shards)
        assert isinstance(recipe, CafeTraining)
        recipe.model.encode_classes(recipe.names)

    def build(self, shards: Shards) -> Recipe:
        manifest, model = shards.manifest, self.load_model()
        classes = [name for name in manifest.classes if name != manifest.background]
        require(len(classes) > 1, f"{shards.url} has one class, and training needs two")
        # With no resolution: it is meant for imagery and classes that it was not trained on.
        card = ModelCard(
            "cafe", asdict(model.config), [IMAGENET], model.config.window, provenance={"trained_classes": classes}
        )
        card.input_for(manifest.bands, manifest.units, shards.url)
        return CafeTraining(model, card, manifest.classes, classes, self.cafe.label_smoothing, self.cafe.augment)
