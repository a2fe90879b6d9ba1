"""The loop, on real DeepSpeed, in plain processes."""

import hashlib
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import deo_ray
from deo_ray import storage
from deo_ray.data.stream import Steps
from deo_ray.errors import InputError, TrainingError
from deo_ray.models import card
from deo_ray.recipes import losses
from deo_ray.training import checkpoints, schedules
from deo_ray.training.config import OptimConfig
from deo_ray.training.logs import read_metrics
from deo_ray.training.presets import compose_job, parse_words, preset_names
from tests import helpers
from tests.ranks import on_ranks

RUN = helpers.TINY | {
    "student.stochastic_depth": 0.3,
    "train.log_keys": True,
    "train.checkpoint_every": 2,
    "optim.lr": 1e-4,
    "projection.ema": 0.9,
}
NO_TEACHER = {"loss.a1": 0, "loss.a2": 0, "loss.a3": 0}


def job_for(shards, folder, settings=None, name="pretrain"):
    job = compose_job(
        name, (RUN if name == "pretrain" else {}) | {"data.url": shards, "run.storage": str(folder)} | (settings or {})
    )
    job.prepare()
    return job


def frozen_hash(recipe):
    teacher = recipe.untrained.frozen
    return teacher and hashlib.sha256(b"".join(p.numpy().tobytes() for p in teacher.state_dict().values())).hexdigest()


def train(job, poisoned_steps=()):
    from deo_ray.training.loop import Run

    run = Run(job, lambda _: None)
    before, losses_of = frozen_hash(run.recipe), run.recipe.forward

    def poisoned(batch, survey=False):
        terms = losses_of(batch, survey)
        # Only the last rank's loss, and not its gradient.
        is_bad = batch.step in poisoned_steps and batch.first + len(batch) == batch.total
        return terms | {"loss": terms["loss"] + torch.inf} if is_bad else terms

    run.recipe.forward = poisoned
    run.train()
    assert frozen_hash(run.recipe) == before
    return job.folder


def final_state(folder):
    return checkpoints.load_state(folder, checkpoints.latest(folder))


def assert_same_run(folder, expected, tolerance=2e-5):
    rows, wanted = read_metrics(folder), read_metrics(expected)
    assert [row["keys"] for row in rows] == [row["keys"] for row in wanted]
    for name in ("loss", "coding_rate", "lr", "feature_rank"):
        assert [row[name] for row in rows] == pytest.approx([row[name] for row in wanted], rel=5 * tolerance)
    state, wanted = final_state(folder), final_state(expected)
    assert state.keys() == wanted.keys()
    for part in ("model/", "averaged/", "exp_avg/", "exp_avg_sq/"):
        ours, theirs = (
            torch.cat([s[key].flatten() for key in wanted if key.startswith(part)]).double() for s in (state, wanted)
        )
        assert (ours - theirs).norm() <= tolerance * theirs.norm() * (10 if "exp" in part else 1), part


@pytest.fixture(scope="module")
def one_rank(chips, tmp_path_factory):
    return on_ranks(1, train, job_for(chips, tmp_path_factory.mktemp("one")))[0]


@pytest.mark.parametrize("each_tensor", [False, True])
def test_the_loop_equals_plain_adamw_and_an_fp32_average(chips, tmp_path, each_tensor):
    job = job_for(
        chips,
        tmp_path,
        {"optim.clip_each_tensor": each_tensor, "optim.clip": 0.05, "train.zero_stage": 2 + each_tensor},
    )
    state = final_state(on_ranks(2, train, job)[0])
    shards = job.open_shards()
    torch.manual_seed(0)
    recipe = job.build(shards).train()
    start = {key: value.clone() for key, value in recipe.state_dict().items()}
    average = {key: value.clone() for key, value in recipe.student.state_dict().items()}
    groups = [{"params": [p for p in recipe.parameters() if (p.ndim > 1) == decays]} for decays in (True, False)]
    optimiser = torch.optim.AdamW(groups, weight_decay=0)
    for step, [batch] in enumerate(Steps(shards, shards.rows(["train"]), 0, 4).stream(range(4), 0)):
        groups[0]["lr"] = groups[1]["lr"] = schedules.learning_rate(job.optim, 4, step, 4)
        groups[0]["weight_decay"] = schedules.weight_decay(job.optim, step, 4)
        optimiser.zero_grad()
        recipe(batch)["loss"].backward()
        for some in recipe.parameters() if each_tensor else [list(recipe.parameters())]:
            torch.nn.utils.clip_grad_norm_(some, 0.05)
        optimiser.step()
        recipe.after_update(step / 4)
        momentum = 1 - 0.1 * (1 + np.cos(np.pi * step / 4)) / 2
        average = {
            key: momentum * average[key] + (1 - momentum) * value for key, value in recipe.student.state_dict().items()
        }
    # Compared by how far the weights moved, which is far stricter than by their size.
    for saved, own, origin in (("model/", recipe.state_dict(), ""), ("averaged/0.", average, "student.")):
        error = torch.cat([(state[saved + key] - value).flatten() for key, value in own.items()])
        moved = torch.cat([(value - start[origin + key]).flatten() for key, value in own.items()])
        assert error.norm() < 2e-3 * moved.norm()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_two_ranks_equal_one(chips, tmp_path, one_rank, stage):
    assert_same_run(on_ranks(2, train, job_for(chips, tmp_path, {"train.zero_stage": stage}))[0], one_rank)


@pytest.mark.parametrize(("ranks", "micro_batch", "stage"), [(1, 3, 2), (2, 1, 3), (3, 4, 1)])
def test_micro_batches_and_uneven_shares_equal_the_whole_batch(chips, tmp_path, one_rank, ranks, micro_batch, stage):
    job = job_for(
        chips,
        tmp_path,
        {
            "train.micro_batch_size": micro_batch,
            "train.zero_stage": stage,
            "train.activation_checkpointing": ranks == 2,
        },
    )
    assert_same_run(on_ranks(ranks, train, job)[0], one_rank)


@pytest.mark.parametrize(("before", "after", "stage", "tolerance"), [(1, 1, 2, 0), (4, 2, 3, 2e-5), (1, 2, 1, 2e-5)])
def test_a_run_resumes_from_a_bucket_on_any_workers(chips, bucket, one_rank, before, after, stage, tolerance):
    [folder, *_] = on_ranks(before, train, job_for(chips, bucket))
    # As if it had been killed while uploading its last checkpoint.
    storage.remove(f"{folder}/checkpoints/step-000000004/checkpoint.json")
    storage.write_bytes(f"{folder}/checkpoints/step-000000004/state.safetensors", b"half")
    storage.remove(f"{folder}/model")
    assert checkpoints.latest(folder).step == 2
    on_ranks(after, train, job_for(chips, bucket, {"train.zero_stage": stage}))
    assert_same_run(folder, one_rank, tolerance)
    assert torch.equal(deo_ray.load(f"{folder}/model").norm.weight, final_state(folder)["model/student.norm.weight"])


def test_resuming_with_other_settings_is_refused_with_the_difference(chips, one_rank, cli):
    words = [
        f"{key}={value}" for key, value in (RUN | {"data.url": chips, "run.storage": storage.parent(one_rank)}).items()
    ]
    assert "loss.eps: was 0.05, now 0.1" in cli("pretrain", *words, "loss.eps=0.1", "train.workers=2", status=2)
    assert cli("pretrain", *words, "train.workers=2") == f"model: {one_rank}/model\n"


def test_a_run_logs_every_term_to_jsonl_and_tensorboard(one_rank):
    rows, events = read_metrics(one_rank), EventAccumulator(f"{one_rank}/tensorboard").Reload()
    for name in (
        "loss",
        "alignment",
        "coding_rate",
        "optical_cls",
        "optical_late",
        "optical_mid",
        "feature_rank",
        "images_per_second",
    ):
        assert {e.step: e.value for e in events.Scalars(name)} == pytest.approx(
            {row["step"]: row[name] for row in rows}
        )
    assert [row["step"] for row in rows] == [1, 2, 3, 4]


def test_a_loss_that_is_not_finite_on_one_rank_is_skipped_on_all_and_then_stops_the_run(chips, tmp_path):
    job = job_for(
        chips, tmp_path, NO_TEACHER | {"train.steps": 12, "train.max_skipped_steps": 3, "train.checkpoint_every": 1}
    )
    with pytest.raises(TrainingError, match="3 steps in a row, up to step 7"):
        on_ranks(2, train, job, {1, 4, 5, 6})
    assert [row["skipped"] for row in read_metrics(job.folder)] == [False, True, False, False, True, True, True]
    assert (checkpoints.latest(job.folder).step, checkpoints.latest(job.folder).updates) == (4, 3)
    assert all(value.isfinite().all() for value in final_state(job.folder).values())
    assert len(storage.list_files(f"{job.folder}/checkpoints")) == 2 * job.train.keep_checkpoints


def test_the_coding_rate_is_finite_on_a_batch_of_one_direction_and_poisons_a_failure():
    z = torch.ones(2, 4, 256, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        rate = losses.coding_rate(losses.second_moment(z / 16), 4, 0.05)
    assert rate.dtype == torch.float64 and rate.item() == pytest.approx(260 / 1024 * np.log(1 + 256 / 0.05))
    assert torch.autograd.grad(rate, z)[0].isfinite().all()
    failed = losses.coding_rate(-losses.second_moment(z), 4, 0.05)
    assert failed.isnan() and torch.autograd.grad(failed, z)[0].isnan().any()


def test_the_teacher_in_bf16_agrees_with_fp32(chips, tmp_path):
    teacher, rgb = job_for(chips, tmp_path).teacher.load().train(), torch.from_numpy(helpers.photograph(28))[None] / 255
    with torch.autocast("cpu", torch.bfloat16):
        low = teacher(rgb)
    assert not teacher.training
    assert all(
        torch.cosine_similarity(a.float(), b, dim=-1).min() > 0.99 for a, b in zip(low, teacher(rgb), strict=True)
    )


def test_a_collapsed_run_trips_the_alarm_and_a_healthy_one_does_not(chips, tmp_path):
    common = NO_TEACHER | {
        "train.steps": 60,
        "train.batch_size": 8,
        "train.log_every": 10,
        "train.checkpoint_every": 99,
        "views.local_count": 0,
    }
    for name, settings, collapses in (("healthy", {}, False), ("collapsed", {"loss.gamma": 0, "optim.lr": 0.03}, True)):
        [folder] = on_ranks(1, train, job_for(chips, tmp_path / name, common | settings))
        assert any(row["collapsed"] for row in read_metrics(folder)) is collapses


def test_rgb_shards_go_on_from_a_bundle_and_train_the_optical_path_alone(tmp_path, bundles, cli):
    for number in range(4):
        helpers.write_raster(tmp_path / f"photos/{number}.png", helpers.photograph(30 + number, seed=number))
    cli("shard", tmp_path / "photos", tmp_path / "shards")
    [folder] = on_ranks(1, train, job_for(f"{tmp_path}/shards", tmp_path, {"student.init": bundles["backbone"]}))
    before, after = deo_ray.load(bundles["backbone"]), deo_ray.load(f"{folder}/model")
    assert after.card.inputs == [card.OPTICAL] and "alignment" not in read_metrics(folder)[0]
    assert torch.equal(before.multispectral_stem.conv.weight, after.multispectral_stem.conv.weight)
    assert 0 < (before.rgb_stem.conv.weight - after.rgb_stem.conv.weight).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["train.stesp=3"], "unknown key 'train.stesp'. Did you mean train.steps"),
        (["train.steps=many"], "train.steps=many"),
        (["train.steps"], "Write key=value"),
        (["preset=huge"], "not one of paper, released, small"),
        (["preset=paper", "data.url=null"], "needs data.url"),
        (["train.zero_stage=4"], "1, 2 or 3"),
        (["train.workers=3", "train.batch_size=16"], "3 workers cannot share train.batch_size=16"),
        (["run.storage=s3://absent/runs"], "the bucket 'absent'"),
        (["data.url=s3://absent/shards"], "the bucket 'absent'"),
        (["teacher.weights=/absent/model.safetensors"], "does not exist"),
        (["teacher.sha256=00"], "has SHA-256"),
        (["teacher.name=resnet18"], "not a ViT"),
        (["student.init=/absent"], "not a model bundle"),
    ],
)
def test_bad_settings_are_refused_before_ray_starts(chips, tmp_path, cli, s3_server, monkeypatch, words, cause):
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    assert cause in cli("pretrain", f"data.url={chips}", f"run.storage={tmp_path}", *words, status=2)


def test_epochs_replace_the_presets_steps_and_none_is_no_folder(chips, tmp_path):
    job = compose_job("pretrain", parse_words([f"data.url={chips}", "train.epochs=64", "data.cache=None"]))
    samples = len(job.locate().rows(["train"]))
    assert (job.steps, job.data.cache) == (2 * samples, None)


def test_a_worker_that_cannot_see_the_drivers_folder_does_not_train(chips, tmp_path):
    from deo_ray.distributed.train import _worker

    with pytest.raises(InputError, match="on a shared disk"):
        on_ranks(1, _worker, {"job": pickle.dumps(job_for(chips, tmp_path, NO_TEACHER)), "id": "written-elsewhere"})


def test_a_missing_band_is_refused(tmp_path, cli):
    helpers.write_raster(tmp_path / "a.tif", helpers.counts()[:4], ["B04", "B03", "B02", "B08"])
    cli("shard", tmp_path / "a.tif", tmp_path / "s")
    assert "lacks B05, B06, B07, B8A, B11, B12" in cli("pretrain", f"data.url={tmp_path}/s", status=2)


def test_a_teacher_loads_offline_from_a_bucket_and_only_if_every_weight_fits(chips, tmp_path, bucket):
    teacher = job_for(chips, tmp_path).teacher
    state = teacher.load().backbone.vit.state_dict()
    save_file(state, tmp_path / "model.safetensors")
    storage.publish(tmp_path / "model.safetensors", f"{bucket}/teacher/model.safetensors")
    copy = job_for(chips, tmp_path, {"teacher.weights": f"{bucket}/teacher"}).teacher.load()
    assert torch.equal(copy.backbone.vit.pos_embed, state["pos_embed"])
    save_file(
        {f"model.{key}": value for key, value in load_file(tmp_path / "model.safetensors").items()},
        tmp_path / "prefixed.safetensors",
    )
    with pytest.raises(InputError, match=r"missing.*unexpected"):
        job_for(chips, tmp_path, {"teacher.weights": f"{tmp_path}/prefixed.safetensors"})


def test_a_dinov3_teacher_gives_its_middle_and_last_layers():
    from deo_ray.models.teachers import TimmTeacher, distilled_layers

    targets = TimmTeacher("vit_small_patch16_dinov3.lvd1689m")(torch.rand(2, 3, 32, 32))
    assert [tuple(target.shape) for target in targets] == [(2, 384), (2, 2, 2, 384), (2, 2, 2, 384)]
    assert (distilled_layers(12), distilled_layers(24)) == ([8, 11], [15, 23])


def test_presets_hold_the_papers_settings():
    paper, released = (compose_job("pretrain", {"preset": name}) for name in ("paper", "released"))
    assert [(j.loss.gamma, j.loss.a1, j.loss.a2, j.loss.a3) for j in (paper, released)] == [
        (1, 1, 0.5, 0.5),
        (0.5, 0.5, 0.25, 0.25),
    ]
    assert (paper.student.size, paper.views.local_count, paper.train.epochs) == ("swin_b", 10, 100)
    rates = [schedules.learning_rate(OptimConfig(), 1024, step, 1000) for step in (49, 99, 999)]
    assert rates == pytest.approx([1e-3, 2e-3, 1e-6], rel=0.01)
    assert [schedules.weight_decay(OptimConfig(), step, 1000) for step in (0, 1000)] == pytest.approx([0.04, 0.4])
    by_rate = {
        name: compose_job("finetune", {"preset": name}).optim.lr for name in preset_names("finetune") if name != "small"
    }
    assert {name: lr for name, lr in by_rate.items() if lr != 1e-4} == {
        "m-cashew-plant": 1e-2,
        "pastis": 0.1,
        "m-bigearthnet": 1e-3,
        "m-so2sat": 1e-3,
        "m-eurosat": 1e-2,
    }


def test_a_step_compiles_without_breaks_and_never_asks_the_device_for_a_value(chips, tmp_path):
    from torch._dynamo.testing import CompileCounter

    job = job_for(chips, tmp_path, {"train.batch_size": 16, "views.local_count": 2})
    shards, counter = job.open_shards(), CompileCounter()
    batches = [batch for [batch] in Steps(shards, shards.rows(["train"]), 0, 16).stream(range(3), 0)]
    # Tensors on the meta device have no values, so anything that would wait for a GPU raises here.
    recipe = job.build(shards).train().to("meta")
    recipe.untrained.to(torch.device("meta"))
    recipe(batches[0].to(torch.device("meta")))["loss"].backward()
    recipe.after_update(0.5)

    recipe, graphs = job.build(shards).train(), []
    expected = recipe(batches[0])["loss"]
    recipe.compile_hot_modules(backend=counter, fullgraph=True)
    for batch in batches:
        loss = recipe(batch)["loss"]
        graphs.append(counter.frame_count)
        assert batch.step or torch.allclose(loss, expected)
    assert graphs[0] > 0 and graphs[0] == graphs[-1]
