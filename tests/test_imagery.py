"""One scene, however it is stored, gives the same pixels or a refusal that says why."""

import json
import shutil

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from rasterio.enums import ColorInterp
from rasterio.transform import from_origin
from rasterio.windows import Window

from deo_ray import storage
from deo_ray.bands import MULTISPECTRAL, RGB, SENTINEL2, Units, find_band
from deo_ray.errors import InputError, StorageError
from deo_ray.imagery import sentinel2
from deo_ray.imagery.catalogue import find_scenes
from deo_ray.imagery.grid import Grid
from deo_ray.imagery.opening import open_scene
from deo_ray.imagery.options import ReadOptions
from tests.helpers import counts, photograph, ten_band_file, write_raster

PRODUCT = "S2A_MSIL2A_{}T101031_N{}_R022_T33UUP_20240101T000000"


def read(path, **options):
    with open_scene(path, ReadOptions(**options)) as scene:
        return scene.read()


@pytest.mark.parametrize(
    "spelling", ["B4", "B04", "b04", "04 - Red", "red", " Red ", "B04_10m", "B4, central wavelength 665 nm"]
)
def test_a_band_is_found_however_it_is_spelled(spelling):
    assert find_band(spelling) == "B04"


def test_positions_and_other_bands_are_not_taken_for_names():
    assert [find_band(name) for name in ("Band 4", "4", "B13", "B40", "08A - Vegetation Red Edge", "b8a")] == [
        None
    ] * 4 + ["B8A"] * 2


@given(st.permutations(range(10)))
def test_named_bands_may_be_stored_in_any_order(tmp_path_factory, order):
    path = write_raster(
        tmp_path_factory.mktemp("order") / "a.tif", counts(16)[order], [MULTISPECTRAL[n] for n in order]
    )
    assert np.array_equal(read(path).values, counts(16))


def test_unnamed_bands_need_names_unless_there_are_three(tmp_path):
    path = write_raster(tmp_path / "a.tif", counts()[::-1].copy())
    with pytest.raises(InputError, match=r"10 unnamed bands.*--bands"):
        read(path)
    with pytest.raises(InputError, match="has 10 bands and --bands names 3"):
        read(path, bands=RGB)
    assert np.array_equal(read(path, bands=MULTISPECTRAL[::-1]).values, counts())
    assert read(write_raster(tmp_path / "b.tif", photograph(), photometric="minisblack")).bands == RGB


def test_colour_interpretation_names_the_bands(tmp_path):
    with rasterio.open(write_raster(tmp_path / "a.tif", photograph()[::-1].copy()), "r+") as file:
        file.colorinterp = [ColorInterp.blue, ColorInterp.green, ColorInterp.red]
    assert np.array_equal(read(tmp_path / "a.tif").values, photograph())


def test_near_infrared_that_gdal_calls_alpha_is_imagery_once_named(tmp_path):
    values = np.concatenate([photograph(), np.zeros((1, 48, 48), np.uint8)])
    path = write_raster(tmp_path / "a.tif", values)
    assert not read(path).valid.any()
    assert read(path, bands=("red", "green", "blue", "nir")).valid.all()


def test_every_encoding_of_a_photograph_gives_the_same_pixels(tmp_path):
    image = photograph()
    files = [
        write_raster(tmp_path / "8.png", image),
        write_raster(tmp_path / "8.jp2", image, reversible=True, quality=100),
        write_raster(tmp_path / "16.tif", image * np.uint16(257)),
        write_raster(tmp_path / "12.tif", np.rint(image * (4095 / 255)).astype(np.uint16), nbits=12),
        write_raster(tmp_path / "fraction.tif", image / np.float32(255)),
        write_raster(tmp_path / "float.tif", image.astype(np.float32)),
    ]
    for pixels in map(read, files):
        assert pixels.units is Units.DISPLAY and np.array_equal(pixels.values, image)


def test_every_encoding_of_reflectance_gives_the_same_pixels(tmp_path):
    image = (counts() // 40).clip(1, 255) * np.uint16(40)
    files = [
        write_raster(tmp_path / "counts.tif", image, MULTISPECTRAL),
        write_raster(tmp_path / "signed.tif", image.astype(np.int16), MULTISPECTRAL),
        write_raster(tmp_path / "float.tif", image / np.float32(10_000), MULTISPECTRAL),
        write_raster(tmp_path / "float_counts.tif", image.astype(np.float32), MULTISPECTRAL),
        write_raster(tmp_path / "8.tif", (image // 40).astype(np.uint8), MULTISPECTRAL, scales=0.004),
        write_raster(tmp_path / "tagged.tif", image + 1000, MULTISPECTRAL, scales=1e-4, offsets=-0.1),
        write_raster(tmp_path / "baseline.tif", image + 1000, MULTISPECTRAL, tags={"PROCESSING_BASELINE": "05.09"}),
        # The baseline decides, not the date: an old scene reprocessed, and a new date on an old baseline.
        write_raster(tmp_path / f"{PRODUCT.format('20170613', '0500')}.tif", image + 1000, MULTISPECTRAL),
        write_raster(tmp_path / f"{PRODUCT.format('20230613', '0301')}.tif", image, MULTISPECTRAL),
        write_raster(
            tmp_path / f"{PRODUCT.format('20230613', '0500')}_float.tif", image / np.float32(10_000), MULTISPECTRAL
        ),
    ]
    for path in files:
        assert read(path).units is Units.REFLECTANCE and np.array_equal(read(path).values, image), path


def test_zero_stays_nodata_when_the_offset_is_removed(tmp_path):
    image = counts() + 1000
    image[:, :5], image[0, 10, 10] = 0, 900
    pixels = read(write_raster(tmp_path / "a.tif", image, MULTISPECTRAL, scales=1e-4, offsets=-0.1))
    assert not pixels.valid[:5].any() and pixels.valid[5:].all() and pixels.values[0, 10, 10] == 0


def test_an_offset_that_is_already_removed_is_refused_until_overridden(tmp_path, cli):
    path = write_raster(tmp_path / "a.tif", counts(), MULTISPECTRAL, scales=1e-4, offsets=-0.1)
    assert "--offset 0" in cli("inspect", path, status=2)
    assert np.array_equal(read(path, offset=0).values, counts())
    cli("shard", path, tmp_path / "shards", "--offset", 0)
    assert storage.read_json(f"{tmp_path}/shards/manifest.json")["preparation"]["reading"] == {"offset": 0}


@pytest.mark.parametrize(
    ("values", "names", "options", "cause"),
    [
        (counts(), MULTISPECTRAL, {"scale": 1}, "median would be"),
        (counts()[:3], None, {}, "could be reflectance counts or a photograph"),
        (counts()[:3] / np.float32(10_000), None, {}, "dark floats"),
        ((counts() // 40).astype(np.uint8), MULTISPECTRAL, {}, "8-bit values"),
        (counts() / np.float32(40), MULTISPECTRAL, {}, "neither reflectance nor its counts"),
        (counts() / np.float32(2000) - 0.7, MULTISPECTRAL, {}, "standardised"),
    ],
)
def test_values_that_do_not_fit_their_units_are_refused(tmp_path, values, names, options, cause):
    with pytest.raises(InputError, match=cause):
        read(write_raster(tmp_path / "a.tif", values, names), **options)


def test_nodata_nan_alpha_and_masks_are_honoured(tmp_path):
    valid, image = np.tri(48, dtype=bool), photograph()
    image[0, -1, 0] = 7  # one band at the nodata value is a colour
    with rasterio.open(write_raster(tmp_path / "mask.tif", image), "r+") as file:
        file.write_mask(valid)
    files = [
        tmp_path / "mask.tif",
        write_raster(tmp_path / "nodata.tif", np.where(valid, image, np.uint8(7)), nodata=7),
        write_raster(tmp_path / "nan.tif", np.where(valid, image / np.float32(255), np.float32("nan"))),
        write_raster(tmp_path / "alpha.png", np.concatenate([image, valid[None] * np.uint8(255)])),
    ]
    for path in files:
        for pixels in (read(path), read(path, roots=(str(tmp_path),))):
            assert np.array_equal(pixels.valid, valid) and np.array_equal(pixels.values, image * valid), path


def band_folder(folder, name="{}.tif"):
    image = counts(60)
    for band, values in zip(MULTISPECTRAL, image, strict=True):
        step = 1 if band in (*RGB, "B08") else 2
        values[:] = values[::step, ::step].repeat(step, 0).repeat(step, 1)
        write_raster(
            folder / name.format(band),
            values[::step, ::step],
            transform=from_origin(500_000, 5_000_000, 10 * step, 10 * step),
        )
    return image


def test_any_window_of_a_folder_of_bands_equals_that_part_of_the_whole(tmp_path):
    image = band_folder(tmp_path)
    with open_scene(tmp_path) as scene:
        for left, top, width, height in np.random.default_rng(0).integers(1, 30, (30, 4)).tolist():
            assert np.array_equal(
                scene.read(Window(left, top, width, height)).values, image[:, top : top + height, left : left + width]
            )


@pytest.mark.parametrize("side", [37, 60, 199])
def test_a_thumbnail_read_in_parts_equals_one_read_whole(tmp_path, monkeypatch, side):
    path = ten_band_file(tmp_path / "a.tif", 211, 230)
    with rasterio.open(path, "r+") as file:
        file.write_mask(np.tri(211, 230, dtype=bool))
    with open_scene(path) as scene:
        whole = scene.read(grid=Grid(side, side - 3))
        monkeypatch.setattr("deo_ray.imagery.raster.THINNED_SIDE", 32)
        parts = scene.read(grid=Grid(side, side - 3))
    assert np.array_equal(parts.values, whole.values) and np.array_equal(parts.valid, whole.valid)
    assert 0.4 < parts.valid.mean() < 0.6


def test_a_level_2a_product_takes_each_bands_finest_file_and_can_mask_clouds(tmp_path, data):
    [metadata] = (data / "s2_scenes/metadata_only").glob("*N0509*/MTD_MSIL2A.xml")
    images = tmp_path / "a.SAFE/GRANULE/L2A/IMG_DATA"
    image = band_folder(tmp_path / "plain")
    for band in MULTISPECTRAL:
        with rasterio.open(tmp_path / "plain" / f"{band}.tif") as file:
            metres = round(file.res[0])
            write_raster(images / f"R{metres}m/T33_{band}_{metres}m.tif", file.read() + 1000, transform=file.transform)
    coarse = from_origin(500_000, 5_000_000, 60, 60)
    write_raster(images / "R60m/T33_B04_60m.tif", np.full((10, 10), 5000, np.uint16), transform=coarse)
    write_raster(images / "R60m/T33_SCL_60m.tif", np.where(np.eye(10), 9, 4).astype(np.uint8), transform=coarse)
    shutil.copy(metadata, tmp_path / "a.SAFE")
    assert [scene.key for scene in find_scenes(tmp_path)] == ["a", "plain"]
    for source in (tmp_path / "a.SAFE", shutil.make_archive(tmp_path / "S2A_a", "zip", tmp_path, "a.SAFE")):
        assert np.array_equal(read(source).values, image)
        assert np.array_equal(read(source, mask_clouds=True).valid, np.kron(np.eye(10), np.ones((6, 6))) == 0)


def test_several_scenes_bands_in_one_folder_stay_apart(tmp_path):
    for name in ("north", "south"):
        image = band_folder(tmp_path, name + "_{}.tif")
    with pytest.raises(InputError, match="2 scenes"):
        read(tmp_path)
    north, south = find_scenes(tmp_path)
    assert (north.key, south.key) == ("north", "south") and np.array_equal(read(north.url).values, image)


@pytest.mark.parametrize(("properties", "added"), [({}, 1000), ({"earthsearch:boa_offset_applied": True}, 0)])
def test_a_stac_item_gives_bands_and_units(tmp_path, properties, added):
    assets = {}
    for key, values in zip(("red", "green", "blue"), counts() + added, strict=False):
        write_raster(tmp_path / "files" / f"{key[::-1]}.tif", values)
        assets[key] = {"href": f"./files/{key[::-1]}.tif", "raster:bands": [{"scale": 1e-4, "offset": -0.1}]}
    (tmp_path / "item.json").write_text(json.dumps({"type": "Feature", "properties": properties, "assets": assets}))
    assert np.array_equal(read(tmp_path / "item.json").values, counts()[:3])


@pytest.mark.parametrize("suffix", ["tif", "png", "jpg", "jp2"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, suffix):
    path = write_raster(tmp_path / f"a.{suffix}", photograph(300))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"a.{suffix} is damaged"):
        read(path)


def test_reads_from_s3_survive_cut_streams_and_never_become_nodata(tmp_path, bucket, flaky, monkeypatch):
    storage.write_bytes(f"{bucket}/a.tif", ten_band_file(tmp_path / "a.tif", 600, tiled=True).read_bytes())
    flaky.fail_some_reads()
    pixels = read(f"{bucket}/a.tif")
    assert flaky.faults and pixels.valid.all() and np.array_equal(pixels.values, counts(600))
    monkeypatch.setenv("DEO_RAY_RETRY_SECONDS", "0.3")
    flaky.fault = lambda method, path: "503"
    with pytest.raises(StorageError, match=r"a\.tif"):
        read(f"{bucket}/a.tif")


def test_every_real_product_opens_as_ten_bands_of_reflectance(data):
    scenes = [scene for scene in find_scenes(data / "s2_scenes") if "metadata_only" not in scene.url]
    assert len(scenes) == 11
    for url in [scene.url for scene in scenes] + list(map(str, data.glob("s2_scenes/earthsearch_cogs/*/*.json"))):
        with open_scene(url) as scene:
            pixels = scene.read()
            assert (pixels.bands, pixels.units) == (MULTISPECTRAL, Units.REFLECTANCE)
            assert scene.encoding.offsets == (-0.1 if "N0400" in url else 0,) * 10
            assert 400 < np.median(pixels.values[0, pixels.valid]) < 4000 and pixels.valid.mean() > 0.7


@pytest.mark.parametrize(("baseline", "offset"), [("N0214", 0), ("N0400", -0.1), ("N0509", -0.1)])
def test_real_metadata_gives_the_right_offset(data, baseline, offset):
    [folder] = (data / "s2_scenes/metadata_only").glob(f"*{baseline}*")
    by_band = sentinel2.from_product_metadata((folder / "MTD_MSIL2A.xml").read_bytes(), "MTD_MSIL2A.xml")
    item = json.loads((folder / "expected_output.json").read_text())
    for declared in (
        *by_band.values(),
        sentinel2.from_name(str(folder)),
        sentinel2.from_stac(item, item["assets"]["red"], 0),
    ):
        assert (declared.scale, declared.offset) == pytest.approx((1e-4, offset))


def test_real_chips_with_an_untagged_offset_are_the_ones_refused(data):
    refused = set()
    for path in data.glob("terramesh_lulc/S2L*/*.tif"):
        try:
            read(path, bands=tuple(band for band in SENTINEL2 if band != "B10" or "L1C" in str(path)))
        except InputError as error:
            assert "1000-count offset" in str(error)
            refused.add(f"{path.parent.name[2:]} {path.name[:4]}")
    assert refused == {"L1C 282D", "L1C 433D", "L1C 609U", "L2A 433D"}


def test_every_odd_geotiff_is_read_as_gdal_masks_it_or_refused_with_its_cause(data):
    opened = []
    for path in data.glob("geotiff_variety/*/*.tif"):
        try:
            pixels = read(path)
        except InputError as error:
            assert path.name in str(error) and any(
                cure in str(error) for cure in ("--bands", "--scale", "colour table")
            )
            continue
        opened.append(path.stem)
        with rasterio.open(path) as file:
            assert np.array_equal(pixels.valid, file.dataset_mask() > 0), path
            if file.dtypes[0] == "uint8":
                assert np.array_equal(pixels.values, file.read([1, 2, 3]) * pixels.valid), path
    assert len(opened) == 12


def test_inspect_shows_a_scene_shards_and_a_bundle(tmp_path, cli, chips, bundles):
    found = json.loads(cli("inspect", ten_band_file(tmp_path / "a.tif"), "--json", "--preview", tmp_path / "a.png"))
    assert (found["bands"], found["resolution"], found["valid"]) == (list(MULTISPECTRAL), "10 m", "100.0%")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert '["bright", "dark"]' in cli("inspect", chips)
    assert "kind: segment" in cli("inspect", bundles["segment"])
    assert "does not exist" in cli("inspect", tmp_path / "absent.tif", status=2)


def test_other_sensors_band_numbers_are_not_taken_for_sentinel_2s(tmp_path):
    for name, bands in (("export.tif", ["b1", "b2", "b3", "b4"]), ("LE07_L1TP_1.tif", ["B2", "B3", "B4", "B5"])):
        with pytest.raises(InputError, match="--bands"):
            read(write_raster(tmp_path / name, counts()[:4], bands))


def test_no_picture_in_a_folder_is_lost_or_taken_for_a_band(tmp_path):
    for name in ("grid/tile_A1", "grid/tile_B1", "grid/tile_B2", "mixed/B02", "mixed/B03", "mixed/TCI", "mixed/ortho"):
        write_raster(tmp_path / f"{name}.tif", photograph(8))
    keys = [scene.key for scene in find_scenes(tmp_path)]
    assert keys == ["grid/tile_A1", "grid/tile_B1", "grid/tile_B2", "mixed", "mixed/ortho"]
