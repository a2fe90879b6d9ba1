import pytest
import torch
import torch.nn.functional as F

from benchmarks.plain_cafe import PlainAnyUp
from deo_ray.errors import InputError
from deo_ray.models.anyup import AnyUp, chunks
from deo_ray.models.cafe.layout import translate
from deo_ray.models.spares import Spares
from deo_ray.models.winograd import Winograd
from tests.reference import seeded

BOUND = 1e-4


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual - expected).detach().norm() / expected.detach().norm())


def in_our_layout(published):
    with torch.device("meta"):
        wanted = AnyUp().state_dict(prefix="upsampler.")
    state = translate({f"upsampler.{key}": value for key, value in published.items()}, wanted)
    return {key.removeprefix("upsampler."): value for key, value in state.items()}


@pytest.fixture
def anyup():
    model = AnyUp()
    model.load_state_dict(in_our_layout(seeded.state_dict("anyup")))
    return model


@pytest.fixture
def plain():
    model = PlainAnyUp()
    model.load_state_dict(seeded.state_dict("anyup"))
    return model


@torch.no_grad()
def test_a_square_image_matches_the_reference(anyup):
    output = anyup(seeded.image("square", 1, 3, 224, 224), seeded.noise("square/features", 1, 24, 14, 14))
    assert error(output[:, ::6, ::2, ::2], seeded.vectors("anyup")["square"]) < BOUND


@pytest.mark.parametrize("budget", [1, chunks.CPU_VALUES, chunks.GPU_VALUES])
@pytest.mark.parametrize("training", [False, True])
def test_an_oblong_batch_matches_the_reference_however_it_is_chunked(anyup, monkeypatch, budget, training):
    monkeypatch.setattr(chunks, "CPU_VALUES", budget)
    with torch.set_grad_enabled(training):
        output = anyup(seeded.image("oblong", 2, 3, 80, 112), seeded.noise("oblong/features", 2, 7, 5, 7))
    assert error(output[:, ::3], seeded.vectors("anyup")["oblong"]) < BOUND


@pytest.mark.parametrize(("size", "grid"), [((98, 28), (7, 2)), ((12, 120), (3, 30)), ((22, 18), (2, 18))])
@torch.no_grad()
def test_other_cell_sizes_match_dense_attention(anyup, plain, size, grid):
    image, features = seeded.image("other", 1, 3, *size), seeded.noise("other/features", 1, 5, *grid)
    assert error(anyup(image, features), plain(image, features)) < BOUND


@pytest.mark.parametrize("budget", [1, chunks.CPU_VALUES])
def test_gradients_match_dense_attention(anyup, plain, monkeypatch, budget):
    monkeypatch.setattr(chunks, "CPU_VALUES", budget)
    image, features = seeded.image("grad", 2, 3, 24, 40), seeded.noise("grad/features", 2, 6, 6, 10)
    inputs = [features.clone().requires_grad_() for _ in range(2)]
    for model, x in zip((anyup, plain), inputs, strict=True):
        (model(image, x) * seeded.noise("grad/output", 2, 6, 24, 40)).sum().backward()
    assert error(inputs[0].grad, inputs[1].grad) < BOUND
    expected = in_our_layout({name: weight.grad for name, weight in plain.named_parameters()})
    for name, weight in anyup.named_parameters():
        if name != "key_projection.bias":  # a softmax ignores it, so its gradient is only rounding
            assert error(weight.grad, expected[name]) < BOUND, name


def test_winograd_equals_a_direct_convolution():
    weight, image = seeded.noise("kernel", 5, 3, 3, 3), seeded.noise("padded", 2, 3, 10, 14)
    convolve, spares = Winograd(weight), Spares(enabled=True)
    for _ in range(2):  # the second call writes into the first one's spares
        output = convolve(image.permute(0, 2, 3, 1), spares).permute(0, 3, 1, 2)
        assert error(output, F.conv2d(image, weight)) < 1e-5


@pytest.mark.parametrize("grid", [(5, 4), (1, 4)])
def test_a_grid_that_does_not_fit_the_image_is_refused(anyup, grid):
    with pytest.raises(InputError, match="whole multiples"):
        anyup(torch.zeros(1, 3, 32, 32), torch.zeros(1, 2, *grid))
