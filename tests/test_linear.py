"""oneDNN's products equal torch's own. They are switched on here whatever the processor."""

import random

import pytest
import torch
import torch.nn.functional as F

from benchmarks.cafe import peak_bytes
from deo_ray.models import linear
from deo_ray.models.anyup import AnyUp
from deo_ray.training import analysis

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")

LAYOUTS = [
    lambda *shape: torch.randn(shape),
    lambda *shape: torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))),
    lambda *shape: torch.randn(*shape[:-1], 2 * shape[-1])[..., 1::2],
    lambda *shape: torch.randn(shape[-1]).expand(shape),
]


@pytest.fixture(autouse=True)
def on_onednn(monkeypatch):
    monkeypatch.setattr(linear, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(linear, "LEAST_PRODUCTS", 1)


@pytest.mark.parametrize("seed", range(40))
def test_values_and_gradients_equal_torchs_in_any_layout(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    rows, inputs, outputs = choose([(), (1,), (37,), (2, 5, 3)]), choose([1, 3, 130, 200]), choose([1, 7, 128, 300])
    x, weight, bias, upstream = (
        choose(LAYOUTS)(*shape) for shape in ((*rows, inputs), (outputs, inputs), (outputs,), (*rows, outputs))
    )
    given = [x, weight, bias][: choose([2, 3])]
    trained = [part.requires_grad_() for part in choose([given, given[:1], given[1:]])]
    assert linear.takes_onednn(x, weight)

    def results(product):
        y = product(*given).mul_(2)  # callers change the result in place
        return y, *torch.autograd.grad(y, trained, upstream)

    torch.testing.assert_close(results(linear.linear), results(F.linear), rtol=1e-4, atol=1e-4)


def test_the_reported_flops_include_linear_layers(monkeypatch):
    monkeypatch.setattr(analysis, "SECONDS", 0.1)
    layer, x = linear.Linear(300, 200), torch.randn(2, 50, 300)
    assert analysis.running_cost(layer, x, "FRA")["gflop_per_image"] == pytest.approx(2 * 50 * 300 * 200 / 1e9)


@torch.inference_mode()
def test_upsampling_holds_no_more_memory_than_on_mkl(monkeypatch):
    model, image, features = AnyUp(), torch.randn(2, 3, 112, 112), torch.randn(2, 8, 7, 7)
    peak = peak_bytes(lambda: model(image, features))
    monkeypatch.setattr(linear, "PREFERS_ONEDNN", False)
    assert peak < 1.2 * peak_bytes(lambda: model(image, features))
