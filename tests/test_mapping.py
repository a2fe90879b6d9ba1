"""Maps: the engine, the files, and the ways they could be silently wrong."""

import json
import resource
import signal
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyogrio
import pystac
import pytest
import rasterio
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Geod
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine, from_origin
from rio_cogeo.cogeo import cog_validate
from scipy import ndimage

from deo_ray import storage
from deo_ray.bands import MULTISPECTRAL
from deo_ray.data.shards import Shards
from deo_ray.errors import DeoRayError, StorageError
from deo_ray.imagery.catalogue import find_scenes
from deo_ray.imagery.raster import gdal_environment
from deo_ray.mapping.batch import plan_tasks, run_task
from deo_ray.mapping.maps import map_scene
from deo_ray.mapping.options import Extras, MapOptions
from deo_ray.mapping.vectors import trace
from deo_ray.models import card
from deo_ray.models.bundle import Bundle, open_bundle
from tests import helpers
from tests.helpers import counts, photograph, read_raster, ten_band_file, write_raster


def brightest_band(tile=16, resolution=None, classes=("red", "green", "blue")):
    """A per-pixel model, whose right map is plain to see."""
    model = torch.nn.Conv2d(3, 3, 1, bias=False)
    model.weight.data = torch.eye(3)[..., None, None]
    return Bundle(model, card.ModelCard("segment", {}, [card.PHOTOGRAPH], tile, resolution, list(classes)))


def painted(classes):
    return (np.eye(3, dtype=np.uint8) * 200 + 20)[classes].transpose(2, 0, 1)


def polygons_of(path):
    _, _, geometry, columns = pyogrio.raw.read(path)
    return shapely.from_wkb(geometry), *columns


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 80), st.sampled_from([0, 0.25, 0.75]))
def test_tiled_output_equals_the_whole_image_at_any_size(tmp_path_factory, height, width, block, overlap):
    folder, classes = tmp_path_factory.mktemp("tiled"), np.random.default_rng(height).integers(0, 3, (height, width))
    extras = Extras(confidence=str(folder / "confidence.tif"))
    map_scene(
        brightest_band(),
        write_raster(folder / "a.tif", painted(classes)),
        folder / "map.tif",
        MapOptions(overlap=overlap, block=block),
        extras=extras,
    )
    assert np.array_equal(read_raster(folder / "map.tif")[0], classes)
    assert (read_raster(extras.confidence) == round(100 / (1 + 2 * np.exp(-200 / 255)))).all()


def test_a_one_pixel_scene_maps(tmp_path, bundles):
    assert sum(map_scene(bundles["segment"], ten_band_file(tmp_path / "a.tif", 1), tmp_path / "map.tif").pixels) == 1


@pytest.mark.parametrize("kind", ["segment", "classify"])
def test_neither_block_size_nor_band_order_nor_fill_value_changes_a_map(tmp_path, bundles, kind):
    image, valid = counts(150, 230), np.tri(150, 230, 120, dtype=bool)
    order, maps = np.random.default_rng(0).permutation(10), []
    for number, (block, fill, bands) in enumerate([(4096, 0, range(10)), (50, 9999, order), (97, 65535, order[::-1])]):
        path = write_raster(
            tmp_path / f"{number}.tif",
            np.where(valid, image, np.uint16(fill))[bands],
            [MULTISPECTRAL[n] for n in bands],
            nodata=fill,
        )
        map_scene(bundles[kind], path, tmp_path / f"map{number}.tif", MapOptions(block=block))
        maps.append(read_raster(tmp_path / f"map{number}.tif")[0])
    assert np.array_equal(maps[0], maps[1]) and np.array_equal(maps[0], maps[2])
    assert np.array_equal(maps[0] == 255, ~valid) and len(np.unique(maps[0])) > 2
    assert kind == "segment" or len(np.unique(maps[0][64:128, 64:128])) == 1


def test_a_chip_gets_the_same_logits_in_validation_and_mapping(tmp_path, bundles, cli):
    path, bundle, seen = ten_band_file(tmp_path / "a.tif", 64, 50), open_bundle(bundles["segment"]), []
    bundle.model.register_forward_hook(lambda _, __, logits: seen.append(logits))
    cli("shard", path, tmp_path / "s")
    bundle.model(*Shards(tmp_path / "s").batch([0]).model_inputs(bundle.card.inputs[0]))
    map_scene(bundle, path, tmp_path / "python.tif")
    torch.testing.assert_close(seen[1], seen[0], atol=1e-4, rtol=0)
    cli("map", bundles["segment"], path, tmp_path / "map.tif")
    assert np.array_equal(read_raster(tmp_path / "map.tif"), seen[0].argmax(1)[..., :50])


def test_blending_removes_the_seams_of_a_real_network(tmp_path, bundles):
    path, jumps = ten_band_file(tmp_path / "a.tif", 256), {}
    for overlap, border in ((0, 64), (0.25, 48)):
        extras = Extras(confidence=str(tmp_path / f"{overlap}.tif"))
        map_scene(
            bundles["segment"], path, tmp_path / "map.tif", MapOptions(overlap=overlap), extras=extras, overwrite=True
        )
        steps = np.abs(np.diff(read_raster(extras.confidence)[0].astype(float))).mean(0)
        jumps[overlap] = steps[border - 1 :: border][:3].mean() / steps.mean()
    assert jumps[0] > 2 and jumps[0.25] < 1.3


def test_empty_tiles_never_reach_the_model(tmp_path):
    image, bundle, tiles = np.zeros((3, 160, 160), np.uint8), brightest_band(), []
    image[:, 70:74, 70:74] = 99
    bundle.model.register_forward_hook(lambda _, __, logits: tiles.append(len(logits)))
    map_scene(bundle, write_raster(tmp_path / "a.tif", image, nodata=0), tmp_path / "map.tif", MapOptions(overlap=0))
    assert sum(tiles) == 1


def test_the_map_is_a_cog_on_the_scenes_grid_with_everything_a_gis_needs(tmp_path, cli):
    model = helpers.random_bundle(
        tmp_path / "model", "segment", class_ids=[10, 20, 30, 40], classes=["water", "forêt", "a<b", "[red]"]
    )
    scene = ten_band_file(tmp_path / "S2A_20240506T101031.tif", 70, 600)
    names = {"confidence": "c.tif", "vectors": "v.gpkg", "stac": "item.json", "preview": "p.png"}
    output = cli(
        "map",
        model,
        scene,
        tmp_path / "out/map.tif",
        "--threshold",
        0.3,
        *(f"--{k}={tmp_path}/out/{v}" for k, v in names.items()),
    )
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"map.tif", "map.tif.aux.xml", *names.values()}
    assert (
        cog_validate(tmp_path / "out/map.tif", strict=True)[0] and cog_validate(tmp_path / "out/c.tif", strict=True)[0]
    )
    with rasterio.open(tmp_path / "out/map.tif") as file, rasterio.open(scene) as source:
        assert (file.crs, file.transform, file.shape, file.nodata) == (source.crs, source.transform, source.shape, 255)
        assert (file.tags()["CLASS_20"], file.tags()["CLASS_41"], file.colormap(1)[10]) == (
            "forêt",
            "other",
            (56, 120, 210, 255),
        )
        provenance, values = json.loads(file.tags()["DEO_RAY_PROVENANCE"]), file.read(1)
    assert (provenance["model_sha256"], provenance["source"]) == (open_bundle(model).card.weights_sha256, str(scene))
    confidence = read_raster(tmp_path / "out/c.tif")[0]
    assert confidence[values == 41].max() <= 30 <= confidence[values != 41].min()
    assert f"{(values == 20).sum() / 100:,.2f}" in output and "[red]" in output
    _, classes, ids, hectares = polygons_of(tmp_path / "out/v.gpkg")
    assert hectares[classes == "forêt"].sum() == pytest.approx((values == 20).sum() / 100)
    assert set(ids) == set(np.unique(values))
    item = pystac.Item.from_file(tmp_path / "out/item.json")
    assert item.assets["map"].get_absolute_href() == f"{tmp_path}/out/map.tif" and item.datetime.month == 5
    assert item.bbox[:2] == pytest.approx([15, 45.147], abs=0.001)


@pytest.mark.parametrize(
    ("crs", "transform"),
    [("EPSG:4326", from_origin(10, 70, 0.25, 0.25)), ("EPSG:3857", from_origin(0, 9e6, 5000, 5000))],
)
def test_hectares_are_true_where_the_projection_is_not(tmp_path, crs, transform):
    path = write_raster(tmp_path / "a.tif", painted(np.ones((80, 40), int)), crs=crs, transform=transform)
    result = map_scene(brightest_band(), path, tmp_path / "map.tif", extras=Extras(vectors=str(tmp_path / "v.geojson")))
    with rasterio.open(path) as file:
        box = shapely.segmentize(shapely.box(*rasterio.warp.transform_bounds(crs, "EPSG:4326", *file.bounds)), 0.01)
    true = Geod(ellps="WGS84").geometry_area_perimeter(box)[0] / 1e4
    [polygon], _, _, [hectares] = polygons_of(tmp_path / "v.geojson")
    assert [result.hectares[1], hectares] == pytest.approx([true, true], rel=1e-4) and polygon.bounds == pytest.approx(
        box.bounds
    )


def test_rotation_control_points_and_plain_pictures_carry_over(tmp_path):
    image, turned = painted(np.eye(20, dtype=int)), helpers.UTM["transform"] @ Affine.rotation(30)
    points = [GroundControlPoint(row, column, *(turned @ (column, row))) for row in (0, 20) for column in (0, 20)]
    for name, place in (("turned", {"transform": turned}), ("points", {"transform": None, "gcps": points})):
        extras = Extras(vectors=str(tmp_path / f"{name}.gpkg"))
        result = map_scene(
            brightest_band(),
            write_raster(tmp_path / f"{name}.tif", image, **place),
            tmp_path / "map.tif",
            extras=extras,
            overwrite=True,
        )
        with rasterio.open(tmp_path / "map.tif") as file:
            assert (
                file.transform == turned
                if name == "turned"
                else [(p.x, p.y) for p in file.gcps[0]] == [(p.x, p.y) for p in points]
            )
        shapes, classes, *_ = polygons_of(extras.vectors)
        assert (
            result.hectares[1] == pytest.approx(0.2)
            and shapely.contains_xy(shapes[classes == "green"], *turned @ (7.5, 7.5)).any()
        )
    assert map_scene(brightest_band(), write_raster(tmp_path / "a.png", image), tmp_path / "mask.png").hectares is None
    with rasterio.open(tmp_path / "mask.png") as file:
        assert (file.driver, file.crs) == ("PNG", None) and np.array_equal(file.read(1), np.eye(20))


@pytest.mark.parametrize("metres", [2.5, 40])
def test_a_scene_at_another_resolution_is_resampled_and_says_so(tmp_path, metres):
    classes, bundle, sides = (
        np.kron(np.arange(36).reshape(6, 6) % 5 % 3, np.ones((16, 16), int)),
        brightest_band(resolution=10),
        set(),
    )
    bundle.model.register_forward_hook(lambda _, __, logits: sides.add(logits.shape[2:]))
    path = write_raster(tmp_path / "a.tif", painted(classes), transform=from_origin(500_000, 5_000_000, metres, metres))
    assert map_scene(bundle, path, tmp_path / "map.tif").notes == [
        f"resampled from {metres:g} m to the model's 10 m a pixel"
    ]
    assert sides == {(16, 16)} and (read_raster(tmp_path / "map.tif")[0] == classes).mean() > 0.97


def test_the_later_scene_is_warped_onto_the_first(tmp_path, bundles, cli):
    before, later = ten_band_file(tmp_path / "a.tif", 80), counts(100, seed=1)
    write_raster(tmp_path / "aligned.tif", later[:, 7:87, 5:85], MULTISPECTRAL)
    write_raster(
        tmp_path / "shifted.tif", later, MULTISPECTRAL, transform=helpers.UTM["transform"] @ Affine.translation(-5, -7)
    )
    write_raster(tmp_path / "far.tif", later, MULTISPECTRAL, crs="EPSG:32610")
    for name in ("aligned", "shifted"):
        cli(
            "map",
            bundles["change"],
            before,
            tmp_path / f"{name}-map.tif",
            "--after",
            tmp_path / f"{name}.tif",
            "--preview",
            tmp_path / f"{name}.png",
        )
    assert np.array_equal(read_raster(tmp_path / "aligned-map.tif"), read_raster(tmp_path / "shifted-map.tif"))
    assert "no data in common" in cli(
        "map", bundles["change"], before, tmp_path / "m.tif", "--after", tmp_path / "far.tif", status=2
    )
    assert "give --after" in cli("map", bundles["change"], before, tmp_path / "m.tif", status=2)


def test_several_labels_give_a_band_for_each(tmp_path, bundles):
    bundle = open_bundle(bundles["classify"])
    bundle.card = replace(bundle.card, multilabel=True)
    extras = Extras(vectors=str(tmp_path / "v.gpkg"), preview=str(tmp_path / "p.png"))
    result = map_scene(bundle, ten_band_file(tmp_path / "a.tif", 192), tmp_path / "map.tif", extras=extras)
    assert read_raster(tmp_path / "map.tif").sum((1, 2)).tolist() == result.pixels and any(result.pixels)
    assert polygons_of(extras.vectors)[3].sum() == pytest.approx(sum(result.hectares))


@given(st.integers(0, 999), st.integers(1, 9))
def test_each_region_is_one_valid_polygon_however_the_map_is_cut(tmp_path_factory, seed, rows):
    values = np.random.default_rng(seed).choice(3, (20, 17), p=[0.2, 0.6, 0.2]).astype(np.uint8)
    with gdal_environment(), rasterio.open(write_raster(tmp_path_factory.mktemp("trace") / "m.tif", values)) as file:
        polygons, found = map(np.concatenate, zip(*trace(file, 1, [1, 2], rows * 17), strict=True))
    assert shapely.is_valid(polygons).all() and {shape.geom_type for shape in polygons} == {"Polygon"}
    for value in (1, 2):
        assert sorted(shapely.area(polygons[found == value])) == sorted(
            np.bincount(ndimage.label(values == value)[0].ravel())[1:]
        )


def test_embeddings_are_the_trunks_features_in_their_place(tmp_path, bundles, cli):
    cli("embed", bundles["backbone"], ten_band_file(tmp_path / "a.tif", 128, 150), tmp_path / "e.tif", "--overlap", 0)
    x = card.MULTISPECTRAL.standardise(torch.from_numpy(counts(128, 150)[None, :, 64:, :64]).float())
    with rasterio.open(tmp_path / "e.tif") as file:
        assert (file.shape, file.transform) == ((4, 5), from_origin(500_000, 5_000_000, 320, 320))
        torch.testing.assert_close(
            torch.from_numpy(file.read()[None, :, 2:, :2]),
            open_bundle(bundles["backbone"]).model.dense(x),
            atol=1e-4,
            rtol=0,
        )


def test_real_scenes_map_the_same_from_disk_and_from_s3(tmp_path, data, bucket, bundles):
    bundle, root = open_bundle(bundles["segment"]), data / "s2_scenes"
    for url in storage.list_files(str(root)):
        if "metadata_only" not in url and "T33NZA" not in url and "earthsearch" not in url:
            storage.write_bytes(url.replace(str(root), bucket), storage.read_bytes(url))
    scenes, options = find_scenes(bucket), MapOptions(resample=False, overlap=0)
    assert len(scenes) == 9
    for scene in scenes:
        local = map_scene(bundle, scene.url.replace(bucket, str(root)), tmp_path / "map.tif", options, overwrite=True)
        remote = map_scene(bundle, scene.url, f"{bucket}-maps/{scene.key}.tif", options)
        with storage.reading(remote.files["map"]) as path:
            assert (
                np.array_equal(read_raster(path), read_raster(tmp_path / "map.tif"))
                and local.hectares == remote.hectares
            )


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        ({"crs": None}, "no CRS"),
        ({"crs": "EPSG:4326"}, "cannot be right"),
        ({"transform": from_origin(15, 45, 1e-4, 1e-4)}, "cannot be right"),
    ],
)
def test_impossible_georeferencing_is_refused(tmp_path, bundles, cli, profile, cause):
    assert cause in cli(
        "map", bundles["segment"], ten_band_file(tmp_path / "a.tif", **profile), tmp_path / "map.tif", status=2
    )


def test_nothing_is_replaced_unasked_and_the_wrong_imagery_is_refused(tmp_path, bundles, cli):
    scene, model = ten_band_file(tmp_path / "a.tif"), bundles["segment"]
    (tmp_path / "map.tif").write_text("mine")
    assert "--overwrite" in cli("map", model, scene, tmp_path / "map.tif", status=2)
    assert "named twice" in cli("map", model, scene, scene, "--overwrite", status=2)
    assert "it lacks B05" in cli(
        "map", model, write_raster(tmp_path / "b.tif", photograph()), tmp_path / "map.tif", "--overwrite", status=2
    )
    assert "bare backbone" in cli("map", bundles["backbone"], scene, tmp_path / "new.tif", status=2)
    assert (tmp_path / "map.tif").read_text() == "mine"


@contextmanager
def disk_full_at(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_a_failed_read_or_an_interruption_leaves_no_file(tmp_path):
    scene, out = write_raster(tmp_path / "a.tif", photograph(1200), tiled=True), tmp_path / "out"
    whole = map_scene(brightest_band(256), scene, tmp_path / "whole.tif").files["map"]
    for missing in (100, 50_000, 300_000):
        with pytest.raises(StorageError), disk_full_at(storage.info(whole)["size"] - missing):
            map_scene(brightest_band(256), scene, out / "map.tif")

    def interrupt(done, total):
        assert not (out / "map.tif").exists()
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        map_scene(brightest_band(256), scene, out / "map.tif", advance=interrupt)
    scene.write_bytes(scene.read_bytes()[:-100_000])
    with pytest.raises(DeoRayError, match=r"a\.tif is damaged"):
        map_scene(brightest_band(256), scene, out / "map.tif")
    assert not list(out.iterdir())


def test_a_batch_replaces_only_what_it_made_from_the_same_scene(tmp_path):
    def run(year, options, *extras):
        [task] = plan_tasks("model", [tmp_path / year], tmp_path / "out", options, extras)
        return run_task(task, brightest_band(), options, overwrite=False)["status"]

    for year in ("2023", "2024"):
        write_raster(tmp_path / year / "a.tif", photograph(16))
    usual, other = MapOptions(), MapOptions(threshold=0.5)
    assert [run("2023", usual), run("2023", usual), run("2023", other), run("2024", other)] == [
        "done",
        "skipped",
        "done",
        "failed",
    ]
    (tmp_path / "out/a.gpkg").write_text("mine")
    assert [run("2023", other), run("2023", other, "vectors")] == ["skipped", "failed"]
    assert (tmp_path / "out/a.gpkg").read_text() == "mine"
