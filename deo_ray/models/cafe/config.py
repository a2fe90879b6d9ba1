"""The settings that fix a CAFe-DINO's architecture."""

import re
from dataclasses import dataclass

from deo_ray.errors import InputError

SWIN_WINDOW = 7
AGGREGATION_HEADS = 8

_CHOICES = {
    "text_tower": ("dinotxt", "minilm"),
    "tokens": ("backbone", "head"),
    "class_attention": ("classes", "heads", "linear"),
}


@dataclass
class CafeConfig:
    """The defaults are the published architecture, with attention across classes as the paper describes it."""

    image_encoder: str = "vit_large_patch16_dinov3_qkvb"  # a timm name
    image_depth: int = 24
    head_depth: int = 2  # blocks in DINOv3.txt's vision head; 0 for none
    tokens: str = "backbone"  # patches are read before ("backbone") or after ("head") the vision head
    text_tower: str = "dinotxt"
    text_depth: int = 24
    aggregate: bool = True  # False is the paper's baseline: the raw cost volume, upsampled bilinearly
    aggregation_layers: int = 6
    aggregation_width: int = 64
    class_attention: str = "classes"  # the released code has "heads"; Table 6 has "linear"
    dropout: float = 0.1  # and stochastic depth, in the aggregation's Swin blocks
    reduce_first: bool = False  # Table 5: reduce each class to one channel before upsampling
    upsampler_width: int = 128
    keep_upsampler: bool = False  # a baseline carries AnyUp's weights, unused, for training to start from
    window: int = 224  # pixels a side that the model is run at

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is {getattr(self, name)!r}. Choose one of: {', '.join(choices)}.")
        self._require_multiple("image_depth", 1)
        self._require_multiple("text_depth", 1)
        self._require_multiple("aggregation_layers", 1)
        self._require_multiple("aggregation_width", AGGREGATION_HEADS)
        self._require_multiple("upsampler_width", 8)
        self._require_multiple("window", self.size_step)
        if self.head_depth < 0:
            raise InputError(f"head_depth is {self.head_depth}. Give a number of blocks, or 0 for no vision head.")
        if self.tokens == "head" and not self.head_depth:
            raise InputError("tokens is 'head', but this model has no vision head. Set tokens to 'backbone'.")
        if not 0 <= self.dropout < 1:
            raise InputError(f"dropout is {self.dropout}. Give a value from 0 up to, not including, 1.")

    @property
    def patch(self) -> int:
        """Pixels a side of one patch."""
        found = re.search(r"patch(\d+)", self.image_encoder)
        if not found:
            raise InputError(
                f"image_encoder is {self.image_encoder!r}. Give a timm ViT whose name states its patch size, "
                "such as vit_small_patch14_dinov2.lvd142m."
            )
        return int(found[1])

    @property
    def size_step(self) -> int:
        """An input's height and width must be multiples of this many pixels."""
        return self.patch * SWIN_WINDOW if self.aggregate else self.patch

    def _require_multiple(self, name: str, step: int) -> None:
        value = getattr(self, name)
        if not isinstance(value, int) or value < step or value % step:
            raise InputError(f"{name} is {value!r}. Give one of {step}, {2 * step}, {3 * step} and so on.")


# Needs no gated weights, and trains on two CPU cores.
SMALL = CafeConfig(
    image_encoder="vit_small_patch14_dinov2.lvd142m",
    image_depth=12,
    head_depth=0,
    text_tower="minilm",
    text_depth=6,
    aggregation_layers=2,
    aggregation_width=32,
    upsampler_width=32,
    window=98,
)
