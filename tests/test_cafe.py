"""CAFe-DINO as users meet it: imported, trained, scored and mapped."""

import json

import numpy as np
import pytest
import rasterio
import torch

import deo_ray
from deo_ray.classes import split_list
from deo_ray.errors import InputError
from deo_ray.models.inference import sliding_logits
from deo_ray.training.logs import read_metrics
from tests import helpers
from tests.helpers import read_raster
from tests.ranks import on_ranks
from tests.reference import seeded
from tests.test_training import job_for, train

CLASSES = ["road", "building", "low vegetation", "tree", "car"]


def test_the_authors_checkpoint_imports_and_reproduces_its_logits(tmp_path, cli):
    torch.save(
        {"model": seeded.state_dict("cafe_small"), "optimizer": {"state": {}}, "epoch": 1}, tmp_path / "cafe.pth"
    )
    cli("import", tmp_path / "cafe.pth", tmp_path / "model")
    model, expected = deo_ray.load(tmp_path / "model"), seeded.vectors("cafe_small")["heads/logits"]
    with torch.no_grad():
        logits = model(seeded.image("window", 1, 3, 224, 224), model.encode_classes(CLASSES))
    assert (logits[..., ::2, ::2] - expected).norm() < 1e-4 * expected.norm()


def test_a_map_is_the_same_when_its_classes_are_reordered(tmp_path, cli, cafe_bundle):
    scene, names = helpers.ten_band_file(tmp_path / "a.tif", 120), ["forêt|woodland", "水", "road", "Built-up area"]
    (tmp_path / "classes.txt").write_bytes(("\ufeff" + "\r\n".join(names[::-1]) + "\r\n\r\n").encode())
    cli(
        "map",
        cafe_bundle,
        scene,
        tmp_path / "first.tif",
        "--classes",
        ",".join(names),
        "--cost-maps",
        tmp_path / "cost.png",
    )
    cli("map", cafe_bundle, scene, tmp_path / "second.tif", "--classes", tmp_path / "classes.txt")
    first = read_raster(tmp_path / "first.tif")
    assert np.array_equal(first, 3 - read_raster(tmp_path / "second.tif")) and len(np.unique(first)) > 1
    with rasterio.open(tmp_path / "first.tif") as file:
        assert file.tags()["CLASS_0"] == "forêt" and json.loads(file.tags()["DEO_RAY_PROVENANCE"])["prompts"] == names
    assert (tmp_path / "cost.png").stat().st_size > 1000


def test_more_classes_than_a_byte_holds_and_a_threshold(tmp_path, cli, cafe_bundle):
    scene = helpers.write_raster(tmp_path / "a.png", helpers.photograph(20))
    cli(
        "map", cafe_bundle, scene, tmp_path / "map.tif", "--classes", ",".join(map(str, range(256))), "--threshold", 0.9
    )
    assert (read_raster(tmp_path / "map.tif") == 256).all()


@pytest.mark.parametrize(
    ("classes", "cause"),
    [
        (" ", "no classes"),
        ("road", "at least two"),
        ("road,,car", "class 2 is blank"),
        ("Road,car, road", "given twice"),
        ("road|,car", "blank phrasing"),
        ("road," + "long " * 300, "token"),
        (",".join(map(str, range(1025))), "the limit is 1024"),
    ],
    ids=range(7),
)
def test_bad_classes_are_refused(tmp_path, cli, cafe_bundle, classes, cause):
    assert cause in cli(
        "map",
        cafe_bundle,
        helpers.ten_band_file(tmp_path / "a.tif"),
        tmp_path / "m.tif",
        "--classes",
        classes,
        status=2,
    )


def test_typed_lists_are_read_as_they_are_meant():
    assert split_list('\ufeff road ;"low  vegetation",\r\n\r\nfore\u0302t，水\n') == [
        "road",
        "low vegetation",
        "forêt",
        "水",
    ]


def test_a_line_with_a_comma_is_one_class_in_quotes_and_otherwise_refused():
    assert split_list('# mine\n"trees, broadleaf"\nwater') == ["trees, broadleaf", "water"]
    assert split_list("road, car,\nwater") == ["road", "car", "water"]
    for text, cause in (("trees, broadleaf\nwater", "one entry or several"), ("id,name\n1,trees\n2,water", "1=water")):
        with pytest.raises(InputError, match=cause):
            split_list(text)


def test_the_papers_protocol_averages_sixteen_windows():
    windows = []
    x = seeded.noise("x", 1, 3, 512, 512)
    torch.testing.assert_close(sliding_logits(lambda part: windows.append(len(part)) or part, x, 224, 112), x)
    assert sum(windows) == 16


def test_the_small_model_learns_from_class_names_and_records_its_protocol(masked_chips, tmp_path, cli):
    settings = {
        "train.steps": 24,
        "train.validate_every": 24,
        "train.batch_size": 2,
        "train.log_every": 1,
        "optim.lr": 5e-3,
    }
    [folder] = on_ranks(1, train, job_for(masked_chips, tmp_path, settings, "train-cafe"))
    result = json.loads(cli("evaluate", f"{folder}/model", masked_chips, "--split", "val", "--json"))
    assert result["macro_iou"] == pytest.approx(read_metrics(folder)[-1]["val_macro_iou"], abs=1e-4)
    assert result["macro_iou"] > 2 * result["majority_baseline"]["macro_iou"]
    assert {"samples_sha256", "prompts", "threshold", "resize", "background", "stride"} <= result["protocol"].keys()


def test_both_encoders_train_under_zero_3_on_two_ranks(masked_chips, cafe_bundle, tmp_path):
    settings = {
        "train.steps": 2,
        "train.batch_size": 2,
        "train.zero_stage": 3,
        "cafe.encoders": "both",
        "cafe.init": cafe_bundle,
        "data.validation": None,
    }
    [folder, _] = on_ranks(2, train, job_for(masked_chips, tmp_path, settings, "train-cafe"))
    before, after = (deo_ray.load(url).state_dict() for url in (cafe_bundle, f"{folder}/model"))
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert any(key.startswith("text.tower") for key in changed)
    assert {key.split(".")[3] for key in changed if key.startswith("image.")} == {"10", "11"}


def test_a_benchmark_is_scored_with_and_without_its_background(tmp_path, cli, cafe_bundle):
    helpers.write_raster(tmp_path / "files/Val/Rural/images_png/1.png", helpers.photograph(16))
    helpers.write_raster(
        tmp_path / "files/Val/Rural/masks_png/1.png", np.arange(256, dtype=np.uint8).reshape(16, 16) // 64
    )
    cli("shard", tmp_path / "files", tmp_path / "s", "--dataset", "loveda")
    for name, options in (("without", []), ("with", ["--threshold", 0.99])):
        (tmp_path / name).write_text(cli("evaluate", cafe_bundle, tmp_path / "s", "--json", *options))
    without, with_background = (json.loads((tmp_path / name).read_text()) for name in ("without", "with"))
    assert list(without["classes"]) == ["building", "road", "water", "barren", "tree", "farm"]
    assert (np.sum(without["confusion"]), np.sum(with_background["confusion"])) == (512**2 / 2, 512**2 * 3 / 4)
    assert with_background["classes"]["background"]["accuracy"] == 1
    assert "different protocols" in cli("compare", tmp_path / "without", tmp_path / "with", status=2)
