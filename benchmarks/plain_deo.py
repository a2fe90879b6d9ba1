"""The baseline, from stock parts: torchvision's Swin, a pass for each stem, views one by one."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import v2

from benchmarks.timing import stock_copy
from deo_ray.models import card
from deo_ray.models.published import to_torchgeo
from deo_ray.models.torchvision_swin import TorchvisionDeo
from deo_ray.models.upernet import POOLS, UPerNet
from deo_ray.recipes import losses
from deo_ray.recipes.pretrain import Pretraining
from deo_ray.recipes.views import ViewsConfig


def stock_swin(student: nn.Module) -> TorchvisionDeo:
    swin = TorchvisionDeo(student.config)
    swin.load_state_dict({key.removeprefix("feat_extr."): value for key, value in to_torchgeo(student).items()})
    return swin


def stock_upernet(ours: UPerNet) -> nn.Module:
    """transformers' head, with the same weights."""
    from transformers import UperNetConfig
    from transformers.models.upernet.modeling_upernet import UperNetHead

    widths = [lateral.conv.in_channels for lateral in (*ours.laterals, ours.pools[0])]
    config = UperNetConfig(
        hidden_size=ours.classifier.in_channels, pool_scales=POOLS, num_labels=ours.classifier.out_channels
    )
    head = UperNetHead(config, widths)
    pools = [block.layers[1] for block in head.psp_modules.blocks]
    theirs = [*pools, head.bottleneck, *head.lateral_convs, *head.fpn_convs, head.fpn_bottleneck, head.classifier]
    own = [*ours.pools, ours.context, *ours.laterals, *ours.refiners, ours.fusion, ours.classifier]
    for target, source in zip(theirs, own, strict=True):
        target.load_state_dict(source.state_dict())
    return head


class PlainViews:
    def __init__(self, config: ViewsConfig) -> None:
        def view(size: int, area: tuple[float, float], blur: float, solarise: float) -> tuple[v2.Compose, v2.Compose]:
            crop = v2.RandomResizedCrop(size, area, interpolation=v2.InterpolationMode.BICUBIC)
            colour = [
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(9, (0.1, 2))], blur),
                v2.RandomSolarize(0.5, solarise),
            ]
            return v2.Compose([crop, v2.RandomHorizontalFlip()]), v2.Compose(colour)

        whole = (config.global_size, config.global_area)
        self.views = [view(*whole, 1, 0), view(*whole, 0.1, 0.2)]
        self.views += [view(config.local_size, config.local_area, 0.5, 0)] * config.local_count

    def __call__(self, chips: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each view, its normalised ten bands and its RGB from 0 to 1."""
        samples = []
        for chip in chips.float():
            crops = [(crop(chip), colour) for crop, colour in self.views]
            samples.append(
                [(card.MULTISPECTRAL.standardise(x), colour((x[:3] / 3000).clamp(0, 1))) for x, colour in crops]
            )
        return [tuple(map(torch.stack, zip(*view, strict=True))) for view in zip(*samples, strict=True)]


class PlainPretraining(nn.Module):
    def __init__(self, ours: Pretraining) -> None:
        super().__init__()
        self.swin, self.heads = stock_swin(ours.student), stock_copy(ours.heads)
        self.averaged = copy.deepcopy(nn.ModuleList([self.swin, self.heads["multispectral"]])).requires_grad_(False)
        self.teacher = stock_copy(ours.untrained.frozen)
        self.weights, self.views = ours.method.loss, PlainViews(ours.method.views)

    def forward(self, chips: Tensor, device: torch.device) -> Tensor:
        views, images, weights = self.views(chips), len(chips), self.weights
        whole, local = (
            [torch.cat(stem).to(device) for stem in zip(*some, strict=True)] for some in (views[:2], views[2:])
        )

        def vectors(swin: TorchvisionDeo, *passes: list[Tensor]) -> Tensor:
            return torch.cat([swin.norm(stages[-1]).mean((1, 2)) for stages in passes]).unflatten(0, (-1, images))

        with torch.no_grad():
            swin, head = self.averaged.eval()
            averaged_z, targets = head(vectors(swin, swin(whole[0]))), self.teacher(whole[1])
        student_z = self.heads["multispectral"](vectors(self.swin, self.swin(whole[0]), self.swin(local[0])))
        optical = [self.swin(card.OPTICAL.standardise(rgb)) for rgb in (whole[1], local[1])]
        rate = losses.coding_rate(losses.second_moment((student_z[:2] + averaged_z) / 2), images, weights.eps)
        class_token = losses.alignment(
            targets.vector.unflatten(0, (2, -1)), self.heads["cls"](vectors(self.swin, *optical))
        )
        late = losses.patch_alignment(targets.late, self.heads["late"](optical[0][3]))
        mid = losses.patch_alignment(targets.mid, self.heads["mid"](optical[0][2]))
        optical_terms = weights.a1 * class_token + weights.a2 * late + weights.a3 * mid
        return -losses.alignment(averaged_z, student_z) - weights.gamma * rate - optical_terms

    @torch.no_grad()
    def after_update(self, _: float) -> None:
        students = [*self.swin.parameters(), *self.heads["multispectral"].parameters()]
        for teacher, student in zip(self.averaged.parameters(), students, strict=True):
            teacher.mul_(0.996).add_(0.004 * student)


class PlainSegmenter(nn.Module):
    def __init__(self, ours: nn.Module) -> None:
        super().__init__()
        self.swin, self.head = stock_swin(ours.backbone), stock_upernet(ours.head.decoder)

    def forward(self, x: Tensor) -> Tensor:
        stages = [stage.permute(0, 3, 1, 2) for stage in self.swin(x)]
        return F.interpolate(self.head(stages), x.shape[2:], mode="bilinear")
