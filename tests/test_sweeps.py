"""Sweeps: their definitions, their variants, their statistics, and real runs on Ray Tune."""

import csv
import json
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from ray import tune

from deo_ray.distributed.search import DistinctOptuna
from deo_ray.distributed.trial import Plan
from deo_ray.models.teachers import RadioTeacher, TimmTeacher
from deo_ray.training.presets import compose_job, parse_words, preset_names
from deo_ray.training.sweeps import report
from deo_ray.training.sweeps.definition import compose_sweep
from deo_ray.training.sweeps.trials import Trial, ranked, read_trials
from tests import helpers
from tests.servers import wait_for
from tests.test_training import NO_TEACHER


def variants():
    sweeps = {name: compose_sweep({"sweep": name}) for name in preset_names("sweep")}
    return [
        pytest.param(sweep, own, id=f"{name}: {row}")
        for name, sweep in sweeps.items()
        for row, own in sweep.points().items()
    ]


class MadeUpRadio(torch.nn.Module):
    """RADIO's documented interface on a ViT with random weights, since its own do not download without the web."""

    def __init__(self):
        super().__init__()
        self.vit = TimmTeacher("vit_tiny_patch16_224").backbone.vit
        self.blocks = self.vit.blocks

    def get_nearest_supported_resolution(self, height, width):
        return round(height / 16) * 16, round(width / 16) * 16

    def forward_intermediates(self, x, **options):
        final, layers = self.vit.forward_intermediates(x, **options)
        return SimpleNamespace(summary=final[:, :3].flatten(1)), layers


@pytest.mark.parametrize(("sweep", "own"), variants())
def test_every_variant_of_every_ready_sweep_takes_optimiser_steps(
    chips, masked_chips, tmp_path, monkeypatch, sweep, own
):
    compose_job(sweep.job, own | {"preset": "paper"})
    if "data.url" in own:  # a shard set beside the sweep's
        (tmp_path / own["data.url"].removeprefix("../")).symlink_to(masked_chips)
        masked_chips = tmp_path / "coco-stuff"
    if name := own.get("teacher.name"):
        teacher = RadioTeacher(MadeUpRadio()) if "radio" in name else TimmTeacher(name.replace("large", "small"))
        monkeypatch.setattr("deo_ray.training.pretrain.TeacherConfig.load", lambda _: teacher)
    is_deo = sweep.job == "pretrain"
    given = {"sweep": sweep.name, "data.url": str(chips if is_deo else masked_chips), "run.storage": str(tmp_path)}
    job = compose_job(sweep.job, (helpers.TINY if is_deo else {}) | compose_sweep(given).trial_settings(own, 0))
    shards = job.locate()
    torch.manual_seed(0)
    recipe, batch, losses = job.build(shards).train(), shards.batch([0, 25] if is_deo else [0]), []
    trained = [parameter for parameter in recipe.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, 1e-5, fused=True)
    for _ in range(2):
        torch.manual_seed(0)
        losses.append(recipe(batch)["loss"])
        losses[-1].backward()
        assert all(parameter.grad is not None for parameter in trained)
        optimiser.step()
    assert losses[1] < losses[0]


@pytest.mark.parametrize(
    ("definition", "words", "cause"),
    [
        ("grid: {loss.gama: [1]}", [], "Did you mean loss.gamma"),
        ("gird: {loss.gamma: [1]}", [], "Did you mean grid"),
        ("grid: {loss.gamma: 1}", [], "needs a list"),
        ("grid: [", [], "not a YAML mapping"),
        ("grid: {loss.gamma: [1, -1]}", [], "cannot be negative"),
        ("space: {optim.lr: {log: [0, 1]}}", [], "must be like"),
        ("space: {views.local_count: {int: [1.5, 4]}}", [], "must be like"),
        ("grid: {loss.gamma: [1]}", ["train.seed=abc"], "whole number"),
        ("grid: {loss.gamma: [1]}", ["sweep.metric=loss"], "never the loss"),
        ("grid: {loss.gamma: [1]}", ["loss.gamma=2"], "what this sweep varies"),
        ("grid: {loss.gamma: [1]}", ["data.splits=all"], "which validates"),
        ("grid: {train.workers: [2, 3]}", [], "3 workers cannot share"),
    ],
)
def test_a_bad_sweep_is_refused_before_ray_starts(chips, tmp_path, cli, monkeypatch, definition, words, cause):
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    (tmp_path / "sweep.yaml").write_bytes(f"\ufeff{definition}\r\n".encode())
    assert cause in cli(
        "sweep",
        f"sweep={tmp_path}/sweep.yaml",
        f"data.url={chips}",
        *(f"{k}={v}" for k, v in NO_TEACHER.items()),
        *words,
        status=2,
    )


def test_the_report_says_which_gaps_are_real_and_keeps_text_as_text(tmp_path):
    sweep = compose_sweep({"sweep": "coding_rate", "run.storage": str(tmp_path), "data.url": "/my shards"})
    scores = {"<b>best</b>": [0.80, 0.82, 0.81], "=close": [0.79, 0.82, 0.80], "far": [0.60, 0.62, 0.61]}
    trials = [
        Trial(row, {"loss.gamma": 0.5}, seed, "folder", "", "done", [{"step": 1, "loss": score, "val_linear": score}])
        for row, own in scores.items()
        for seed, score in enumerate(own)
    ]
    trials.append(Trial("broken", {}, 0, "folder", "", "failed", error="out of <memory>"))
    assert [line[3].split(" (")[0] for line in report.table(ranked(trials, "val_linear"))] == [
        "best",
        "within noise",
        "worse",
        "-",
    ]
    report.write_report(sweep, trials, "val_linear", {"untrained": 0.5})
    page = (tmp_path / "sweep-coding_rate/report.html").read_text()
    assert "&lt;b&gt;best" in page and "out of &lt;memory&gt;" in page and "81.0 ± 1.0" in page and "http" not in page
    assert "'=close" in [
        row[0] for row in csv.reader((tmp_path / "sweep-coding_rate/results.csv").read_text().splitlines())
    ]
    again = compose_job("pretrain", parse_words(shlex.split(report.command(sweep, trials[1]))[2:]))
    assert (again.loss.gamma, again.train.seed, again.data.url) == (0.5, 1, "/my shards")


def test_a_row_is_not_ranked_by_its_luckiest_seed_or_by_settings_that_it_no_longer_has(tmp_path):
    def trial(row, gamma, seed, score, status="done"):
        return Trial(row, {"loss.gamma": gamma}, seed, "folder", "", status, [{"step": 1, "val_linear": score}])

    thinned = [trial("lucky", 1, 0, 0.9), trial("lucky", 1, 1, 0.1, "stopped")]
    assert ranked([*thinned, trial("steady", 2, 0, 0.8)], "val_linear")[0].name == "steady"
    (tmp_path / "own.yaml").write_text("variants: {edited: {loss.gamma: 3}, renamed: {loss.gamma: 2}}")
    plan = Plan(compose_sweep({"sweep": f"{tmp_path}/own.yaml"}), "val_linear", {}, {}, None)
    assert [plan.row_of(trial("edited", gamma, 0, 1)) for gamma in (1, 2, 3)] == [None, "renamed", "edited"]
    assert report.unfinished(plan.sweep, [trial("edited", 3, 0, 1)]).startswith("5 of 6 trials")


def test_optuna_proposes_no_setting_twice():
    searcher = DistinctOptuna({"loss.gamma": tune.choice([0, 1, 2])}, "val_linear", "max", seed=0)
    *proposed, last = [searcher.suggest(str(number)) for number in range(4)]
    searcher.on_trial_complete("2", {"val_linear": 0.5})
    assert sorted(config["loss.gamma"] for config in proposed) == [0, 1, 2] and last == searcher.FINISHED


def test_analyse_gives_cka_and_running_cost(chips, bundles, cli):
    result = json.loads(cli("analyse", bundles["backbone"], chips, "--teacher", "vit_small_patch14_dinov2.lvd142m"))
    assert result["linear_cka"].keys() == {"rgb", "ten_bands"} and all(
        0 < value < 1 for value in result["linear_cka"].values()
    )
    assert 0.4 < result["inference"]["gflop_per_image"] < 0.8 and result["inference"]["kwh_per_million_images"] > 0


# Runs a sweep on a private Ray, then counts the placement groups that are still reserved. A stopped trial's leak
# is a race, so the sweep starts with one for certain, which holds every CPU.
DRIVER = """
import sys, time
from deo_ray.cli import main
from deo_ray.distributed import cluster
from deo_ray.distributed.reservations import Releaser
import ray
Releaser.setup = lambda *_, **__: ray.get(ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}]).ready())
with cluster.connected(dashboard=True):
    try:
        main(sys.argv[1:])
    finally:
        for _ in range(100):
            if not (left := [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]):
                break
            time.sleep(0.2)
        print("placement groups left:", len(left))
"""


def start_sweep(tmp_path, chips, definition, *words):
    (tmp_path / "own.yaml").write_text(definition)
    settings = (
        helpers.TINY
        | NO_TEACHER
        | {"sweep": tmp_path / "own.yaml", "data.url": chips, "run.storage": tmp_path, "sweep.seeds": 1}
    )
    command = [sys.executable, "-c", DRIVER, "sweep", *(f"{key}={value}" for key, value in settings.items()), *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_a_failed_trial_leaves_the_others_alone_and_a_rerun_repeats_no_finished_one(chips, tmp_path):
    definition, folder = "grid: {optim.lr: [1e-3, 1e30]}", tmp_path / "sweep-own"
    process = start_sweep(tmp_path, chips, definition, "train.max_skipped_steps=1", "sweep.concurrent=1")
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 1 and "1 of 2 trials failed" in output, output
    assert "was not finite" in (folder / "report.html").read_text() and "placement groups left: 0" in output
    events = [path.read_bytes() for path in folder.glob("tune/*/*/events.out.*")]
    assert any(b"_hparams_" in content and b"optim.lr" in content for content in events)
    first, second = sorted(
        [path.stat().st_mtime for path in trial.rglob("*") if path.is_file()] for trial in folder.glob("trials/*")
    )
    assert max(first) < min(second), "the trials ran at once"
    written = {path: path.stat().st_mtime_ns for path in folder.glob("trials/*/model/*")}
    process = start_sweep(tmp_path, chips, definition.replace(", 1e30", ""))
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0 and "RayTrainWorker" not in output, output
    assert written and all(path.stat().st_mtime_ns == when for path, when in written.items())


@pytest.mark.slow
def test_the_cap_on_time_ends_a_sweep_and_says_what_is_left(chips, tmp_path):
    process = start_sweep(tmp_path, chips, "grid: {optim.lr: [1e-3]}\nmax_hours: 0.008", "train.steps=100000")
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0 and "1 of 1 trials have not been run" in output, output
    assert [trial.status for trial in read_trials(str(tmp_path / "sweep-own")).values()] == ["running"]
    assert "placement groups left: 0" in output


@pytest.mark.slow
def test_eight_optuna_trials_with_early_stopping_on_a_cluster_that_fits_one_survive_their_driver(data, tmp_path, cli):
    cli("shard", data / "eurosat_ms", chips := tmp_path / "shards", "--dataset", "eurosat")
    definition = "space: {optim.lr: {log: [1e-4, 1e-1]}}\nsearch: optuna\nasha: true\nmetric: knn\nsamples: 8"
    words, folder = ["train.cpus_per_worker=2", "train.steps=20"], str(tmp_path / "sweep-own")
    process = start_sweep(tmp_path, chips, definition, *words)
    wait_for(
        lambda: sum(trial.is_over for trial in read_trials(folder).values()) >= 2 or process.poll(), 300, "two trials"
    )
    process.kill()
    over = {name: trial for name, trial in read_trials(folder).items() if trial.is_over}
    process = start_sweep(tmp_path, chips, definition, *words)
    output, trials = process.communicate(timeout=900)[0], read_trials(folder)
    assert process.returncode == 0 and "placement groups left: 0" in output, output
    assert len(trials) == 8 and {trial.status for trial in trials.values()} == {"done", "stopped"}
    assert all(trials[name] == trial for name, trial in over.items())
