"""DEO: a two-stem student that learns from an average of itself and from a frozen optical teacher."""

import copy
from collections import defaultdict
from dataclasses import asdict, dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deo_ray.errors import InputError
from deo_ray.models import card
from deo_ray.models.backbone import Encoded, Student, initialise_linear
from deo_ray.models.linear import Linear
from deo_ray.models.stochastic_depth import draw_kept, kept_rows
from deo_ray.models.swin import Block
from deo_ray.models.teachers import OpticalTeacher
from deo_ray.recipes import losses
from deo_ray.recipes.base import Batch, Recipe, Untrained, cosine, sum_over_ranks, twin
from deo_ray.recipes.masked import MaskedImageModelling
from deo_ray.recipes.views import GLOBAL_VIEWS, Views, ViewsConfig, make_views


@dataclass
class LossConfig:
    gamma: float = 1.0  # coding rate
    eps: float = 0.05
    rate_on: str = "averaged"  # the student's projections, or their mean with the EMA teacher's
    a1: float = 1.0  # the optical teacher's class token
    a2: float = 0.5  # its late patch tokens
    a3: float = 0.5  # its middle patch tokens
    objective: str = "contrastive"  # or "masked"
    optical_path: bool = True  # False distils the optical teacher into the ten-band stem

    def __post_init__(self) -> None:
        if not (min(self.gamma, self.a1, self.a2, self.a3) >= 0 and self.eps > 0):
            raise InputError("loss weights cannot be negative, and loss.eps must be above 0")
        if self.rate_on not in ("averaged", "student"):
            raise InputError(f"loss.rate_on is averaged or student, not {self.rate_on!r}")
        if self.objective not in ("contrastive", "masked"):
            raise InputError(f"loss.objective is contrastive or masked, not {self.objective!r}")

    @property
    def distils(self) -> bool:
        return max(self.a1, self.a2, self.a3) > 0


@dataclass
class ProjectionConfig:
    hidden: int = 2048
    width: int = 256  # of the multispectral head; the optical heads have the teacher's
    ema: float = 0.996  # rises to 1 over the run

    def __post_init__(self) -> None:
        if min(self.hidden, self.width) < 1 or not 0 <= self.ema <= 1:
            raise InputError("projection.hidden and projection.width must be positive, and projection.ema from 0 to 1")


@dataclass
class Method:
    views: ViewsConfig = field(default_factory=ViewsConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    projection: ProjectionConfig = field(default_factory=ProjectionConfig)


class ProjectionHead(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            Linear(inputs, hidden), nn.GELU(), Linear(hidden, hidden), nn.GELU(), Linear(hidden, outputs)
        )
        self.apply(initialise_linear)

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(self.mlp(x).float(), dim=-1)


def _by_view(rows: Tensor, images: int) -> Tensor:
    """(images * views, width) as (views, images, width)."""
    return rows.unflatten(0, (images, -1)).transpose(0, 1)


class Pretraining(Recipe):
    def __init__(self, student: Student, teacher: OpticalTeacher | None, method: Method, multispectral: bool) -> None:
        super().__init__()
        self.student, self.method, self.multispectral = student, method, multispectral
        loss, hidden, top = method.loss, method.projection.hidden, student.widths[-1]
        self.optical = loss.distils and (loss.optical_path or not multispectral)
        self.contrastive = self.needs_survey = multispectral and loss.objective == "contrastive"
        student.multispectral_stem.requires_grad_(multispectral)
        student.rgb_stem.requires_grad_(self.optical)

        self.heads = nn.ModuleDict()
        self.untrained = Untrained(frozen=teacher)
        if self.contrastive:
            self.heads["multispectral"] = ProjectionHead(top, hidden, method.projection.width)
            averaged = nn.ModuleList(copy.deepcopy([student, self.heads["multispectral"]]))
            self.untrained.averaged = averaged.requires_grad_(False).eval()
        self.masked = MaskedImageModelling(student) if multispectral and not self.contrastive else None
        if teacher is not None:
            for name, weight, inputs, outputs in (
                ("cls", loss.a1, top, teacher.vector_width),
                ("late", loss.a2, top, teacher.token_width),
                ("mid", loss.a3, student.widths[student.mid_stage], teacher.token_width),
            ):
                if weight:
                    self.heads[name] = ProjectionHead(inputs, hidden, outputs)
        self._surveyed: dict[int, Tensor] = {}  # each micro-batch's second moment, by its first sample
        self._step, self._seen = -1, defaultdict[str, list[Tensor]](list)  # this step's outputs, for their rank

    def forward(self, batch: Batch, survey: bool = False) -> dict[str, Tensor]:
        if batch.step != self._step:
            self._step, self._surveyed = batch.step, {}
            self._seen.clear()
        views = make_views(batch, self.method.views, self.multispectral)
        if not survey:
            return self.losses(views, batch)
        # The same rows as the second pass keeps, so that both see the same projections.
        encoded = self._encode(views[0], batch, group=0)[0]
        student_z = _by_view(self.heads["multispectral"](encoded.vector), len(batch))
        self._surveyed[batch.first] = self._moment(student_z, self.averaged_projections(views[0]))
        return {}

    def _encode(self, views: Views, batch: Batch, group: int) -> list[Encoded]:
        """Both stems' tokens through the trunk in one pass. Gives each stem's outputs, the ten-band stem's first."""
        stems = []
        if views.multispectral is not None:
            tokens = self.student.embed(views.multispectral.flatten(0, 1))
            stems.append(self.masked.hide(tokens, batch) if self.masked and group == 0 else tokens)
        if self.optical:
            stems.append(self.student.embed(card.OPTICAL.standardise(views.rgb.flatten(0, 1))))
        kept, rates = None, self.student.drop_rates
        if self.training and any(rates):
            rows = views.rgb.shape[1] * len(stems)
            mask = draw_kept(rates, batch.first * rows, len(batch) * rows, (batch.seed, batch.step, 2 + group))
            by_stem = mask.reshape(len(rates), -1, len(stems)).transpose(0, 2, 1).reshape(len(rates), -1)
            kept = kept_rows(by_stem, rates, views.rgb.device)
        stages, vector = self.student.trunk(torch.cat(stems), kept)
        parts = [stage.chunk(len(stems)) for stage in (*stages, vector)]
        return [Encoded(list(outputs[:-1]), outputs[-1]) for outputs in zip(*parts, strict=True)]

    @torch.no_grad()
    def averaged_projections(self, views: Views) -> Tensor:
        assert isinstance(self.untrained.averaged, nn.ModuleList) and views.multispectral is not None
        trunk, head = self.untrained.averaged
        return _by_view(head(trunk(views.multispectral.flatten(0, 1))), len(views.rgb))

    def _moment(self, student_z: Tensor, averaged_z: Tensor) -> Tensor:
        z = student_z[:GLOBAL_VIEWS]
        return losses.second_moment((z + averaged_z) / 2 if self.method.loss.rate_on == "averaged" else z)

    def _coding_rate(self, own: Tensor, batch: Batch) -> Tensor:
        """The rate of the whole batch. The loop weights this part's loss by its share, so its gradient is scaled up."""
        parts = self._surveyed or {batch.first: own.detach()}
        # Its own part is taken from this pass: the rate's gradient magnifies any rounding between the two.
        whole = sum_over_ranks(torch.stack(list(parts.values())).sum(0)) - parts[batch.first] + own.detach()
        moment = whole + (own - own.detach()) * (batch.total / len(batch))
        return losses.coding_rate(moment, batch.total, self.method.loss.eps).float()

    def losses(self, views: list[Views], batch: Batch) -> dict[str, Tensor]:
        config, images = self.method.loss, len(batch)
        teacher = self.untrained.frozen
        # The teachers go first, so that their memory is free again before the student's activations pile up.
        targets = teacher(views[0].rgb.flatten(0, 1)) if teacher is not None else None
        averaged_z = self.averaged_projections(views[0]) if self.contrastive else None
        if not (self.contrastive or "cls" in self.heads):
            views = views[:1]
        elif self.masked and self.optical:
            views = [views[0], *(Views(None, local.rgb) for local in views[1:])]
        encoded = [self._encode(sized, batch, group) for group, sized in enumerate(views)]

        def project(head: str, stem: int) -> Tensor:
            return self.heads[head](torch.cat([_by_view(sized[stem].vector, images) for sized in encoded]))

        self._seen["feature_rank"].append(encoded[0][0].vector.detach())
        terms: dict[str, tuple[float, Tensor]] = {}
        if averaged_z is not None:
            student_z = project("multispectral", 0)
            self._seen["projection_rank"].append(student_z[:GLOBAL_VIEWS].detach().flatten(0, 1))
            terms["alignment"] = (-1, losses.alignment(averaged_z, student_z))
            terms["coding_rate"] = (-config.gamma, self._coding_rate(self._moment(student_z, averaged_z), batch))
        if self.masked and views[0].multispectral is not None:
            pixels = views[0].multispectral.flatten(0, 1)
            terms["masked"] = (1, self.masked(encoded[0][0].stages[-1], pixels, batch))
        if targets is not None:
            if config.a1:
                terms["optical_cls"] = (
                    -config.a1,
                    losses.alignment(_by_view(targets.vector, images), project("cls", -1)),
                )
            for name, weight, stage in (("late", config.a2, -1), ("mid", config.a3, self.student.mid_stage)):
                if weight:
                    tokens = self.heads[name](encoded[0][-1].stages[stage])
                    terms[f"optical_{name}"] = (-weight, losses.patch_alignment(getattr(targets, name), tokens))
        total = torch.stack([weight * value for weight, value in terms.values()]).sum()
        return {"loss": total} | {name: value for name, (_, value) in terms.items()}

    @torch.no_grad()
    def after_update(self, progress: float) -> None:
        if self.untrained.averaged is not None:
            students: list[Tensor] = [*self.student.parameters(), *self.heads["multispectral"].parameters()]
            momentum = cosine(self.method.projection.ema, 1, progress)
            torch._foreach_lerp_(list(self.untrained.averaged.parameters()), students, 1 - momentum)

    def diagnostics(self) -> dict[str, float]:
        moments = {name: sum_over_ranks(losses.second_moment(torch.cat(parts))) for name, parts in self._seen.items()}
        return {name: losses.effective_rank(moment) for name, moment in moments.items()}

    def export(self) -> tuple[nn.Module, card.ModelCard]:
        model = twin(self.student, lambda: type(self.student)(self.student.config))
        # A stem that this run did not train no longer fits the trunk, so the bundle does not offer it.
        inputs = [card.MULTISPECTRAL] * self.multispectral + [card.OPTICAL] * self.optical
        architecture = {"backbone": asdict(self.student.config)}
        return model, card.ModelCard("backbone", architecture, inputs, self.method.views.global_size)

    def hot_modules(self) -> list[nn.Module]:
        networks = [network for network in (self, self.untrained.averaged) if network is not None]
        hot: list[nn.Module] = [
            m for network in networks for m in network.modules() if isinstance(m, Block | ProjectionHead)
        ]
        return hot if self.untrained.frozen is None else [*hot, self.untrained.frozen]
