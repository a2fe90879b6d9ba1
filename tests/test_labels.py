"""Masks, polygons and tables, as people save them, put on the image's grid."""

import json

import numpy as np
import pytest
import rasterio
import shapely
from pyogrio import raw
from rasterio.transform import from_origin
from rasterio.warp import transform_geom

from deo_ray.data.shards import Shards
from tests.helpers import PLAIN, UTM, photograph, read_raster, write_raster

IDS = np.arange(48 * 48).reshape(48, 48) // 7 % 3


@pytest.fixture
def shard(tmp_path, cli):
    """Shard one image with these labels. Gives its classes and its mask."""

    def run(labels, *options, image=None):
        image = image or write_raster(tmp_path / "images" / "a.tif", photograph())
        cli("shard", image, tmp_path / "shards", "--labels", labels, "--overwrite", "--workers", 1, *options)
        shards = Shards(tmp_path / "shards")
        return shards.manifest.classes, shards.batch([0]).target[0].numpy()

    return run


def write_polygons(path, boxes, crs="EPSG:32633", **fields):
    """boxes: (left, top, right, bottom) in pixels of the usual grid."""
    shapes = [
        shapely.box(*(UTM["transform"] @ (left, bottom)), *(UTM["transform"] @ (right, top)))
        for left, top, right, bottom in boxes
    ]
    shapes = [shapely.geometry.shape(transform_geom(UTM["crs"], crs, shape.__geo_interface__)) for shape in shapes]
    raw.write(
        str(path),
        shapely.to_wkb(shapes),
        [np.array(v) for v in fields.values()],
        list(fields),
        crs=crs,
        geometry_type="Polygon",
    )
    return path


def test_ids_palettes_and_colours_give_the_same_mask(tmp_path, shard):
    colours = np.array([(255, 0, 0), (255, 255, 255), (0, 0, 255)], np.uint8)
    with rasterio.open(write_raster(tmp_path / "palette.tif", IDS.astype(np.uint8)), "r+") as file:
        file.write_colormap(1, dict(enumerate(map(tuple, colours))))
    for mask, classes in [
        (write_raster(tmp_path / "ids.png", IDS.astype(np.uint8)), "a,b,c"),
        (write_raster(tmp_path / "grey.png", np.stack([IDS.astype(np.uint8)] * 3)), " a , b ,c,"),
        (write_raster(tmp_path / "float.tif", IDS.astype(np.float32)), "a;b;c"),
        (write_raster(tmp_path / "from_one.tif", IDS.astype(np.int16) + 1), "a,b,c"),
        (write_raster(tmp_path / "sparse.tif", IDS.astype(np.uint16) * 1000), "0=a,1000=b,2000=c"),
        (tmp_path / "palette.tif", "a,b,c"),
        (write_raster(tmp_path / "colours.png", colours[IDS].transpose(2, 0, 1)), "#FF0000=a,#ffffff=b,#0000ff=c"),
    ]:
        found, target = shard(mask, "--classes", classes)
        assert found == ("a", "b", "c") and np.array_equal(target, IDS), mask


def test_background_tagged_as_nodata_is_still_a_class_of_two(tmp_path, shard):
    classes, target = shard(
        write_raster(tmp_path / "m.tif", (IDS > 0) * np.uint8(255), nodata=0), "--classes", "building"
    )
    assert classes == ("background", "building") and np.array_equal(target, IDS > 0)


def test_unlabelled_stays_distinct_from_background(tmp_path, shard):
    expected = np.where(IDS == 2, 255, IDS)
    for mask, options in [
        (write_raster(tmp_path / "255.tif", expected.astype(np.uint8)), []),
        (write_raster(tmp_path / "negative.tif", np.where(IDS == 2, -1, IDS).astype(np.int16)), []),
        (write_raster(tmp_path / "tagged.tif", IDS.astype(np.uint8), nodata=2), []),
        (write_raster(tmp_path / "typed.tif", IDS.astype(np.uint8)), ["--classes", "0=dry,1=wet,2=-"]),
    ]:
        assert np.array_equal(shard(mask, *options)[1], expected), mask


@pytest.mark.parametrize(("suffix", "crs"), [("geojson", "EPSG:4326"), ("gpkg", "EPSG:3857"), ("shp", "EPSG:32634")])
def test_polygons_in_any_crs_land_on_their_pixels(tmp_path, shard, suffix, crs):
    path = write_polygons(
        tmp_path / f"p.{suffix}",
        [(2, 3, 10, 20), (30, 30, 40, 45), (20, 0, 22, 2)],
        crs,
        Class=["forêt", "water", " Water"],
    )
    expected = np.full((48, 48), 255)
    expected[3:20, 2:10], expected[30:45, 30:40], expected[:2, 20:22] = 0, 1, 1
    classes, target = shard(path)
    assert classes == ("forêt", "water") and np.array_equal(target, expected)
    classes, target = shard(path, "--outside", "background")
    assert classes == ("background", "forêt", "water") and np.array_equal(target, (expected + 1) % 256)


def test_polygons_keep_their_own_codes_in_maps(tmp_path, shard):
    path = write_polygons(tmp_path / "p.gpkg", [(0, 0, 9, 9), (20, 20, 30, 30)], label=[20, 3])
    for options, ids in (([], (3, 20)), (["--classes", "20=water,3=forest", "--outside", "Background"], (0, 20, 3))):
        shard(path, *options)
        assert Shards(tmp_path / "shards").manifest.class_ids == ids


def test_a_marker_falls_in_the_same_pixel_of_both_dates_and_the_mask(tmp_path, cli):
    """The later image is in the next UTM zone, and the mask is shifted by ten pixels."""
    before, mask = photograph(), np.zeros((68, 68), np.uint8)
    before[:, 20, 30], mask[30, 40] = 1, 1
    [x], [y] = rasterio.warp.transform(UTM["crs"], "EPSG:32634", *zip(UTM["transform"] @ (30.5, 20.5), strict=True))
    after = photograph(101)
    after[:, 50, 50] = 1
    write_raster(tmp_path / "after.tif", after, crs="EPSG:32634", transform=from_origin(x - 505, y + 505, 10, 10))
    write_raster(tmp_path / "mask.tif", mask, transform=UTM["transform"] @ rasterio.Affine.translation(-10, -10))
    cli(
        "shard",
        write_raster(tmp_path / "before.tif", before),
        tmp_path / "s",
        "--after",
        tmp_path / "after.tif",
        "--labels",
        tmp_path / "mask.tif",
    )
    batch = Shards(tmp_path / "s").batch([0])
    for plane in (batch.image[0, 0], batch.after[0, 0], batch.target[0]):
        assert (plane == 1).nonzero().tolist() == [[20, 30]]


def test_real_building_polygons_rasterise_to_their_published_mask(data, shard):
    folder = data / "spacenet/atlanta"
    options = ["--bands", "pan", "--scale", 1 / 2000, "--size", 900]
    _, target = shard(folder / "geotiff_labels.geojson", *options, image=folder / "sample_geotiff.tif")
    assert np.array_equal(target, read_raster(folder / "sample_fp_mask_from_geojson.tif")[0] > 0)


@pytest.mark.parametrize(
    ("mask", "profile", "options", "cause"),
    [
        (IDS[:40], PLAIN, [], "48 x 40 pixels and does not cover"),
        (IDS[:40], UTM, [], "48 x 40 pixels and does not cover"),
        (IDS * 3, UTM, ["--classes", "a,b,c"], "outside the classes"),
        (IDS / 2, UTM, [], "fractions"),
    ],
)
def test_a_bad_mask_is_named_with_its_cause(tmp_path, cli, mask, profile, options, cause):
    write_raster(tmp_path / "images/a.tif", photograph())
    write_raster(tmp_path / "masks/a.tif", mask.astype(np.float32), **profile)
    message = cli("shard", tmp_path / "images", tmp_path / "s", "--labels", tmp_path / "masks", *options, status=2)
    assert "masks/a.tif" in message and cause in message


def test_polygons_that_miss_the_imagery_or_misstate_their_crs_are_refused(tmp_path, cli):
    image = write_raster(tmp_path / "a.tif", photograph())
    elsewhere = write_polygons(tmp_path / "far.geojson", [(500, 500, 510, 510)])
    assert "Do the labels lie on the imagery" in cli("shard", image, tmp_path / "s", "--labels", elsewhere, status=2)
    elsewhere.write_text(
        json.dumps({key: value for key, value in json.loads(elsewhere.read_text()).items() if key != "crs"})
    )
    assert "must be in degrees" in cli("shard", image, tmp_path / "s", "--labels", elsewhere, status=2)


@pytest.mark.parametrize(
    "table",
    [
        "a.png,road\nb.png,road|water\n",
        ",class,image\n,road,a.png\n,road|water,b.png\n",
        ",image,class\n0,a.png,road\n1,b.png,road|water\n",
        "image,label_1,split,label_2\na,road,train,\nb,road,train,water",
        "image,class_id,class_name\na,0,road\nb,0,road\nb,1,water",
        "\ufeffimage;class\r\nA.PNG; road\r\n\r\nb;road\r\nb;Water\r\n",
        'My labels\nfile\tnote\tlabels\nimages/a.png\tx\troad\nimages\\b.png\ty\t"road, water"',
    ],
)
def test_a_table_of_classes_reads_however_it_was_saved(tmp_path, cli, table):
    for name in "ab":
        write_raster(tmp_path / "images" / f"{name}.png", photograph())
    (tmp_path / "labels.csv").write_bytes(table.encode())
    cli("shard", tmp_path / "images", tmp_path / "s", "--labels", tmp_path / "labels.csv")
    shards = Shards(tmp_path / "s")
    assert [name.lower() for name in shards.manifest.classes] == ["road", "water"]
    assert shards.batch([0, 1]).target.tolist() == [[True, False], [True, True]]


def test_labels_that_could_belong_to_another_image_or_class_are_refused(tmp_path, cli):
    for folder in "AB":
        write_raster(tmp_path / f"images/{folder}/1.tif", photograph())
    mask = write_raster(tmp_path / "masks/A/1.png", IDS.astype(np.uint8))
    for folder, order in (("A", [0, 1, 2]), ("B", [1, 0, 2])):
        with rasterio.open(write_raster(tmp_path / f"palettes/{folder}/1.tif", IDS.astype(np.uint8)), "r+") as file:
            file.write_colormap(1, {value: (100 * shade, 0, 0) for value, shade in enumerate(order)})
    polygons = write_polygons(tmp_path / "p.gpkg", [(0, 0, 9, 9), (20, 20, 30, 30)], cover=["water", "forest"])
    for labels, options, cause in [
        (tmp_path / "masks", [], "B/1.tif does not exist"),
        (mask, [], "cannot label 2 scenes"),
        (tmp_path / "palettes", [], "another colour"),
        (write_raster(tmp_path / "grey.tif", (IDS * 127.6).astype(np.uint8)), [], "could be a class or unlabelled"),
        (polygons, ["--classes", "water,forest"], "--label-field"),
        (polygons, [], "give --label-field cover"),
        (
            write_raster(tmp_path / "from_one.tif", IDS.astype(np.uint8) + 1),
            ["--classes", "a,b,c,d"],
            "could be 0 or 1",
        ),
        (polygons, ["--dataset", "Folders"], "takes no --labels"),
    ]:
        assert cause in cli("shard", tmp_path / "images", tmp_path / "s", "--labels", labels, *options, status=2)


def test_a_finer_mask_is_not_read_through_its_blended_overviews(tmp_path, shard):
    fine = from_origin(500_000, 5_000_000, 5, 5)
    values = np.kron(IDS % 2 * 2, np.ones((2, 2))).astype(np.uint8)
    values[::2] = 2 - values[::2]
    with rasterio.open(write_raster(tmp_path / "m.tif", values, transform=fine), "r+") as file:
        file.build_overviews([2], rasterio.enums.Resampling.average)
    assert np.array_equal(shard(tmp_path / "m.tif")[1], IDS % 2)
