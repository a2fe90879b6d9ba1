"""DEO's loss terms."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors if vectors.dtype == torch.float64 else vectors.float(), dim=-1)


def alignment(teacher: Tensor, student: Tensor) -> Tensor:
    """The mean cosine between each teacher view and each different student view of the same image.

    teacher: (2, batch, width). student: (views, batch, width), the same two global views first.
    """
    teacher, student = _unit(teacher), _unit(student)
    all_pairs = (teacher.sum(0) * student.sum(0)).sum()
    same_view = (teacher * student[: len(teacher)]).sum()
    return (all_pairs - same_view) / (len(teacher) * (len(student) - 1) * student.shape[1])


def second_moment(views: Tensor) -> Tensor:
    """Z'Z of each view, in float64, which autocast leaves alone. views: (views, batch, width)."""
    views = views.double()
    return views.mT @ views


def coding_rate(moment: Tensor, count: int, eps: float) -> Tensor:
    """How much room the projections fill. moment: (views, width, width), summed over count images on all ranks."""
    width = moment.shape[-1]
    spread = torch.eye(width, dtype=moment.dtype, device=moment.device) + width / (count * eps) * moment
    factor, failed = torch.linalg.cholesky_ex(spread)
    # A failure poisons the gradient too, which is what makes every rank skip the step.
    log_determinant = 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1) * torch.where(failed > 0, torch.nan, 1.0)
    return (width + count) / (width * count) * log_determinant.mean()


def patch_alignment(teacher: Tensor, student: Tensor) -> Tensor:
    """The mean cosine between patch tokens, on the teacher's grid. Each is (batch, h, w, width)."""
    if student.shape != teacher.shape:
        student = F.interpolate(student.permute(0, 3, 1, 2), teacher.shape[1:3], mode="bilinear").permute(0, 2, 3, 1)
    student = student.float()
    return ((_unit(teacher) * student).sum(-1) / student.norm(dim=-1).clamp(min=1e-8)).mean()


def effective_rank(moment: Tensor) -> float:
    """How many directions the features use: the exponential of the entropy of their singular values."""
    if not moment.isfinite().all():
        return float("nan")
    singular = torch.linalg.eigvalsh(moment).clamp(min=0).sqrt()
    return float(torch.special.entr(singular / singular.sum().clamp(min=1e-30)).sum().exp())
