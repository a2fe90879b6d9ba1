"""The whole path on synthetic scenes: shard, pretrain, probe, fine-tune and map."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from deo_ray import storage
from deo_ray.console import say
from deo_ray.data.manifest import MANIFEST
from deo_ray.data.own_files import LabelOptions, own_source
from deo_ray.data.sharding import write_shards
from deo_ray.data.synthetic import CLASSES, write_synthetic_scenes
from deo_ray.distributed import cluster
from deo_ray.distributed.train import run_job
from deo_ray.mapping.maps import map_scene
from deo_ray.mapping.options import Extras
from deo_ray.training.evaluation import evaluate
from deo_ray.training.job import Job
from deo_ray.training.presets import compose_job

SCENES = 6


def _shard(folder: Path, destination: str) -> None:
    if not storage.exists(f"{destination}/{MANIFEST}"):
        write_synthetic_scenes(folder, range(SCENES))
        write_shards(
            replace(own_source([folder / "scenes"], LabelOptions(str(folder / "masks"), CLASSES)), size=64), destination
        )


def use_synthetic_data_if_none(job: Job) -> None:
    if job.data.url is None and (job.name, job.preset) == ("pretrain", "small"):
        say("No data.url was given, so this run trains on the demo's synthetic scenes")
        job.data.url = storage.absolute(cluster.lasting(job.run.storage)) + "/synthetic-shards"
        job.run.name = job.run.name or "pretrain-synthetic"
        storage.check_bucket(job.data.url)
        with TemporaryDirectory() as folder:
            _shard(Path(folder), job.data.url)


def run_demo(location: Path) -> None:
    folder = Path(storage.absolute(location))
    shards = str(folder / "shards")
    say(
        f"1/5 Generating and sharding {SCENES} synthetic scenes. They are made up, "
        "so the scores show only that the parts work"
    )
    _shard(folder, shards)
    common = {"data.url": shards, "run.storage": str(folder)}
    with cluster.connected():
        say("2/5 Pretraining a small DEO, with DINOv2-S as its optical teacher")
        backbone = run_job(compose_job("pretrain", common | {"run.name": "pretrain", "train.steps": 80}))
        probes = evaluate(backbone, shards).result
        say(f"3/5 Probing its features: linear {probes['linear']:.1%}, k-NN {probes['knn']:.1%}")
        say("4/5 Training a segmentation head on the frozen trunk")
        head = run_job(
            compose_job("finetune", common | {"run.name": "segment", "backbone": backbone, "train.steps": 120})
        )
    say(f"    macro IoU on held-out ground: {evaluate(head, shards).result['macro_iou']:.1%}")
    say("5/5 Mapping a synthetic scene that training never saw")
    write_synthetic_scenes(folder / "new", [SCENES])
    extras = Extras(vectors=str(folder / "map.gpkg"), preview=str(folder / "map.png"))
    result = map_scene(
        head, folder / "new" / "scenes" / f"synthetic_{SCENES}.tif", folder / "map.tif", extras=extras, overwrite=True
    )
    for entry in result.summary()["classes"]:
        print(f"{entry['name']}: {entry['hectares']:,.0f} ha")
    print(f"map: {result.files['map']}\npolygons: {result.files['vectors']}\npreview: {result.files['preview']}")
