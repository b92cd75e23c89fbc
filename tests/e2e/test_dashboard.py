"""The dashboard of a real run, served by the real command and used through headless Chromium."""

import io
import json
import re
import shutil
import time
from urllib.parse import quote, urlencode

import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect
from starlette.testclient import TestClient

import lexidet
from lexidet.dashboard.app import Dashboard
from lexidet.dashboard.authentication import MISSING_TOKEN_MESSAGE
from lexidet.dashboard.data.matched_samples import build_matched_tables
from lexidet.dashboard.data.results import RunResults
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.outputs.labels import iterate_labeled_images
from lexidet.pipeline.storage.events import append_event
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.box_matching import match_boxes
from lexidet.schemas.records import read_kept_rows

from ..support.dashboard_server import serve_dashboard, wait_for_page

MARKUP = '<img src=x onerror="document.title=1"> \'{{7*7}}'
CAPTION = "A cat </p><script>document.title=1</script> &amp; **more**"
CLASSES = ["cat", MARKUP, "cup"]
IMAGE_NAMES = ("astronaut.png", "camera.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")


def read_images_with_boxes(run_directory, step):
    job_graph = JobGraph(RunStore(run_directory))
    images, rows = (
        [row for shard in job_graph.shards for row in read_kept_rows(job_graph.get_result_path(name, shard))]
        for name in ("ingest", step)
    )
    return [(image, row["boxes"]) for image, row in zip(images, rows, strict=True)]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, sample_image_directory, tiny_model_settings, use_local_executor, write_coco):
    """Six images, five with human boxes, a duplicate and a corrupt file; evaluated at two learning rates."""
    directory = tmp_path_factory.mktemp("dashboard") / "a=b [c]*"
    (image_directory := directory / "photos").mkdir(parents=True)
    names = [f"{MARKUP} {name}" for name in IMAGE_NAMES]
    for name, sample_name in zip(names, IMAGE_NAMES, strict=True):
        shutil.copy(sample_image_directory / sample_name, image_directory / name)
    shutil.copy(sample_image_directory / IMAGE_NAMES[0], image_directory / "twin.png")
    (image_directory / f"{MARKUP}.jpg").write_text("no image")
    for name in names:
        (image_directory / f"{name}.txt").write_text(CAPTION)
    settings = {**tiny_model_settings, "ingest.shard_size": 3, "ingest.holdout": 0.3, "evaluate.intervals": False}
    with use_local_executor():
        # The models are random, so annotate a proposal: `calibrate` then yields some true positives.
        lexidet.run(image_directory, directory / "run", CLASSES, until="propose", settings=settings, quiet=True)
        proposal_by_name = {
            image["name"]: boxes.xywh[0].tolist()
            for image, boxes in read_images_with_boxes(directory / "run", "propose")
        }
        boxes = {name: [("cat", [20, 20, 300, 250]), (MARKUP, proposal_by_name[name])] for name in names[:5]}
        write_coco(image_directory / "boxes.json", image_directory, boxes)
        lexidet.run(image_directory, directory / "run", CLASSES, settings=settings, quiet=True)
        lexidet.resume(directory / "run", settings={"train.learning_rate": 0.001}, quiet=True)
    return directory / "run"


@pytest.fixture(scope="module")
def images(run_directory):
    return list(iterate_labeled_images(JobGraph(RunStore(run_directory))))


def test_stages_page_links_to_each_excluded_file(page):
    page.goto("/")
    assert page.locator("#ingest td.numeric").all_inner_texts()[:3] == ["6", "1", "1"]
    assert set(page.locator(".state").all_inner_texts()) == {"done"}
    page.get_by_text("1 dropped: exact copy").click()
    expect(page.locator(".tile")).to_contain_text("twin.png")
    page.go_back()
    page.get_by_text("1 failed: not a readable image").click()
    expect(page.locator(".tile")).to_contain_text(f"{MARKUP}.jpg")


def test_every_page_escapes_markup_and_loads_its_thumbnails(page):
    query_string = urlencode({"name": MARKUP, "concept": MARKUP})
    for path in ("shards", "concepts", "concept", "samples", "thresholds", "evaluation", "errors"):
        page.goto(f"/{path}?{query_string}")
        assert MARKUP in page.locator("main").text_content() or page.locator(".bars a[title*='onerror']").count()
        assert not page.locator("main script, [onerror]").count() and "Lexidet" in page.title()
        widths = page.locator("main img").evaluate_all("elements => elements.map(image => image.naturalWidth)")
        assert all(widths) and bool(widths) == (path in ("concept", "samples", "thresholds", "errors"))


def test_sample_page_positions_boxes_and_shows_phrases_and_reasons(page):
    page.goto("/samples")
    with page.expect_navigation():
        page.get_by_label("File name").fill("CHELSEA")
        page.keyboard.press("Enter")
    page.locator(".tile").click()
    expect(page.locator("#caption")).to_have_text(CAPTION)
    expect(page.locator("#kept tr").first).to_contain_text("Human annotation")
    expect(page.locator("#dropped")).to_contain_text("This class is exhaustively annotated in this image")
    page.locator("mark").get_by_text("cat", exact=True).hover()
    box, thumbnail = page.locator(".box:visible").bounding_box(), page.locator(".thumbnail img").bounding_box()
    xywh = np.array([box["x"] - thumbnail["x"], box["y"] - thumbnail["y"], box["width"], box["height"]])
    assert xywh * 451 / thumbnail["width"] == pytest.approx([20, 20, 300, 250], abs=1.5)


def test_every_chart_bar_links_to_the_images_that_it_counts(page, server, images):
    def count_images(link):
        return int(re.search(r'id="count">(\d+)', server.get(link).text)[1])

    page.goto("/shards")
    charts = {
        chart.locator("h3").inner_text().split()[0]: chart.locator(".bars a:has(.nonzero)").evaluate_all(
            "elements => elements.map(bar => [bar.getAttribute('href'), parseInt(bar.title.split(': ').at(-1))])"
        )
        for chart in page.locator(".chart").all()
    }
    for title in ("Boxes", "Caption", "Images"):
        assert all(count_images(link) == value for link, value in charts[title])
        assert sum(value for _, value in charts[title]) == len(images)
    for title in ("Box", "Concept"):
        assert all(0 < count_images(link) <= value for link, value in charts[title])
        assert sum(value for _, value in charts[title]) == sum(len(image["boxes"]) for image in images)
    assert count_images("/samples?origin=human&concept=cat") == 5
    assert count_images("/samples?origin=human&concept=cup") == 0
    for is_descending in (True, False):
        page.get_by_role("link", name=re.compile("^Box size ?[↓↑]?$")).click()
        expect(page.locator("#shards thead")).to_contain_text("Box size ↓" if is_descending else "Box size ↑")
        sizes = page.locator("#shards td:nth-child(7)").all_inner_texts()
        assert sizes == sorted(sizes, reverse=is_descending) and len(set(sizes)) > 1


def test_evaluation_page_compares_two_variants(page, run_directory):
    page.goto("/evaluation")
    metrics = json.loads((run_directory / "report" / "report.json").read_text())["results"]["labels"]
    expect(page.locator(".results tr").nth(1)).to_contain_text(f"{100 * metrics['AP50']:.1f}")
    assert "AP50 novel" in page.locator(".results").inner_text()
    page.get_by_label("Compare with").select_option(index=1)
    expect(page.locator("#differences tbody tr")).to_have_text([re.compile(r"train.learning_rate\s*0.001\s*0.004")])
    current_points, other_points = (
        line.get_attribute("points") for line in page.locator(".plot").first.locator("polyline").all()
    )
    assert len(current_points.split()) == len(other_points.split()) == 6 and current_points != other_points


def test_threshold_preview_matches_the_labels_after_saving_and_resuming(page, run_directory, tmp_path, executed_jobs):
    store = RunStore(shutil.copytree(run_directory, tmp_path / "run"))

    def read_labels():
        return [(image, boxes[boxes.confident]) for image, boxes in read_images_with_boxes(store.directory, "label")]

    scores = np.concatenate([boxes.score for _, boxes in read_labels()])
    threshold = f"{max(np.median(scores), 0.05):.2f}".rstrip("0")
    with serve_dashboard(store.directory) as server:
        wait_for_page(server, "/thresholds", "slider")
        page.goto(server.printed_url)
        assert page.url == f"{server.origin}/"
        page.goto(f"{server.origin}/thresholds?split=train")
        page.get_by_role("slider").fill("1")
        assert not page.locator(".box:visible:not(.ground-truth)").count()
        page.get_by_role("slider").fill(threshold)
        displayed_metrics = [page.locator(f"#{name}").inner_text() for name in ("box_count", "precision", "recall")]
        assert page.locator(".box:visible:not(.ground-truth)").count() == int(displayed_metrics[0])
        with store.acquire_command_lock():
            page.locator("#save").click()
            expect(page.locator("#save-error")).to_contain_text("is busy")
        page.locator("#save").click()
        expect(page.locator("#saved")).to_be_visible()
        page.close()  # it may refresh itself, which would fail once the server has stopped
        job_graph = JobGraph(store)
        assert job_graph.list_missing_shards(job_graph.steps["label"]) == list(job_graph.shards)
        assert "6 images" in wait_for_page(server, "/samples", "come from earlier settings")

    lexidet.resume(store.directory, "label", quiet=True)
    assert {step for step, _ in executed_jobs} == {"label"}
    evaluated_pairs = [
        (image["boxes"], boxes[boxes.match_names(image["complete"])])
        for image, boxes in read_labels()
        if image["split"] == "train"
    ]
    is_true_positive = np.concatenate(
        [match_boxes(boxes, ground_truth) >= 0 for ground_truth, boxes in evaluated_pairs]
    )
    kept_count, ground_truth_count = (
        sum(len(boxes) for _, boxes in read_labels()),
        sum(len(ground_truth) for ground_truth, _ in evaluated_pairs),
    )
    assert is_true_positive.any() and kept_count < len(scores) and kept_count == int(displayed_metrics[0])
    assert [int(text[:-1]) for text in displayed_metrics[1:]] == pytest.approx(
        [100 * is_true_positive.mean(), 100 * is_true_positive.sum() / ground_truth_count], abs=0.51
    )


def test_pages_update_from_before_planning_until_the_run_finishes(page, run_directory, tmp_path):
    (store := RunStore(tmp_path / "run")).initialize_directory()
    pages = ("", "shards", "concepts", "concept?name=cat", "samples", "thresholds", "evaluation", "errors")
    with serve_dashboard(store.directory, "--against", run_directory) as server:
        assert server.get("/").status_code == 503
        store.save_plan(RunStore(run_directory).load_plan())
        wait_for_page(server, "/", "0 of")
        assert {server.get(f"/{path}").status_code for path in pages} == {200}
        for step in ("listing", "ingest"):
            shutil.copytree(RunStore(run_directory).get_step_directory(step), store.get_step_directory(step))
        append_event(store.events_path, time=(now := time.time()) - 10, step="propose", advance=0, total=500)
        append_event(store.events_path, time=now, step="propose", advance=100, total=None)
        wait_for_page(server, "/concepts", "No detections <small>1 ")
        page.goto(server.printed_url)
        expect(page.locator("#propose")).to_have_text(re.compile(r"running.*100 of 500.*10.0 images/s.*40 s", re.S))
        shutil.copytree(run_directory / "stages", store.directory / "stages", dirs_exist_ok=True)
        expect(page.locator("#evaluate .state")).to_have_text("done")  # with no reload
        assert wait_for_page(server, "/evaluation", "Compare with").count("<option") == 4
        shutil.rmtree(store.cache_directory)
        wait_for_page(server, "/samples", "6 images")
        page.close()


def test_only_the_runs_images_are_served_and_only_on_loopback(
    server, run_directory, images, tmp_path, sample_image_directory
):
    image = images[0]
    shard = re.search(rf"shard=(\w+)&amp;id={image['id']}", server.get("/samples").text)[1]
    thumbnail_query = {"shard": shard, "id": image["id"], "max_size": 64}
    assert max(Image.open(io.BytesIO(server.get("/thumbnail", params=thumbnail_query).content)).size) == 64
    outside_path = shutil.copy(sample_image_directory / "moon.png", tmp_path)
    for change in (
        {"id": outside_path},
        {"id": image["name"]},
        {"shard": "../ingest/" + shard},
        {"x2": 0},
        {"max_size": 10**5},
    ):
        assert server.get("/thumbnail", params=thumbnail_query | change).status_code == 404
    for path in ("/static/%2e%2e/app.py", "/static/..%2fapp.py", f"/static/{outside_path}", "/lexidet-run.json"):
        assert server.get(path).status_code == 404
    image_path = run_directory.parent / "photos" / image["name"]
    image_path.rename(tmp_path / "photo")
    image_path.symlink_to(outside_path)
    symlink_response = server.get("/thumbnail", params=thumbnail_query)
    (tmp_path / "photo").replace(image_path)
    assert symlink_response.status_code == 404

    listening_ips = [
        connection.laddr.ip
        for connection in server.process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening_ips == ["127.0.0.1"]
    assert server.get("/", headers={"Host": "other.example"}).status_code == 400
    assert server.post("/threshold", json={"stage": "label", "threshold": 0.9}).status_code == 403
    assert "default-src 'self'" in server.get("/").headers["Content-Security-Policy"]
    for path, status in (("/samples?min_score=nan", 400), ("/shards?sort=1;--", 400), ("/samples?shard='", 404)):
        assert server.get(path).status_code == status


def test_every_route_requires_the_token(run_directory):
    dashboard, other_dashboard = Dashboard(RunStore(run_directory)), Dashboard(RunStore(run_directory))
    paths = [route.path + "/page.js" * (route.path == "/static") for route in dashboard.app.routes]
    assert {"/", "/thumbnail", "/threshold", "/static/page.js"} <= set(paths)
    client, cookie_name = TestClient(dashboard.app, "http://127.0.0.1:8642"), "lexidet-token-8642"
    for token in ("", "é", dashboard.access_token[:-1], dashboard.csrf_token, other_dashboard.access_token):
        headers = {"X-Token": dashboard.csrf_token, "Cookie": f"{cookie_name}={quote(token)}"}
        for path in paths:
            method = "POST" if path == "/threshold" else "GET"
            response = client.request(method, path, params={"token": token}, headers=headers)
            assert (response.status_code, response.text) == (403, MISSING_TOKEN_MESSAGE)
    assert not client.cookies

    response = client.get("/static/page.js", params={"token": dashboard.access_token})
    assert response.status_code == 200 and "HttpOnly" in response.headers["Set-Cookie"]
    other_client = TestClient(other_dashboard.app, "http://127.0.0.1:8643", cookies=client.cookies)
    other_client.get("/static/page.js", params={"token": other_dashboard.access_token})
    client.cookies = other_client.cookies  # one browser, with two dashboards open
    assert client.get("/static/page.js").status_code == other_client.get("/static/page.js").status_code == 200


def test_boxes_before_select_equal_those_that_it_stores(run_directory, tmp_path, executed_jobs):
    def list_boxes():
        results = RunResults(JobGraph(RunStore(tmp_path / "run")))
        return [
            image["boxes"].to_records()
            for shard in results.source_shards
            for image in results.read_labeled_images(shard)
        ]

    shutil.copytree(run_directory, tmp_path / "run")
    lexidet.resume(tmp_path / "run", until="ground", settings={"ground.enabled": True}, quiet=True)
    actual = list_boxes()
    lexidet.resume(tmp_path / "run", until="select", quiet=True)
    assert executed_jobs[-1][0] == "select" and actual == list_boxes()
    assert any("label_score" in box for boxes in actual for box in boxes)


def test_test_images_are_never_scored(run_directory, monkeypatch):
    results, get_kept_rows = RunResults(JobGraph(RunStore(run_directory))), RunResults.read_kept_rows
    shards = [(shard, ["source", "val", "train"]) for shard in results.source_shards]
    assert build_matched_tables(results, shards)["matched_boxes"]["is_true_positive"].drop_null()

    def get_rows_as_test_split(*arguments):
        return {key: row | {"split": "test"} for key, row in get_kept_rows(*arguments).items()}

    monkeypatch.setattr(RunResults, "read_kept_rows", get_rows_as_test_split)
    boxes = build_matched_tables(results, shards)["matched_boxes"]
    assert len(boxes) and not boxes["is_true_positive"].drop_null() and not any(boxes["is_ground_truth"].to_pylist())


def test_command_rejects_a_non_run_directory_and_a_busy_port(run_cli, run_directory, server, tmp_path):
    assert "is not a Lexidet run" in run_cli("dashboard", tmp_path, code=1).stderr
    assert "choose another --port" in run_cli("dashboard", run_directory, "--port", server.base_url.port, code=1).stderr
