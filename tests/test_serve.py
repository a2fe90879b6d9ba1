"""A real Ray Serve on loopback, started as users start it."""

import io
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from deo_ray import storage
from tests import helpers
from tests.helpers import read_raster, ten_band_file, write_raster
from tests.servers import serving, wait_for

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def models(bundles, cafe_bundle):
    return {kind: bundles[kind] for kind in ("segment", "classify", "change")} | {"cafe": cafe_bundle}


@pytest.fixture(scope="module")
def server(models, root, tmp_path_factory):
    options = ["--root", root, "--max-upload-mb", 3, "--max-queue", 4, "--max-replicas", 1]
    with serving(tmp_path_factory.mktemp("serve") / "log", models, *options) as server:
        yield server


def test_http_gives_the_same_pixels_as_the_command_for_each_kind(server, models, tmp_path, cli):
    scene, later = ten_band_file(tmp_path / "a.tif", 100, 130), ten_band_file(tmp_path / "b.tif", 100, 130, seed=1)
    fields = {"change": {"after": later}, "cafe": {"classes": "water, forest|woodland,road"}}
    with ThreadPoolExecutor(4) as threads:
        responses = list(threads.map(lambda name: server.map(name, scene, **fields.get(name, {})), models))
    for (name, model), response in zip(models.items(), responses, strict=True):
        assert response.status_code == 200, response.text
        cli(
            "map",
            model,
            scene,
            tmp_path / f"{name}.tif",
            *(f"--{key}={value}" for key, value in fields.get(name, {}).items()),
        )
        assert np.array_equal(read_raster(io.BytesIO(response.content)), read_raster(tmp_path / f"{name}.tif")), name


def test_other_formats_health_metrics_and_docs(server, tmp_path):
    scene = ten_band_file(tmp_path / 'naïve "name".tif', 70)
    picture, polygons = (
        server.map("segment", scene, format="png"),
        server.map("segment", scene, format="geojson").json(),
    )
    assert Image.open(io.BytesIO(picture.content)).size == (70, 70) and picture.headers["x-request-id"]
    assert picture.headers["content-disposition"].count('"') == 2
    assert sum(feature["properties"]["hectares"] for feature in polygons["features"]) == pytest.approx(49)
    assert server.get("/healthz").json() == {"status": "ok"} and "POST /v1/jobs" in server.get("/docs").text
    assert [model["name"] for model in server.get("/v1/models").json()["models"]] == [
        "segment",
        "classify",
        "change",
        "cafe",
    ]
    assert 'deo_ray_requests_total{route="/v1/models/{name}/map",status="200"}' in server.get("/metrics").text


def test_everything_listens_on_loopback_only(server, tmp_path):
    assert server.map("segment", ten_band_file(tmp_path / "a.tif")).status_code == 200
    sockets = [s for process in server.processes() for s in process.net_connections() if s.status == "LISTEN"]
    assert len(sockets) > 5 and {s.laddr.ip.removeprefix("::ffff:") for s in sockets} <= {"127.0.0.1", "::1"}


def test_bad_requests_get_a_4xx_with_the_cause_and_the_next_one_works(server, tmp_path):
    scene = ten_band_file(tmp_path / "a.tif")
    (tmp_path / "vrt.tif").write_text(
        '<VRTDataset rasterXSize="48" rasterYSize="48"><VRTRasterBand band="1" dataType="UInt16">'
        f"<SimpleSource><SourceFilename>{scene}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
    )
    (tmp_path / "large.tif").write_bytes(bytes(4 * 2**20))
    bomb = write_raster(tmp_path / "bomb.tif", np.zeros((9000, 9000), np.uint8), compress="deflate")
    coarse = ten_band_file(tmp_path / "coarse.tif", 200, transform=helpers.from_origin(500_000, 5_000_000, 5000, 5000))
    for response, status, cause in [
        (server.map("absent", scene), 404, "no model 'absent'"),
        (server.map("segment", tmp_path / "vrt.tif"), 422, "not a GeoTIFF"),
        (server.map("segment", tmp_path / "large.tif"), 413, "limit of 3 MB"),
        (server.map("segment", bomb), 422, "9000 x 9000"),
        (server.map("segment", coarse), 422, "at the model's resolution"),
        (
            server.map("segment", write_raster(tmp_path / "rgb.png", helpers.photograph())),
            422,
            "cannot take rgb.png: it lacks B05",
        ),
        (server.map("segment", scene, weights="/etc/other"), 422, "weights"),
        (server.map("change", scene), 422, "later scene"),
        (server.map("cafe", scene), 422, "no classes"),
        (server.map("cafe", scene, classes=",".join(map(str, range(1025)))), 422, "limit is 1024"),
        (server.map("cafe", scene, classes="road," + "very " * 300), 422, "token"),
        (
            server.post("/v1/jobs", content=iter([bytes(2**20)] * 33), headers={"content-type": "application/json"}),
            413,
            "limit",
        ),
    ]:
        assert (response.status_code, cause in response.json()["detail"]) == (status, True), response.text
    assert server.map("cafe", scene, classes="road,tree").status_code == 200


def test_a_failing_request_does_not_fail_its_batch():
    from deo_ray.distributed.serve.replica import run_together

    sizes = []

    def forward(inputs):
        sizes.append(len(inputs[0]))
        if inputs[0].isnan().any():
            raise ValueError("bad tile")
        return inputs[0] * 2

    tiles = [torch.full((1, 1, 2, 2), value) for value in (1.0, torch.nan, 3.0)]
    first, failure, last = run_together([(forward, [tile]) for tile in tiles], 100)
    assert sizes[0] == 3 and isinstance(failure, ValueError) and (first.max(), last.max()) == (2, 6)


def test_a_full_queue_answers_503(server, tmp_path):
    scene = ten_band_file(tmp_path / "a.tif", 300)
    with ThreadPoolExecutor(12) as threads:
        assert {r.status_code for r in threads.map(lambda _: server.map("segment", scene), range(12))} == {200, 503}


def test_without_a_token_another_site_cannot_call_it(server):
    for headers in (
        {"origin": "http://elsewhere.example"},
        {"host": "elsewhere.example"},
        {"sec-fetch-site": "cross-site"},
    ):
        assert server.get("/v1/models", headers=headers).status_code == 403


def test_jobs_stay_inside_their_roots(server, root, tmp_path):
    outside, folder = ten_band_file(tmp_path / "secret.tif"), root / "links"
    ten_band_file(folder / "fine.tif")
    (folder / "link.tif").symlink_to(outside)
    (root / "exit").symlink_to(tmp_path)
    (root / "item.json").write_text(json.dumps({"type": "Feature", "assets": {"red": {"href": str(outside)}}}))
    for scene, output in [
        (outside, root / "o"),
        (f"{root}/../{tmp_path.name}", root / "o"),
        (folder, tmp_path),
        (folder, root / "exit/o"),
        (f"{root}-twin", root / "o"),
    ]:
        assert (
            server.post(
                "/v1/jobs", json={"model": "segment", "scenes": [str(scene)], "output": str(output)}
            ).status_code
            == 403
        )
    request = {"model": "segment", "scenes": [str(folder), str(root / "item.json")], "output": str(root / "o")}
    job = server.finished(server.post("/v1/jobs", json=request).json()["id"])
    assert (job["done"], job["failed"]) == (1, 2) and all(
        "outside the folders" in cause for cause in job["errors"].values()
    )


def test_a_job_is_submitted_once_can_be_cancelled_and_retries_only_its_failures(server, root):
    for number in range(6):
        ten_band_file(root / f"retry/{number}.tif", 200)
    (root / "retry/3.tif").write_text("not a raster")
    request = {"model": "segment", "prefix": str(root / "retry"), "output": str(root / "retried"), "outputs": ["stac"]}
    job_id = server.post("/v1/jobs", json=request).json()["id"]
    assert server.delete(f"/v1/jobs/{job_id}").json()["status"] == "cancelled"
    assert (
        server.post("/v1/jobs", json=request).json()["id"]
        == server.post("/v1/jobs", json=request).json()["id"]
        == job_id
    )
    assert list(server.finished(job_id)["errors"]) == [str(root / "retry/3.tif")]
    written = {path: path.stat().st_mtime_ns for path in root.glob("retried/*.tif")}
    ten_band_file(root / "retry/3.tif")
    server.post(f"/v1/jobs/{job_id}/retry")
    assert (server.finished(job_id)["done"], len(written)) == (6, 5)
    assert all(path.stat().st_mtime_ns == when for path, when in written.items())
    assert server.get("/v1/jobs/absent").status_code == 404


def test_the_page_maps_an_image_and_shows_names_as_text(server, root, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    (root / "page").mkdir()
    (root / "page" / f"{HOSTILE}.tif").write_text("bad")
    server.finished(
        server.post(
            "/v1/jobs", json={"model": "segment", "prefix": str(root / "page"), "output": str(root / "paged")}
        ).json()["id"]
    )
    scene, requests, problems = ten_band_file(tmp_path / "a.tif", 200), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"]).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(str(server.base_url))
        page.select_option("#model", "cafe")
        page.set_input_files("[name=image]", scene)
        page.fill("[name=classes]", f"water, {HOSTILE}")
        page.click("#map")
        expect(page.locator("#legend")).to_contain_text(HOSTILE, timeout=60_000)
        expect(page.locator("#jobs")).to_contain_text(HOSTILE)
        assert page.locator("img").count() == 2
        page.select_option("#model", "segment")
        page.click("#map")
        expect(page.locator("#legend")).to_contain_text("cropland", timeout=60_000)
        page.fill("#opacity", "0.3")
        expect(page.locator("#overlay")).to_have_css("opacity", "0.3")
        with page.expect_download() as download:
            page.click("#download")
        assert np.array_equal(
            read_raster(download.value.path()), read_raster(io.BytesIO(server.map("segment", scene).content))
        )
        page.screenshot(path=tmp_path / "page.png", full_page=True)
    assert not problems and all(url.startswith((str(server.base_url), "data:", "blob:")) for url in requests)


def test_any_other_address_needs_a_token(bundles, cli):
    assert "DEO_RAY_TOKEN" in cli("serve", f"a={bundles['segment']}", "--host", "0.0.0.0", status=2)


def test_replicas_scale_from_and_to_zero_and_a_job_outlives_a_replica_and_a_restart(bundles, bucket, tmp_path):
    content, scenes = ten_band_file(tmp_path / "a.tif", 400).read_bytes(), 50
    for number in range(scenes):
        storage.write_bytes(f"{bucket}/in/{number}.tif", content)

    def maps():
        return {
            url: entry
            for url, entry in storage.filesystem(bucket).find(f"{bucket}/out", detail=True).items()
            if url.endswith(".tif")
        }

    start = (tmp_path / "log", {"segment": bundles["segment"]}, "--root", bucket, "--idle-seconds", 2)
    with serving(*start, token="secret") as server:
        assert [server.get(path).status_code for path in ("/healthz", "/", "/static/page.js")] == [200] * 3
        for path in ("/v1/models", "/v1/jobs", "/metrics", "/openapi.json", "/docs"):
            assert (
                server.get(path).status_code
                == server.get(path, headers={"authorization": "Bearer wrong"}).status_code
                == 401
            )
        server.headers["authorization"] = "Bearer secret"
        assert not server.replicas("segment")
        job_id = server.post(
            "/v1/jobs", json={"model": "segment", "prefix": f"{bucket}/in", "output": f"{bucket}/out"}
        ).json()["id"]
        wait_for(lambda: len(server.replicas("segment")) == 2 and maps(), 120, "two replicas")
        server.replicas("segment")[0].kill()
        so_far = len(maps())
        wait_for(lambda: len(maps()) >= so_far + 4, 120, "more maps")
        job = server.get(f"/v1/jobs/{job_id}").json()
        assert job["status"] == "running" and not job["errors"]
    finished = {
        url: entry
        for url, entry in maps().items()
        if storage.read_json(f"s3://{url[:-4]}.result.json")["status"] == "done"
    }
    time.sleep(1)  # S3 keeps times to the second
    with serving(*start) as server:
        job = server.finished(job_id)
        assert (job["status"], job["done"], len(maps())) == ("done", scenes, scenes)
        assert 0 < len(finished) < scenes and all(
            maps()[url]["LastModified"] == entry["LastModified"] for url, entry in finished.items()
        )
        wait_for(lambda: not server.replicas("segment"), 90, "no replicas")
