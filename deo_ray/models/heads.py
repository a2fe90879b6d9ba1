"""A backbone with a head for classification, segmentation or change."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from deo_ray.models.backbone import Backbone, BackboneConfig
from deo_ray.models.upernet import UPerNet, resize


def build_backbone(config: BackboneConfig) -> Backbone:
    if config.family == "swin":
        from deo_ray.models.swin import SwinStudent

        return SwinStudent(config)
    from deo_ray.models import vit  # timm takes seconds to import, and a Swin does not need it

    return vit.ViTStudent(config) if config.family == "vit" else vit.PlainViT(config)


@dataclass
class HeadConfig:
    task: str
    classes: int
    width: int = 512


class LinearHead(nn.Linear):
    def forward(self, features: Sequence[Tensor], size: Sequence[int]) -> Tensor:  # type: ignore[override]
        return super().forward(features[0])


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int], classes: int) -> None:
        from segmentation_models_pytorch.decoders.unet.decoder import UnetDecoderBlock

        super().__init__()
        outputs = (256, 128, 64)
        self.blocks = nn.ModuleList(
            UnetDecoderBlock(*channels)
            for channels in zip((widths[-1], *outputs), widths[-2::-1], outputs, strict=False)
        )
        self.classifier = nn.Conv2d(outputs[-1], classes, 1)

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        x = stages[-1]
        for block, skip in zip(self.blocks, stages[-2::-1], strict=True):
            x = block(x, *skip.shape[2:], skip_connection=skip)
        return self.classifier(x)


class DenseHead(nn.Module):
    def __init__(self, backbone: Backbone, config: HeadConfig) -> None:
        super().__init__()
        self.needs_pyramid = backbone.config.family != "swin"
        self.decoder = (
            UNet(backbone.widths, config.classes)
            if self.needs_pyramid and config.task == "change"
            else UPerNet(backbone.widths, config.width, config.classes)
        )

    def forward(self, features: Sequence[Tensor], size: Sequence[int]) -> Tensor:
        if self.needs_pyramid:
            features = [
                resize(stage, [max(1, int(side * factor)) for side in stage.shape[2:]])
                for stage, factor in zip(features, (4, 2, 1, 0.5), strict=True)
            ]
        return resize(self.decoder(features), size)


def head_features(backbone: Backbone, task: str, x: Tensor, after: Tensor | None = None) -> list[Tensor]:
    """What a head reads: the global vector, the four stages, or their change between two dates."""
    if task == "classify":
        return [backbone(x)]
    if after is None:
        return backbone.features(x)
    return [earlier - later for earlier, later in zip(backbone.features(x), backbone.features(after), strict=True)]


def build_head(backbone: Backbone, config: HeadConfig) -> nn.Module:
    return LinearHead(backbone.widths[-1], config.classes) if config.task == "classify" else DenseHead(backbone, config)


class TaskModel(nn.Module):
    def __init__(self, backbone: Backbone, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.head = build_head(backbone, config)

    def features(self, x: Tensor) -> list[Tensor]:
        return self.backbone.features(x)

    def forward(self, x: Tensor, after: Tensor | None = None) -> Tensor:
        """Logits (batch, classes) or (batch, classes, H, W). A change model also takes the later image."""
        if (after is None) == (self.config.task == "change"):
            raise TypeError("a change model takes two images, and the others take one")
        return self.head(head_features(self.backbone, self.config.task, x, after), x.shape[2:])
