"""How well frozen features tell classes apart, and how alike two sets of features are."""

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS = 20
FOLDS = 5


def linear_probe(known: Tensor, labels: Tensor, unknown: Tensor) -> Tensor:
    """Predictions of logistic regression on standardised features, with an L2 penalty at scikit-learn's C = 1."""
    mean, std = known.mean(0), known.std(0, correction=0).clamp(min=1e-8)
    known, unknown = ((known - mean) / std).double(), ((unknown - mean) / std).double()
    layer = torch.nn.Linear(known.shape[1], int(labels.max()) + 1, device=known.device, dtype=known.dtype)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    optimiser = torch.optim.LBFGS(layer.parameters(), max_iter=200, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimiser.zero_grad()
        loss = F.cross_entropy(layer(known), labels) + layer.weight.square().sum() / (2 * len(known))
        loss.backward()
        return loss

    optimiser.step(objective)
    return layer(unknown).argmax(1)


def knn_probe(known: Tensor, labels: Tensor, unknown: Tensor) -> Tensor:
    """Votes of the nearest neighbours by cosine, weighted as in DINO."""
    known, flags = F.normalize(known, dim=1), F.one_hot(labels).float()
    votes = []
    for some in F.normalize(unknown, dim=1).split(1024):
        nearness, nearest = (some @ known.T).topk(min(NEIGHBOURS, len(known)))
        votes.append((flags[nearest] * (nearness / 0.07).exp()[..., None]).sum(1))
    return torch.cat(votes).argmax(1)


PROBES = {"linear": linear_probe, "knn": knn_probe}


def held_out(known: Tensor, labels: Tensor, unknown: Tensor, truth: Tensor) -> dict[str, float]:
    return {name: float((probe(known, labels, unknown) == truth).double().mean()) for name, probe in PROBES.items()}


def cross_validated(features: Tensor, labels: Tensor) -> dict[str, float]:
    """Accuracy over five seeded folds, each with the same mix of classes."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    order = order[labels.cpu()[order].argsort(stable=True)]
    right = dict.fromkeys(PROBES, 0.0)
    for fold in range(min(FOLDS, len(labels))):
        held = torch.zeros(len(labels), dtype=torch.bool)
        held[order[fold::FOLDS]] = True
        for name, accuracy in held_out(features[~held], labels[~held], features[held], labels[held]).items():
            right[name] += accuracy * int(held.sum())
    return {name: count / len(labels) for name, count in right.items()}


def linear_cka(first: Tensor, second: Tensor) -> float:
    """Centred kernel alignment of two (samples, width) matrices: 1 where one is a rotation of the other."""
    first, second = (x.double() - x.double().mean(0) for x in (first, second))
    return float((first.T @ second).square().sum() / ((first.T @ first).norm() * (second.T @ second).norm()))
