"""Each benchmark reader, on generated files in its documented layout."""

import datetime
import json
import os
import pickle
from collections import OrderedDict

import h5py
import numpy as np
import pytest

from deo_ray.bands import MULTISPECTRAL, RGB, SENTINEL2, Units
from deo_ray.data.datasets.geobench import SETS
from deo_ray.data.shards import Shards
from deo_ray.training.presets import compose_job
from tests.helpers import PLAIN, photograph, write_raster
from tests.test_labels import write_polygons

HALVES = np.repeat([[0, 1]], 16, 0).repeat(8, 1).astype(np.uint8)


def marked(bands, size=16):
    """Each band holds a value that names it."""
    return np.stack([np.full((size, size), 100 * (SENTINEL2.index(band) + 1), np.uint16) for band in bands])


def assert_ten_bands(batch):
    assert batch.bands == MULTISPECTRAL and batch.units is Units.REFLECTANCE
    assert np.array_equal(batch.image[0, :, 0, 0], marked(MULTISPECTRAL)[:, 0, 0])


@pytest.fixture
def shard(tmp_path, cli):
    """Shard tmp_path/files. Gives the manifest and the train split, which the set's preset must accept."""

    def run(name, preset=None):
        cli("shard", tmp_path / "files", tmp_path / "shards", "--dataset", name, "--workers", 1)
        shards = Shards(tmp_path / "shards")
        if preset:
            job = compose_job("finetune", {"preset": preset})
            assert (job.task, job.train.batch_size, job.train.epochs) == (shards.manifest.task, 64, 50)
        return shards.manifest, shards.batch(shards.rows(["train"]))

    return run


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", SETS)
def test_geobench(tmp_path, shard, name):
    spec, folder = SETS[name], tmp_path / "files" / name.replace("-sa-", "-SA-")
    folder.mkdir(parents=True)
    arrays = dict(zip(("Red", "Green", "Blue"), photograph(16) / 255 / spec.scale, strict=True))
    if spec.units is Units.REFLECTANCE:
        true = [*SENTINEL2[:8], *SENTINEL2[9:], "B8A"] if name == "m-eurosat" else SENTINEL2
        arrays = {
            f"{band[1:].zfill(3 if 'A' in band else 2)} - Name": v * 1e-4 / spec.scale
            for band, v in zip(SENTINEL2, marked(true), strict=True)
        }
        arrays |= {"02 - VH.Imaginary": np.zeros((16, 16)), "Cloud Probability": np.zeros((16, 16))}
    label = np.eye(43, dtype=int)[[2, 5]].sum(0) if spec.multilabel else 3
    for sample in "abc":
        with h5py.File(folder / f"{sample}.hdf5", "w") as file:
            for key, values in (arrays | ({"label": HALVES} if isinstance(spec.classes, str) else {})).items():
                file[key + "_2019-04-03" * (name in ("m-nz-cattle", "m-cashew-plant"))] = values
            attributes = {
                "label": label,
                "date": datetime.date.today(),
                "bands": OrderedDict(a=1),
                "trap": Trap(str(tmp_path / "ran")),
            }
            file.attrs["pickle"] = str(pickle.dumps(attributes))
    (folder / "default_partition.json").write_text(json.dumps({"train": ["a"], "valid": ["b"], "test": ["c"]}))
    manifest, batch = shard("geobench", name)
    assert manifest.splits == {"train": 1, "val": 1, "test": 1} and not (tmp_path / "ran").exists()
    assert np.array_equal(batch.target[0], HALVES if manifest.task == "segment" else label)
    if spec.units is Units.REFLECTANCE:
        assert_ten_bands(batch)
    else:
        assert batch.bands == RGB and np.array_equal(batch.image[0], photograph(16))


def test_fmow_follows_its_csv_and_pairs_photographs(tmp_path, shard):
    for image in (0, 100, 7):
        write_raster(
            tmp_path / f"files/fmow-sentinel/train/port/port_3/port_3_{image}.tif", marked(SENTINEL2, 20 + image)
        )
    write_raster(tmp_path / "files/fmow-rgb/train/port/port_3/port_3_0_rgb.jpg", np.full((3, 500, 600), 90, np.uint8))
    (tmp_path / "files/fmow-sentinel/train.csv").write_text(
        ",category,location_id,image_id,timestamp\n0,port,3,0,x\n1,port,3,100,x\n"
    )
    _, batch = shard("fmow")
    assert_ten_bands(batch)
    assert (
        len(batch) == 2
        and batch.sharp_rows == [0]
        and batch.sharp.shape == (1, 3, 384, 384)
        and (batch.sharp == 90).all()
    )


def test_spacenet1(tmp_path, shard):
    (tmp_path / "files/geojson").mkdir(parents=True)
    for number in range(8):
        write_raster(tmp_path / f"files/3band/3band_AOI_1_RIO_img{number}.tif", photograph(40, 44))
        write_polygons(tmp_path / f"files/geojson/Geo_AOI_1_RIO_img{number}.geojson", [(0, 0, 22, 40)], "EPSG:4326")
    (tmp_path / "files/geojson/Geo_AOI_1_RIO_img1.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    manifest, batch = shard("spacenet1", "spacenet1")
    assert manifest.splits == {"train": 6, "val": 1, "test": 1} and manifest.shape == (224, 224)
    assert batch.target[0, :, :112].all() and not batch.target[0, :, 112:].any() and not batch.target[1].any()


def test_sen1floods11(tmp_path, shard):
    for split in ("train", "valid", "test"):
        write_raster(tmp_path / f"files/HandLabeled/S2Hand/{split}_1_S2Hand.tif", marked(SENTINEL2).astype(np.int16))
        write_raster(tmp_path / f"files/HandLabeled/LabelHand/{split}_1_LabelHand.tif", HALVES.astype(np.int16) * 2 - 1)
        (tmp_path / f"files/flood_{split}_data.csv").write_text(f"{split}_1_S1Hand.tif,{split}_1_LabelHand.tif\r\n")
    _, batch = shard("sen1floods11", "sen1floods11")
    assert_ten_bands(batch)
    assert np.array_equal(batch.target[0], np.where(HALVES, 1, 255))


def test_pastis(tmp_path, shard):
    image = marked(["B02", "B03", "B04", *MULTISPECTRAL[3:]]).astype(np.int16)
    for folder, prefix, values in (
        ("DATA_S2", "S2", [image, image * 9, image // 2]),
        ("ANNOTATIONS", "TARGET", [HALVES * 19, HALVES]),
    ):
        (tmp_path / "files" / folder).mkdir(parents=True)
        for fold in range(1, 6):
            np.save(tmp_path / "files" / folder / f"{prefix}_{fold}0.npy", values)
    features = [{"properties": {"ID_PATCH": 10 * fold, "Fold": fold}} for fold in range(1, 6)]
    (tmp_path / "files/metadata.geojson").write_text(json.dumps({"features": features}))
    manifest, batch = shard("pastis", "pastis")
    assert_ten_bands(batch)
    assert manifest.splits == {"train": 3, "val": 1, "test": 1} and np.array_equal(batch.target[0], HALVES * 19)


def test_levir_cd(tmp_path, shard):
    for split in ("train", "val", "test"):
        for part, values in (
            ("A", photograph(512)),
            ("B", photograph(512, seed=1)),
            ("label", np.eye(512, dtype=np.uint8) * 255),
        ):
            write_raster(tmp_path / f"files/{split}/{part}/{split}_1.png", values)
    manifest, batch = shard("levir-cd", "levir-cd")
    assert manifest.splits == {"train": 4, "val": 4, "test": 4}
    assert np.array_equal(batch.after[0], photograph(512, seed=1)[:, :256, :256]) and np.array_equal(
        batch.target[0], np.eye(256)
    )


def test_oscd(tmp_path, shard):
    root = tmp_path / "files/Onera Satellite Change Detection dataset"
    for city, split in (("paris", "Train"), ("rio", "Test")):
        write_raster(f"{root} - {split} Labels/{city}/cm/cm.png", np.stack([HALVES * 255] * 3))
        for date in (1, 2):
            for band, values in zip(SENTINEL2, marked(SENTINEL2), strict=True):
                write_raster(f"{root} - Images/{city}/imgs_{date}_rect/{band}.tif", values * date, **PLAIN)
    manifest, batch = shard("oscd", "oscd")
    assert_ten_bands(batch)
    assert manifest.splits == {"train": 1, "test": 1} and np.array_equal(batch.target[0], HALVES)
    assert np.array_equal(batch.after.numpy(), 2 * batch.image.numpy())


@pytest.mark.parametrize(
    ("name", "image", "mask", "areas"),
    [
        ("potsdam", "2_Ortho_RGB/top_potsdam_{}_RGB.tif", "labels/top_potsdam_{}_label.tif", ("4_12", "2_13")),
        ("vaihingen", "top/top_mosaic_09cm_area{}.tif", "gts/top_mosaic_09cm_area{}.tif", ("1", "2")),
    ],
)
def test_isprs(tmp_path, shard, name, image, mask, areas):
    colours = np.array([(252, 255, 3), (0, 0, 0), (255, 0, 0), (255, 255, 255)], np.uint8)
    for area in areas:
        write_raster(tmp_path / "files" / image.format(area), photograph(16, 1200))
        write_raster(
            tmp_path / "files" / mask.format(area),
            colours[np.arange(16)[:, None].repeat(1200, 1) // 4].transpose(2, 0, 1),
        )
    manifest, batch = shard(name)
    assert manifest.splits == {"train": 2, "val": 2} and (manifest.shape, manifest.background) == (
        (512, 512),
        "clutter",
    )
    assert batch.target[1, ::128, 0].tolist() == [manifest.classes.index("car"), 255, 5, manifest.classes.index("road")]


def test_loveda(tmp_path, shard):
    for folder in ("Train/Urban", "Val/Rural"):
        write_raster(tmp_path / f"files/{folder}/images_png/1.png", photograph(16))
        write_raster(tmp_path / f"files/{folder}/masks_png/1.png", HALVES * 7)
    manifest, batch = shard("loveda")
    assert (
        batch.target[0, 0, [0, -1]].tolist() == [255, manifest.classes.index("farm")]
        and manifest.background == "background"
    )


def test_openearthmap_leaves_out_only_the_images_that_are_not_distributed(tmp_path, shard, cli):
    for name in ("new_york_1", "new_york_2"):
        write_raster(tmp_path / f"files/new_york/images/{name}.tif", photograph(16))
        write_raster(tmp_path / f"files/new_york/labels/{name}.tif", HALVES * 8)
    (tmp_path / "files/train.txt").write_text("new_york_1.tif\nxbd_town_1.tif\n")
    (tmp_path / "files/val.txt").write_bytes("\ufeff NEW_YORK_2.tif \r\n\r\n".encode())
    manifest, batch = shard("openearthmap")
    assert manifest.splits == {"train": 1, "val": 1} and manifest.classes[batch.target[0, 0, -1]] == "building"
    (tmp_path / "files/val.txt").write_text("new_york_3.tif")
    assert "new_york_3.tif does not exist" in cli(
        "shard", tmp_path / "files", tmp_path / "again", "--dataset", "openearthmap", status=2
    )


def test_coco_stuff(tmp_path, shard, cli):
    write_raster(tmp_path / "files/images/train2017/01.jpg", photograph(16)[:1])
    write_raster(tmp_path / "files/train2017/01.png", HALVES * 148)
    write_raster(tmp_path / "files/images/train2017/02.jpg", photograph(16))
    write_raster(tmp_path / "files/train2017/02.png", HALVES * 255)
    manifest, batch = shard("coco-stuff")
    assert len(manifest.classes) == 41 and batch.keys == ["train2017/01"] and batch.bands == RGB
    assert batch.target[0, 0, [0, -1]].tolist() == [255, 29] and manifest.classes[29] == "road"
    (tmp_path / "files/labels.txt").write_text("".join(f"{n}: thing {n}-other\n" for n in range(183)))
    write_raster(tmp_path / "files/train2017/01.png", np.arange(256, dtype=np.uint8).reshape(16, 16).clip(max=181))
    cli("shard", tmp_path / "files", tmp_path / "random", "--dataset", "coco-stuff:1")
    drawn = Shards(tmp_path / "random").manifest
    assert len(drawn.classes) == 41 and drawn.classes[0] == f"thing {drawn.class_ids[0] + 1}"


def test_a_folder_in_another_layout_is_refused(tmp_path, cli):
    write_raster(tmp_path / "files/a.png", photograph())
    assert "layout of levir-cd" in cli("shard", tmp_path / "files", tmp_path / "s", "--dataset", "LEVIR_CD", status=2)
    assert "Choose from" in cli("shard", tmp_path / "files", tmp_path / "s", "--dataset", "mnist", status=2)
