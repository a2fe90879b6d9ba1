"""Each feature as its users call it, and its floor.

{models} holds the bundles, {in} the small or large inputs, and {out} nothing; {2_times} is 2 or 20.
Of Python, only the last statement is timed, except where a floor stands beside a whole command.
"""

from dataclasses import dataclass

FILES, MODELS, TRAINING, RAY = (
    f"from benchmarks.interfaces.{kind}_floors import *; " for kind in ("file", "model", "training", "ray")
)
CLASSES = "water,forest,field,road,roof"


@dataclass(frozen=True)
class Feature:
    name: str
    floor: str
    python: str | None = None
    command: str | None = None  # after `deo-ray`
    job: str | None = None  # after `ray job submit -- python`
    upload: tuple[str, str, dict[str, str]] | None = None  # the model, the file and the form's fields
    http_job: str | None = None  # the prefix to map
    has_sizes: bool = True
    trains: bool = False


def _training(name: str, job: str, shards: str, steps: int, more: str = "") -> Feature:
    words = f"data.url={{in}}/{shards} run.storage={{out}} train.steps={{{steps}_times}} data.validation=null {more}"
    floor = f"{TRAINING}take = prepared_steps('{job} {words}'); take()"
    return Feature(name, floor, None, f"{job} {words}", f"jobs/{job.replace('-', '_')}.py {words}", trains=True)


def _sharding(name: str, source: str, folders: bool) -> Feature:
    return Feature(
        name,
        f"{FILES}read_all('{{in}}/{source}')",
        "from deo_ray.data.own_files import *; from deo_ray.data.sharding import write_shards; "
        f"write_shards(own_source(['{{in}}/{source}'], LabelOptions(class_folders={folders})), '{{out}}')",
        f"shard {{in}}/{source} {{out}}" + " --dataset folders" * folders,
    )


_MAP = "from deo_ray import map_scene; from deo_ray.mapping.options import *; map_scene"
_CAFE = "import timm; from transformers import BertModel; "  # which loading it would import
_BACKBONE = "backbone={models}/backbone"
FEATURES = [
    Feature("help", "pass", command="--help", has_sizes=False),
    Feature(
        "start training",
        f"{RAY}empty_run('{{out}}')",
        command=f"finetune data.url={{in}}/classify run.storage={{out}} train.steps=1 data.validation=null {_BACKBONE}",
        has_sizes=False,
    ),
    Feature("start serving", f"{RAY}empty_server()", has_sizes=False),
    Feature(
        "inspect",
        f"{FILES}thumbnail('{{in}}/wide.tif')",
        python="from deo_ray import open_scene; from deo_ray.imagery.grid import Grid; "
        "open_scene('{in}/wide.tif').read(grid=Grid(512, 512))",
        command="inspect {in}/wide.tif --preview {out}/a.png",
    ),
    _sharding("shard a scene", "wide.tif", False),
    _sharding("shard chips", "chips", True),
    _training("pretrain", "pretrain", "classify", 2),
    _training("train classify", "finetune", "classify", 10, _BACKBONE),
    _training("train segment", "finetune", "segment", 6, _BACKBONE),
    _training("train change", "finetune", "change", 2, _BACKBONE),
    _training("train CAFe-DINO", "train-cafe", "segment", 2),
    Feature(
        "evaluate",
        f"{MODELS}chips('{{models}}/segment', '{{in}}/segment')",
        "from deo_ray.training.evaluation import evaluate; evaluate('{models}/segment', '{in}/segment', 'train')",
        "evaluate {models}/segment {in}/segment --split train --out {out}",
    ),
    Feature(
        "map",
        f"{MODELS}tiles('{{models}}/segment', '{{in}}/scene.tif')",
        _MAP + "('{models}/segment', '{in}/scene.tif', '{out}/map.tif')",
        "map {models}/segment {in}/scene.tif {out}/map.tif",
        "jobs/map.py {models}/segment {in}/scene.tif {out}",
        ("segment", "scene.tif", {}),
    ),
    Feature(
        "map with vectors",
        f"{MODELS}tiles_and_polygons('{{models}}/segment', '{{in}}/scene.tif', '{{in}}/map.tif')",
        _MAP + "('{models}/segment', '{in}/scene.tif', '{out}/map.tif', extras=Extras(vectors='{out}/map.gpkg'))",
        "map {models}/segment {in}/scene.tif {out}/map.tif --vectors {out}/map.gpkg",
        "jobs/map.py {models}/segment {in}/scene.tif {out} --outputs vectors",
        ("segment", "scene.tif", {"format": "geojson"}),
    ),
    Feature(
        "map words",
        f"{_CAFE}{MODELS}tiles('{{models}}/cafe', '{{in}}/narrow.tif', '{CLASSES}')",
        f"{_CAFE}{_MAP}('{{models}}/cafe', '{{in}}/narrow.tif', '{{out}}/map.tif', "
        f"MapOptions({tuple(CLASSES.split(','))}))",
        f"map {{models}}/cafe {{in}}/narrow.tif {{out}}/map.tif --classes {CLASSES}",
        f"jobs/map.py {{models}}/cafe {{in}}/narrow.tif {{out}} --classes {CLASSES}",
        ("cafe", "narrow.tif", {"classes": CLASSES}),
    ),
    Feature(
        "map many",
        f"{MODELS}tiles('{{models}}/segment', '{{in}}/scenes')",
        command="map-batch {models}/segment {in}/scenes {out}",
        job="jobs/map.py {models}/segment {in}/scenes {out}",
        http_job="scenes",
    ),
    Feature(
        "embed",
        f"{MODELS}tiles('{{models}}/backbone', '{{in}}/scene.tif', dense=True)",
        "from deo_ray import embed_scene; embed_scene('{models}/backbone', '{in}/scene.tif', '{out}/features.tif')",
        "embed {models}/backbone {in}/scene.tif {out}/features.tif",
    ),
    Feature(
        "import",
        f"{MODELS}copy_weights('{{in}}/published.pth', '{{out}}/copy.safetensors')",
        "from deo_ray.models.importing import import_checkpoints; import_checkpoints(['{in}/published.pth'], '{out}')",
        "import {in}/published.pth {out}",
    ),
    Feature("load", f"{MODELS}read_weights('{{in}}/imported')", "from deo_ray import load; load('{in}/imported')"),
]
