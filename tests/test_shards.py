"""Writing shards, and reading them back in a fixed order."""

import hashlib
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from rasterio.transform import from_origin

from deo_ray import storage
from deo_ray.bands import MULTISPECTRAL
from deo_ray.data.shards import Shards
from deo_ray.data.stream import Steps, sample_order
from deo_ray.errors import InputError, StorageError
from tests import helpers
from tests.helpers import counts, photograph, read_raster, ten_band_file, write_raster


def everything(location):
    shards = Shards(location)
    return shards.batch(shards.rows(["all"]))


def test_a_scene_is_cut_into_integer_chips_and_empty_ones_are_dropped(tmp_path, cli):
    image = counts(100, 70)
    image[:, :32, :32] = 0
    output = cli("shard", write_raster(tmp_path / "a b.c.tif", image, MULTISPECTRAL), tmp_path / "s", "--size", 32)
    batch = everything(tmp_path / "s")
    assert "1 chips with no data" in output and len(batch) == 4 * 3 - 1 and batch.image.dtype == torch.uint16
    for key, chip in zip(batch.keys, batch.image.numpy(), strict=True):
        top, left = map(int, re.fullmatch(r"a b\.c_y(\d+)_x(\d+)", key).groups())
        assert np.array_equal(chip, image[:, top : top + 32, left : left + 32])


def test_webdataset_reads_the_shards_and_the_manifest_describes_them(chips):
    manifest = Shards(chips).manifest
    for shard in manifest.shards:
        assert hashlib.sha256(Path(chips, shard.name).read_bytes()).hexdigest() == shard.sha256
    samples = list(
        webdataset.WebDataset([f"{chips}/{shard.name}" for shard in manifest.shards], shardshuffle=False).decode()
    )
    images = np.stack([sample["image.npy"] for sample in samples])
    assert len(samples) == sum(manifest.splits.values()) == 40
    assert all(manifest.classes[sample["cls"]] == sample["__key__"].split("/")[0] for sample in samples)
    assert manifest.statistics["mean"] == pytest.approx(images.mean((0, 2, 3)), rel=0.01)
    assert manifest.statistics["std"] == pytest.approx(images.std((0, 2, 3)), rel=0.01)


def test_each_labelled_pixel_is_stored_once(tmp_path, cli):
    mask = (np.random.default_rng(0).random((100, 70)) < 0.3).astype(np.uint8)
    labels = write_raster(tmp_path / "m.tif", mask)
    cli("shard", ten_band_file(tmp_path / "a.tif", 100, 70), tmp_path / "s", "--size", 32, "--labels", labels)
    assert everything(tmp_path / "s").target.flatten().bincount()[:2].tolist() == np.bincount(mask.ravel()).tolist()


def test_splits_are_compact_areas_that_share_no_ground(tmp_path, cli):
    """Two dates of one place, on grids that are half a chip apart."""
    for name, shift in (("june", 0), ("july", 8)):
        place = from_origin(500_000 + 10 * shift, 5_000_000, 10, 10)
        write_raster(tmp_path / "scenes" / f"{name}.tif", photograph(230), transform=place)
        write_raster(tmp_path / "masks" / f"{name}_mask.tif", photograph(230)[0] % 2, transform=place)
    cli("shard", tmp_path / "scenes", tmp_path / "s", "--size", 16, "--labels", tmp_path / "masks")
    shards, ground = Shards(tmp_path / "s"), {}
    for split in ("train", "val", "test"):
        places = [re.fullmatch(r"(\w+)_y(\d+)_x(\d+)", key).groups() for key in shards.batch(shards.rows([split])).keys]
        corners = [(int(x) + 8 * (name == "july"), int(y)) for name, y, x in places]
        ground[split] = shapely.union_all([shapely.box(x, y, x + 16, y + 16) for x, y in corners])
    for first, second in (("train", "val"), ("train", "test"), ("val", "test")):
        assert ground[first].intersection(ground[second]).area == 0
    assert 0.08 < ground["val"].area / 230**2 < 0.2 and shapely.get_num_geometries(ground["val"]) <= 3


def test_a_bad_file_is_named_and_a_rerun_keeps_the_finished_shards(tmp_path, cli):
    for number in range(12):
        ten_band_file(tmp_path / "scenes" / f"{number}.tif", 600, 20, seed=number)
    bad, whole = tmp_path / "scenes/5.tif", (tmp_path / "scenes/5.tif").read_bytes()
    bad.write_bytes(whole[:-20_000] if whole[4] == 8 else whole[:20])
    arguments = ["shard", tmp_path / "scenes", tmp_path / "s", "--size", 64]
    assert "5.tif is damaged" in cli(*arguments, status=2)
    assert "no finished shards" in cli("pretrain", f"data.url={tmp_path}/s", status=2)
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("s/*.tar")}
    cli(*arguments, "--skip-bad")
    assert (
        list(Shards(tmp_path / "s").manifest.preparation["skipped"]) == [str(bad)]
        and len(everything(tmp_path / "s")) == 110
    )
    bad.write_bytes(whole)
    assert "--overwrite" in cli(*arguments, status=2)
    cli(*arguments, "--overwrite")
    assert finished and all(path.stat().st_mtime_ns == written for path, written in finished.items())
    cli("shard", tmp_path / "scenes", tmp_path / "clean", "--size", 64, "--workers", 1)
    assert torch.equal(everything(tmp_path / "s").image, everything(tmp_path / "clean").image)


def test_scenes_of_different_kinds_are_not_mixed(tmp_path, cli):
    ten_band_file(tmp_path / "scenes/a.tif")
    write_raster(tmp_path / "scenes/b.tif", photograph())
    assert "Shard them separately" in cli("shard", tmp_path / "scenes", tmp_path / "s", status=2)


def test_eurosat_has_b8a_in_its_place_and_twins_in_one_split(tmp_path, cli, data):
    for name in ("ms", "rgb"):
        cli(
            "shard",
            data / f"eurosat_{name}" / "Forest",
            data / f"eurosat_{name}" / "River",
            tmp_path / name,
            "--dataset",
            "eurosat",
        )
    ms, rgb = Shards(tmp_path / "ms"), Shards(tmp_path / "rgb")
    stored, batch = read_raster(data / "eurosat_ms/Forest/Forest_1.tif"), ms.batch([0])
    assert batch.keys == ["Forest_1"] and np.array_equal(batch.image[0], stored[[3, 2, 1, 4, 5, 6, 7, 12, 10, 11]])
    assert set(ms.batch(ms.rows(["test"])).keys) <= set(rgb.batch(rgb.rows(["test"])).keys)


@given(st.integers(1, 300), st.integers(0, 9))
def test_each_epoch_covers_every_sample_once(count, seed):
    first, second = sample_order(count, seed, 0, 2 * count).reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(count))
    assert count < 10 or first.tolist() != second.tolist()


@pytest.mark.parametrize(("ranks", "micro_batches", "processes"), [(2, 1, 2), (4, 2, 0), (3, 1, 0)])
def test_the_order_is_the_same_for_any_ranks_and_loader_processes(chips, ranks, micro_batches, processes):
    shards = Shards(chips)
    assert len({shard.count for shard in shards.manifest.shards}) > 1, "the shards should be unequal"

    def keys(ranks, micro_batches, processes):
        streams = [
            Steps(shards, shards.rows(["all"]), 0, 8, rank, ranks, micro_batches).stream(range(5), processes)
            for rank in range(ranks)
        ]
        return [key for step in zip(*streams, strict=True) for own in step for batch in own for key in batch.keys]

    assert keys(ranks, micro_batches, processes) == keys(1, 1, 0)
    assert set(Counter(keys(1, 1, 0)).values()) == {1}


def test_an_unreliable_bucket_gives_the_same_samples_and_a_damaged_shard_is_named(tmp_path, chips, bucket, flaky):
    helpers.classified_shards(tmp_path, bucket)
    flaky.fail_some_reads()
    assert torch.equal(everything(bucket).image, everything(chips).image) and flaky.faults > 10
    flaky.fault = lambda *_: None
    name = Shards(bucket).manifest.shards[0].name
    content = bytearray(storage.read_bytes(f"{bucket}/{name}"))
    content[2000] ^= 1
    storage.write_bytes(f"{bucket}/{name}", bytes(content))
    with pytest.raises(StorageError, match=f"{name} fails its checksum"):
        everything(bucket)
    storage.remove(f"{bucket}/{name}")
    with pytest.raises(InputError, match=f"{name} is missing"):
        Shards(bucket).check_complete()


def test_resuming_reads_only_the_steps_samples_and_the_cache_is_bounded(tmp_path, bucket, flaky):
    helpers.classified_shards(tmp_path, bucket)
    limit = sum(shard.bytes for shard in Shards(bucket).manifest.shards) // 2
    shards = Shards(bucket, str(tmp_path / "cache"), limit)

    def requests(action):
        flaky.requests.clear()
        action()
        return len(flaky.requests)

    assert requests(lambda: Steps(shards, shards.rows(["all"]), 0, 4)[1000]) == 4
    first = shards.batch(range(40))
    assert 0 < requests(lambda: shards.batch(range(40))) < 40 and torch.equal(
        shards.batch(range(40)).image, first.image
    )
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("cache/*/*")) <= limit


def test_shards_from_a_later_release_are_refused(tmp_path):
    storage.write_json(f"{tmp_path}/manifest.json", {"format_version": 2})
    with pytest.raises(InputError, match="Upgrade deo-ray"):
        Shards(tmp_path)
