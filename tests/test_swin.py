"""The fast trunk against torchvision's, and its stochastic depth."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deo_ray.models.backbone import BackboneConfig
from deo_ray.models.published import our_key, to_torchgeo
from deo_ray.models.stochastic_depth import RUN, add_branch, draw_kept, kept_rows
from deo_ray.models.swin import SwinStudent
from deo_ray.models.torchvision_swin import TorchvisionDeo
from tests.reference import seeded

CONFIG = BackboneConfig("swin", 8, [2, 2, 2, 2], [1, 2, 2, 4])


def student(**changes):
    model = SwinStudent(replace(CONFIG, **changes))
    model.load_state_dict({key: seeded.weight(key, list(value.shape)) for key, value in model.state_dict().items()})
    return model


@given(st.integers(4, 150), st.integers(4, 150), st.sampled_from([3, 10]), st.sampled_from([4, 7, 12]))
def test_outputs_and_gradients_equal_torchvisions_at_any_size(height, width, bands, window):
    ours = student(window=window)
    theirs = torch.nn.ModuleDict({"feat_extr": TorchvisionDeo(ours.config)})
    theirs.load_state_dict(to_torchgeo(ours))
    x = seeded.noise("x", 2, bands, height, width)
    expected, stages = theirs["feat_extr"](x), ours.encode(x).stages
    with torch.no_grad():
        without_gradient = ours.encode(x).stages
    for found in (stages, without_gradient):
        for stage, wanted in zip(found, expected, strict=True):
            assert (stage - wanted).norm() < 1e-5 * wanted.norm()
    for outputs in (stages, expected):
        sum((stage * seeded.noise("direction", *stage.shape)).sum() for stage in outputs).backward()
    gradients = {our_key(key): p.grad for key, p in theirs.named_parameters() if p.grad is not None}
    assert len(gradients) > 100
    for key, wanted in gradients.items():
        assert (ours.get_parameter(key).grad - wanted).norm() <= 1e-4 * wanted.norm() + 1e-6, key


def test_skipping_rows_equals_masking_them():
    rates, tokens, layer = [0.25, 0.5], seeded.noise("tokens", 64, 5, 4), torch.nn.Linear(4, 4)
    mask = draw_kept(rates, 0, 64, [1])
    for flags, kept, rate in zip(mask, kept_rows(mask, rates, torch.device("cpu")), rates, strict=True):
        masked = tokens + layer(tokens) * torch.from_numpy(flags)[:, None, None] / (1 - rate)
        torch.testing.assert_close(add_branch(tokens, layer, kept), masked)


@given(st.integers(0, 200), st.integers(1, 200))
def test_kept_rows_do_not_depend_on_how_the_batch_is_shared(first, rows):
    assert np.array_equal(draw_kept([0.3], first, rows, [7]), draw_kept([0.3], 0, 400, [7])[:, first : first + rows])


def test_each_row_is_kept_at_the_stated_rate_and_shapes_are_fixed():
    masks = np.stack([draw_kept([0.3], 0, 2 * RUN, [step])[0] for step in range(600)])
    assert len(set(masks.sum(1))) == 1
    assert masks.mean(0) == pytest.approx(0.7, abs=0.08)


def test_activation_checkpointing_leaves_the_gradient_alone():
    gradients = []
    for recompute in (False, True):
        model = student(stochastic_depth=0.5).train()
        model.recompute_activations = recompute
        kept = kept_rows(draw_kept(model.drop_rates, 0, 3, [0]), model.drop_rates, torch.device("cpu"))
        assert any(entry and not len(entry.rows) for entry in kept), "one branch should drop every row"
        model.trunk(model.embed(seeded.noise("x", 3, 3, 60, 60)), kept).vector.square().sum().backward()
        gradients.append(model.rgb_stem.conv.weight.grad)
    torch.testing.assert_close(*gradients)
