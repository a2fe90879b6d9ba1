"""Our networks and losses against outputs of the authors' own code."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from deo_ray.bands import MULTISPECTRAL, Units
from deo_ray.models import card
from deo_ray.models.published import from_published, our_key
from deo_ray.models.teachers import OpticalTargets, OpticalTeacher
from deo_ray.recipes import losses
from deo_ray.recipes.base import Batch
from deo_ray.recipes.pretrain import LossConfig, Method, Pretraining
from deo_ray.recipes.views import Views
from tests.reference import seeded

BOUND = 1e-4
HEADS = {"head_ms": "multispectral", "cls_head": "cls", "patch_head_late": "late", "patch_head_mid": "mid"}


def relative_error(ours, theirs):
    return float((ours.detach() - theirs).norm() / theirs.norm())


def test_swin_b_matches_the_published_network():
    model, _ = from_published(seeded.state_dict("deo_swin_b"), "reference")
    expected = seeded.vectors("deo_swin_b")
    for name, shape in {"ms96": (2, 10, 96, 96), "rgb224": (1, 3, 224, 224), "ms100x140": (1, 10, 100, 140)}.items():
        with torch.no_grad():
            stages = model.features(seeded.image(name, *shape))
        for number, stage in enumerate(stages, 1):
            assert relative_error(stage[:, ::8], expected[f"{name}/stage{number}"]) < BOUND


@pytest.mark.parametrize("rate_on", ["student", "averaged"])
def test_loss_and_its_gradient_match_the_authors(rate_on):
    expected = seeded.vectors("deo_loss")
    shared = seeded.noise("shared", 1, 8, 256)
    student = F.normalize(seeded.noise("student", 12, 8, 256) + shared, dim=-1).double().requires_grad_()
    teacher = F.normalize(seeded.noise("teacher", 2, 8, 256) + shared, dim=-1).double()
    z = student[:2] if rate_on == "student" else (student[:2] + teacher) / 2
    alignment, half_rate = losses.alignment(teacher, student), losses.coding_rate(losses.second_moment(z), 8, 0.05) / 2
    (-alignment - half_rate).backward()
    assert relative_error(alignment, expected["alignment"]) < BOUND
    assert relative_error(half_rate, expected[f"half_rate/{rate_on}"]) < BOUND
    assert relative_error(student.grad, expected[f"grad/{rate_on}"]) < BOUND


class GivenTeacher(OpticalTeacher):
    vector_width = token_width = 768

    def targets(self, rgb):
        def by_image(name, *shape):
            return seeded.noise(f"optical/{name}", 6, *shape).unflatten(0, (2, 3)).transpose(0, 1).flatten(0, 1)

        tokens = [by_image(name, 196, 768).unflatten(1, (14, 14)) for name in ("mid", "late")]
        return OpticalTargets(by_image("cls", 768), *tokens)


def recipe_key(published):
    first, _, rest = (key := our_key(published)).partition(".")
    return f"heads.{HEADS[first]}.{rest}" if first in HEADS else f"student.{key}"


def test_a_whole_step_matches_the_authors():
    expected, state = seeded.vectors("deo_step"), seeded.state_dict("deo_step")
    method = Method(loss=LossConfig(gamma=0.5, a1=0.5, a2=0.25, a3=0.25))
    recipe = Pretraining(from_published(state, "reference")[0], GivenTeacher(None), method, multispectral=True).eval()

    def ours(published):
        return {recipe_key(key): value for key, value in published.items() if "position_index" not in key}

    recipe.load_state_dict(ours(state))
    averaged = ours(seeded.state_dict("deo_step", salt="ema/"))
    for network, prefix in zip(recipe.untrained.averaged, ("student.", "heads.multispectral."), strict=True):
        network.load_state_dict({key: averaged[prefix + key] for key in network.state_dict()})

    views = []
    for kind, size in (("global", 224), ("local", 96)):
        x = torch.stack([seeded.image(f"{kind}{view}", 3, 10, size, size) for view in range(2)], dim=1)
        views.append(Views(x, x[:, :, :3] * card.constant(card.OPTICAL.std, x) + card.constant(card.OPTICAL.mean, x)))
    projections = []
    recipe.heads["multispectral"].register_forward_hook(lambda _, __, z: projections.append(z))
    batch = Batch(torch.zeros(3), torch.zeros(3), MULTISPECTRAL, Units.REFLECTANCE, np.zeros(3), total=3)
    terms = recipe.losses(views, batch)
    terms["loss"].backward()

    assert relative_error(projections[0], expected["student_z"]) < BOUND
    assert relative_error(recipe.averaged_projections(views[0]), expected["ema_z"]) < BOUND
    assert relative_error(terms["alignment"], expected["alignment"]) < BOUND
    assert relative_error(terms["coding_rate"] / 2, expected["half_rate"]) < BOUND
    assert relative_error(terms["loss"], expected["total"]) < BOUND
    for name in ("optical_cls", "optical_late", "optical_mid"):
        assert abs(terms[name] - expected[name]) < 1e-6
    norms = ours({key.removeprefix("grad_norm/"): value for key, value in expected.items() if "grad_norm/" in key})
    assert norms.keys() == dict(recipe.named_parameters()).keys()
    for key, parameter in recipe.named_parameters():
        assert relative_error(parameter.grad.norm(), norms[key]) < BOUND, key
