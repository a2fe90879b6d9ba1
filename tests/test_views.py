"""Batched views against torchvision, sample by sample."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as tv
from hypothesis import given
from hypothesis import strategies as st

from deo_ray.bands import MULTISPECTRAL, Units
from deo_ray.models import card
from deo_ray.recipes import colour
from deo_ray.recipes.base import Batch
from deo_ray.recipes.crops import DRAWS, draw_boxes, resized_crops
from deo_ray.recipes.views import ViewsConfig, make_views
from tests import helpers

CONFIG = ViewsConfig(global_size=32, local_size=16, local_count=3)


def batch_of(count, first=0):
    image = torch.from_numpy(np.stack([helpers.counts(40, seed=first + n) for n in range(count)]))
    return Batch(
        image,
        torch.ones(count, 40, 40, dtype=torch.bool),
        MULTISPECTRAL,
        Units.REFLECTANCE,
        np.full((count, 2), 40),
        first=first,
    )


@given(st.integers(8, 90), st.integers(8, 90), st.integers(4, 60), st.integers(0, 99))
def test_crops_equal_torchvisions_antialiased_bicubic(height, width, size, seed):
    random = np.random.default_rng(seed)
    images = torch.from_numpy(random.random((2, 3, height, width), np.float32))
    boxes = draw_boxes(random.random((2, 3, DRAWS)), np.tile([height, width], (2, 1)), (0.05, 1))
    for image, own, crops in zip(images, boxes.astype(int).tolist(), resized_crops(images, boxes, size), strict=True):
        for (top, left, rows, columns), crop in zip(own, crops, strict=True):
            expected = tv.resized_crop(
                image, top, min(left, left + columns), rows, abs(columns), [size, size], tv.InterpolationMode.BICUBIC
            )
            torch.testing.assert_close(crop, expected.flip(-1) if columns < 0 else expected, atol=1e-4, rtol=0)


def test_crop_areas_and_flips_follow_the_settings():
    boxes = draw_boxes(np.random.default_rng(0).random((2000, 1, DRAWS)), np.full((2000, 2), 200), (0.05, 0.4))[:, 0]
    areas = np.abs(boxes[:, 2] * boxes[:, 3]) / 200**2
    assert (areas.min(), areas.mean(), areas.max(), (boxes[:, 3] < 0).mean()) == pytest.approx(
        (0.05, 0.225, 0.4, 0.5), abs=0.025
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "amounts"),
    [
        (colour.brightness, tv.adjust_brightness, [0.6, 1.4]),
        (colour.contrast, tv.adjust_contrast, [0.6, 1.4]),
        (colour.saturation, tv.adjust_saturation, [0.8, 1.2]),
        (colour.hue, tv.adjust_hue, [-0.1, 0.03, 0.1]),
        (colour.blur, lambda image, sigma: tv.gaussian_blur(image, [9, 9], [sigma]), [0.1, 2.0]),
        (lambda rgb, _: colour.solarise(rgb), lambda image, _: tv.solarize(image, 0.5), [0]),
        (lambda rgb, _: colour.grey(rgb), lambda image, _: tv.rgb_to_grayscale(image), [0]),
    ],
)
def test_colour_changes_equal_torchvisions(ours, theirs, amounts):
    # Few levels, so that channels often tie.
    rgb = torch.randint(0, 6, (len(amounts), 3, 20, 24), generator=torch.Generator().manual_seed(0)) / 5
    expected = torch.stack([theirs(image, amount) for image, amount in zip(rgb, amounts, strict=True)])
    torch.testing.assert_close(ours(rgb.clone(), np.array(amounts)), expected, atol=1e-5, rtol=0)


def test_a_samples_views_do_not_depend_on_its_neighbours():
    for whole, part in zip(
        make_views(batch_of(4), CONFIG, True), make_views(batch_of(2, first=2), CONFIG, True), strict=True
    ):
        torch.testing.assert_close(whole.multispectral[2:], part.multispectral)
        torch.testing.assert_close(whole.rgb[2:], part.rgb)


def test_colour_reaches_the_ten_band_input_only_as_released():
    plain, coloured, released = (
        make_views(batch_of(2), replace(CONFIG, **changes), True)[0]
        for changes in ({"colour": 0}, {}, {"altered_rgb_in_multispectral": True})
    )
    assert torch.equal(plain.multispectral, coloured.multispectral)
    assert not torch.allclose(plain.rgb, coloured.rgb)
    torch.testing.assert_close(released.multispectral[:, :, :3], card.OPTICAL.standardise(released.rgb))


def test_the_shift_moves_only_the_other_bands():
    plain, shifted = (
        make_views(batch_of(2), replace(CONFIG, shift=shift), True)[0].multispectral for shift in (0, 0.2)
    )
    torch.testing.assert_close(plain[:, :, :3], shifted[:, :, :3])
    assert shifted.isfinite().all() and not torch.allclose(plain[:, :, 3:], shifted[:, :, 3:])


def test_a_sharp_photograph_replaces_rgb_with_the_same_crop():
    batch, config = batch_of(3), replace(CONFIG, colour=0)
    ramp = torch.linspace(0, 1, 40).expand(3, 3, 40, 40)
    batch.image = torch.cat([ramp * 3000, batch.image[:, 3:].float()], dim=1)
    plain = make_views(batch, config, True)[0]
    batch.sharp, batch.sharp_rows = (255 * (1 - torch.linspace(0, 1, 120))).expand(1, 3, 120, 120), [1]
    sharp = make_views(batch, config, True)[0]
    torch.testing.assert_close(sharp.rgb[1], 1 - plain.rgb[1], atol=0.02, rtol=0)
    torch.testing.assert_close(sharp.multispectral[1, :, :3], card.OPTICAL.standardise(sharp.rgb[1]))
    assert torch.equal(sharp.rgb[::2], plain.rgb[::2])
