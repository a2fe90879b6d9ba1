"""Heads: their networks, their training, and their scores."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import deo_ray
from benchmarks.plain_deo import stock_upernet
from deo_ray.data.shards import Shards
from deo_ray.data.stream import Steps
from deo_ray.errors import InputError
from deo_ray.models.bundle import open_bundle, read_card
from deo_ray.models.upernet import UPerNet
from deo_ray.recipes import metrics, probes
from deo_ray.training import evaluation
from deo_ray.training.logs import read_metrics
from tests import helpers
from tests.ranks import on_ranks
from tests.reference import seeded
from tests.test_training import job_for, train

QUICK = {"train.steps": 24, "train.batch_size": 8, "train.validate_every": 8, "head.width": 16, "optim.lr": 0.01}


@given(st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_upernet_equals_the_stock_one(height, width, training):
    torch.manual_seed(0)
    ours = UPerNet([4, 6, 8, 10], 8, 3).train(training)
    stock = stock_upernet(ours).train(training)
    stages = [
        seeded.noise(f"stage{n}", 4, 4 + 2 * n, -(-height >> n), -(-width >> n)).requires_grad_() for n in range(4)
    ]
    expected, found = stock(stages), ours(stages)
    with torch.no_grad():
        pairs = [(found, expected), (ours(stages), expected)]
    pairs += zip(*(torch.autograd.grad(output.square().sum(), stages) for output in (found, expected)), strict=True)
    for value, wanted in pairs:
        assert (value - wanted).norm() <= (1e-3 if training else 1e-5) * wanted.norm() + 1e-7


def test_a_wide_upernet_in_inference_equals_the_stock_one():
    ours = UPerNet([4, 6, 8, 10], 128, 3).eval()
    stages = [seeded.noise(f"stage{n}", 2, 4 + 2 * n, -(-37 >> n), -(-34 >> n)) for n in range(4)]
    expected = stock_upernet(ours).eval()(stages)
    with torch.inference_mode():
        assert (ours(stages) - expected).norm() < 1e-5 * expected.norm()


def test_scores_equal_scikit_learns():
    true, predicted = torch.randint(0, 4, (2, 500), generator=torch.Generator().manual_seed(0))
    scores = metrics.scores(
        metrics.confusion(predicted, true.masked_fill(torch.arange(500) >= 400, 255), 5), list("abcde")
    )
    flags, logits = seeded.noise("flags", 50, 3) > 0, seeded.noise("logits", 50, 3)
    several = metrics.scores(metrics.count(logits, flags, True), list("abc"))
    for average in ("macro", "micro"):
        assert scores[f"{average}_iou"] == pytest.approx(
            sklearn.jaccard_score(true[:400], predicted[:400], average=average)
        )
        assert scores[f"{average}_f1"] == pytest.approx(sklearn.f1_score(true[:400], predicted[:400], average=average))
        assert several[f"{average}_f1"] == pytest.approx(sklearn.f1_score(flags, logits > 0, average=average))
    assert scores["classes"]["e"]["iou"] is None
    assert metrics.change_f1(metrics.confusion(predicted % 2, true % 2, 2)) == pytest.approx(
        sklearn.f1_score(true % 2, predicted % 2)
    )


def test_the_linear_probe_predicts_as_scikit_learns():
    labels = torch.arange(300) % 3
    features = seeded.noise("features", 300, 12) + seeded.noise("centres", 3, 12)[labels] / 2
    expected = (
        make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8))
        .fit(features[:200], labels[:200])
        .predict(features[200:])
    )
    assert probes.linear_probe(features[:200], labels[:200], features[200:]).tolist() == expected.tolist()


def test_cka_is_one_for_a_rotation_and_low_for_noise():
    features = seeded.noise("features", 500, 8)
    assert probes.linear_cka(
        features, 3 * features @ torch.linalg.qr(seeded.noise("turn", 8, 8))[0] + 1
    ) == pytest.approx(1)
    assert probes.linear_cka(features, seeded.noise("other", 500, 8)) < 0.05


def test_a_segmenter_learns_and_the_best_model_is_exported(masked_chips, bundles, tmp_path, cli):
    job = job_for(masked_chips, tmp_path, QUICK | {"backbone": bundles["backbone"], "train.zero_stage": 3}, "finetune")
    [folder, _] = on_ranks(2, train, job)
    best = max(row["val_macro_iou"] for row in read_metrics(folder) if "val_macro_iou" in row)
    result = json.loads(
        cli("evaluate", f"{folder}/model", masked_chips, "--split", "val", "--json", "--out", tmp_path / "scores")
    )
    assert result["macro_iou"] == pytest.approx(best, abs=1e-4) and best > 2 * result["majority_baseline"]["macro_iou"]
    assert np.sum(result["confusion"], 1).tolist() == Shards(masked_chips).manifest.class_counts["val"]
    assert {path.name for path in tmp_path.glob("scores/*")} == {"evaluation.json", "samples.png", "confusion.png"}
    assert torch.equal(
        deo_ray.load(f"{folder}/model").backbone.norm.weight, deo_ray.load(bundles["backbone"]).norm.weight
    )


def test_a_segmenter_is_the_same_on_any_workers_and_refuses_micro_batches_that_would_change_it(
    masked_chips, bundles, tmp_path
):
    def job(name, **train):
        settings = {f"train.{key}": value for key, value in ({"steps": 3, "log_every": 1} | train).items()}
        return job_for(masked_chips, tmp_path / name, QUICK | settings | {"backbone": bundles["backbone"]}, "finetune")

    one, three = (on_ranks(ranks, train, job(str(ranks), checkpoint_every=2))[0] for ranks in (1, 3))
    losses = [[row["loss"] for row in read_metrics(folder)] for folder in (one, three)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    expected, found = (deo_ray.load(f"{folder}/model").head.decoder.fusion.batch_norm for folder in (one, three))
    torch.testing.assert_close(found.running_var, expected.running_var, rtol=1e-2, atol=0)
    with pytest.raises(InputError, match="was the whole batch, now 1 of 2 micro-batches on 1 worker"):
        on_ranks(1, train, job("1", micro_batch_size=4))
    with pytest.raises(InputError, match="its result would change with the workers"):
        job("elastic", micro_batch_size=4, min_workers=1, workers=2)


def count_validation(model, location, rows):
    shards = Shards(location)
    return evaluation.count_over(
        evaluation.make_protocol(open_bundle(model), shards), shards, rows, torch.device("cpu")
    ).tolist()


def test_validation_counts_every_sample_once_with_more_ranks_than_samples(masked_chips, bundles):
    arguments = (bundles["segment"], masked_chips, np.arange(3))
    assert on_ranks(4, count_validation, *arguments) == [count_validation(*arguments)] * 4
    assert np.sum(count_validation(*arguments)) == 3 * 64 * 64


def test_cached_features_give_the_same_losses_and_are_computed_once(masked_chips, bundles, tmp_path):
    found = {}
    for gigabytes in (0, 1):
        job = job_for(
            masked_chips, tmp_path, QUICK | {"backbone": bundles["backbone"], "head.cache_gb": gigabytes}, "finetune"
        )
        torch.manual_seed(0)
        shards, images = job.open_shards(), []
        recipe = job.build(shards)
        recipe.untrained.frozen.multispectral_stem.register_forward_hook(
            lambda _, x, __, seen=images: seen.append(len(x[0]))
        )
        found[gigabytes] = (
            [recipe(batch)["loss"].item() for [batch] in Steps(shards, np.arange(2), 0, 2).stream(range(12), 0)],
            sum(images),
        )
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-5) and found[1][1] <= 2 * 4 < found[0][1] == 24


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    from dataclasses import replace

    from deo_ray.data.own_files import LabelOptions, own_source
    from deo_ray.data.sharding import write_shards

    folder, before = tmp_path_factory.mktemp("pairs"), helpers.counts(256)
    changed = np.kron(np.random.default_rng(0).random((16, 16)) < 0.3, np.ones((16, 16), bool))
    for name, values in (("before", before), ("after", np.where(changed, before[::-1] + 2000, before))):
        helpers.write_raster(folder / f"{name}.tif", values, helpers.MULTISPECTRAL)
    labels = LabelOptions(
        str(helpers.write_raster(folder / "mask.tif", changed * np.uint8(255))), after=str(folder / "after.tif")
    )
    write_shards(replace(own_source([folder / "before.tif"], labels), size=32), folder / "shards")
    return str(folder / "shards")


def test_a_change_model_trains_its_trunk(pairs, bundles, tmp_path):
    [folder] = on_ranks(
        1, train, job_for(pairs, tmp_path, QUICK | {"backbone": bundles["backbone"], "optim.lr": 3e-3}, "finetune")
    )
    model = deo_ray.load(f"{folder}/model")
    assert evaluation.evaluate(f"{folder}/model", pairs).result["change_f1"] > 0.7
    assert not torch.equal(
        model.backbone.multispectral_stem.conv.weight, deo_ray.load(bundles["backbone"]).multispectral_stem.conv.weight
    )


@pytest.mark.parametrize("shards", ["chips", "masked_chips", "pairs"])
def test_a_plain_dinov2_serves_every_head(request, tmp_path, shards):
    job = job_for(
        request.getfixturevalue(shards), tmp_path, QUICK | {"backbone": "vit_small_patch14_dinov2.lvd142m"}, "finetune"
    )
    shards = job.open_shards()
    recipe = job.build(shards)
    recipe(shards.batch([0, 1]))["loss"].backward()
    assert all(p.grad is not None for p in recipe.parameters() if p.requires_grad)
    model, card = recipe.export()
    assert (
        type(getattr(model.head, "decoder", model.head)).__name__
        == {"classify": "LinearHead", "segment": "UPerNet", "change": "UNet"}[card.kind]
    )
    assert model(*shards.batch([0]).model_inputs(card.inputs[0])).shape[:2] == (1, len(card.classes))


def test_a_multi_label_classifier_learns(tmp_path, cli, bundles):
    rows = []
    for number in range(28):
        image = helpers.counts(32, seed=number) // 8 + 300
        image[:3] += 2000 * (number % 2)
        image[7:] += 2000 * (number // 2 % 2)
        helpers.write_raster(tmp_path / f"scenes/{number}.tif", image, helpers.MULTISPECTRAL, **helpers.PLAIN)
        rows.append(f"{number},ground{'|bright' * (number % 2)}{'|dry' * (number // 2 % 2)}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    cli("shard", tmp_path / "scenes", tmp_path / "s", "--labels", tmp_path / "labels.csv", "--offset", 0)
    [folder] = on_ranks(
        1, train, job_for(f"{tmp_path}/s", tmp_path, QUICK | {"backbone": bundles["backbone"]}, "finetune")
    )
    assert read_card(f"{folder}/model").multilabel
    assert json.loads(cli("evaluate", f"{folder}/model", tmp_path / "s", "--json"))["micro_f1"] > 0.9


def test_a_backbone_is_probed_and_only_like_results_are_ranked(chips, bundles, tmp_path, cli):
    for name, options in (("folds", []), ("again", []), ("test", ["--split", "test"])):
        (tmp_path / name).write_text(cli("evaluate", bundles["backbone"], chips, "--json", *options))
    result = json.loads((tmp_path / "folds").read_text())
    assert result["linear"] > 0.9 and result["knn"] > 0.75 and result["protocol"]["samples"] == 40
    assert bundles["backbone"] in cli("compare", tmp_path / "folds", tmp_path / "again")
    assert "split: all against test" in cli("compare", tmp_path / "folds", tmp_path / "test", status=2)


def test_what_shard_was_told_reaches_the_run_and_the_map(tmp_path, cli, bundles):
    image = helpers.write_raster(tmp_path / "a.tif", helpers.photograph(64))
    mask = helpers.write_raster(tmp_path / "m.tif", helpers.photograph(64)[0] % 3)
    sharding = ["shard", image, tmp_path / "s", "--labels", mask, "--bands", "blue,green,red", "--overwrite"]
    settings = {"backbone": bundles["backbone"], "train.steps": 1, "train.batch_size": 2, "data.validation": "null"}
    cli(*sharding, "--classes", "a,b,c")
    [folder] = on_ranks(1, train, job_for(f"{tmp_path}/s", tmp_path, settings | {"data.validation": None}, "finetune"))
    mapping = ["map", f"{folder}/model", image, tmp_path / "map.tif"]
    assert "read with --bands blue,green,red" in cli(*mapping, status=2)
    cli(*mapping, "--bands", "red,green,blue")
    cli(*sharding, "--classes", "c,b,a")
    words = [
        f"{key}={value}" for key, value in (settings | {"data.url": tmp_path / "s", "run.storage": tmp_path}).items()
    ]
    assert "classes: was ['a', 'b', 'c'], now ['c', 'b', 'a']" in cli("finetune", *words, status=2)


def test_mismatched_labels_and_empty_splits_are_refused(chips, bundles, tmp_path, cli):
    common = [f"backbone={bundles['backbone']}", f"run.storage={tmp_path}"]
    assert "are for task=classify" in cli("finetune", f"data.url={chips}", "task=segment", *common, status=2)
    assert "has the classes bright, dark" in cli("evaluate", bundles["classify"], chips, status=2)
    mask = helpers.write_raster(tmp_path / "m.tif", helpers.photograph()[0] % 2)
    cli("shard", helpers.ten_band_file(tmp_path / "a.tif"), tmp_path / "s", "--labels", mask)
    assert "the split 'val'" in cli("finetune", f"data.url={tmp_path}/s", *common, status=2)
