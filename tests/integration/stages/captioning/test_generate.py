"""The `caption` stage against mock servers with injected faults."""

import hashlib
import json
import signal
import tarfile
import threading
import time
from pathlib import Path

import pytest

import lexidet
from lexidet.models.captioners import remote_captioner
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.records import read_rows

from ....support.chat_server import API_KEY, CAPTION_TEMPLATE, SHADES, ChatServer, write_gray_images

TIMEOUT_SECONDS = 2  # for hung requests; a healthy server responds within it even on a loaded machine


@pytest.fixture
def start_server(monkeypatch):
    monkeypatch.setattr(remote_captioner, "INITIAL_BACKOFF_SECONDS", 0.002)
    monkeypatch.setenv("VLLM_API_KEY", API_KEY)
    servers = []

    def start():
        servers.append(server := ChatServer(key=API_KEY))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start
    for server in servers:
        server.release_event.set()
        server.shutdown()
        server.server_close()
    assert not [error for server in servers for error in server.handler_errors]


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def image_directory(tmp_path):
    return write_gray_images(tmp_path / "squares")


@pytest.fixture
def run_captioning(tmp_path, image_directory, server, executed_jobs):
    def run(until="caption", classes="square", run_name="run", other_settings=None, **overrides):
        """Run with `overrides` of the `caption` section, and return each shade's merged rows."""
        caption_settings = {"enabled": True, "servers": server.url, "model": "seer", "similarity": False, **overrides}
        settings = {
            "ingest.shard_size": 4,
            **(other_settings or {}),
            **{f"caption.{key}": value for key, value in caption_settings.items()},
        }
        lexidet.run(image_directory, tmp_path / run_name, classes, until=until, settings=settings)
        job_graph, rows = JobGraph(RunStore(tmp_path / run_name)), {}
        for shard in job_graph.shards:
            for step in ("ingest", "caption", "postprocess_captions"):
                for row in read_rows(job_graph.get_result_path(step, shard)):
                    rows.setdefault(row["id"], {}).update(row)
        return {int(Path(row["name"]).stem): row for row in rows.values()}

    return run


def read_tar_records(run):
    records = []
    for path in sorted((run / "dataset").glob("*.tar")):
        with tarfile.open(path) as tar:
            records += [json.load(tar.extractfile(member)) for member in tar if member.name.endswith(".json")]
    return records


def test_each_image_gets_its_cleaned_caption_from_a_resized_jpeg(run_captioning, server):
    rows = run_captioning()
    for shade in SHADES:
        assert rows[shade]["caption"] == CAPTION_TEMPLATE.format(shade).replace(
            ", suggesting that it was made in a studio", ""
        )
    assert {(request["size"], request["temperature"]) for request in server.requests} == {((512, 256), 0)}
    assert run_captioning(remove_speculation=False, concurrency=3)[0]["caption"] == CAPTION_TEMPLATE.format(0)
    assert len(server.requests) == len(SHADES)


def test_ctrl_c_sends_no_queued_request(run_captioning, server):
    def interrupt_at_first_request(shade, attempt_index):
        if len(server.requests) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)

    server.script = interrupt_at_first_request
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            run_captioning(concurrency=1)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert len(server.requests) < len(SHADES)


def test_each_server_reaches_its_concurrency_limit_with_small_shards(run_captioning, server, start_server):
    second_server, barrier = start_server(), threading.Barrier(6)
    server.script = second_server.script = lambda shade, attempt_index: [barrier.wait(20), None][1]
    run_captioning(
        servers=f"{server.url}, 127.0.0.1:{second_server.server_port}",
        concurrency=3,
        other_settings={"ingest.shard_size": 2},
    )
    assert (server.max_in_flight_count, second_server.max_in_flight_count) == (3, 3)


@pytest.mark.parametrize("fault", [429, 500, 503, "drop", "hang", b"<html>", b'{"choices": []}', ("A", "abort")])
def test_transient_fault_is_retried(run_captioning, server, fault):
    server.script = lambda shade, attempt_index: fault if shade % 4 == 0 and attempt_index == 0 else None
    rows = run_captioning(timeout_seconds=TIMEOUT_SECONDS if fault == "hang" else 60)
    assert all(f"shade {shade} " in rows[shade]["caption"] for shade in SHADES)


def test_rate_limited_server_that_makes_progress_is_not_an_outage(run_captioning, server, monkeypatch):
    def script(shade, attempt_index):
        with condition:
            if shade:  # each other image waits for one more rejection of shade 0
                wait_results.append(condition.wait_for(lambda: len(rejected_attempts) >= shade, 20))
            elif len(server.captioned_shades) < 11:
                rejected_attempts.append(attempt_index)
                condition.notify_all()
                return 429
        return None

    # Seven attempts then take longer than any other request.
    monkeypatch.setattr(remote_captioner, "INITIAL_BACKOFF_SECONDS", 0.02)
    condition, rejected_attempts, wait_results = threading.Condition(), [], []
    server.script = script
    assert all(row["caption"] for row in run_captioning(retries=6).values()) and len(rejected_attempts) > 10
    assert wait_results == [True] * (len(SHADES) - 1)


@pytest.mark.parametrize(("status", "expected_request_count"), [(400, 1), (500, 5)])
def test_image_that_the_server_rejects_fails_alone(run_captioning, server, status, expected_request_count):
    server.script = lambda shade, attempt_index: status if shade == 5 else None
    rows = run_captioning(retries=2)
    assert [shade for shade in SHADES if rows[shade]["status"] == "failed"] == [5]
    assert rows[5]["reason"] == f"the server returned HTTP {status}: request failed: Bearer [key]"
    assert sum(request["shade"] == 5 for request in server.requests) == expected_request_count


@pytest.mark.parametrize("fault", [400, 401, 404, 500, 503, "drop", "hang"])
def test_outage_loses_no_caption_and_commits_no_incomplete_shard(run_captioning, server, tmp_path, fault):
    success_count = len(SHADES) - 2  # in any order, this completes one or two of the three shards
    server.script = lambda shade, attempt_index: fault if len(server.captioned_shades) >= success_count else None
    server.probe = lambda: fault if server.captioned_shades else "A"
    with pytest.raises(lexidet.LexidetError, match="finished captions are kept") as error:
        run_captioning(concurrency=1, timeout_seconds=TIMEOUT_SECONDS if fault == "hang" else 60)
    assert API_KEY not in str(error.value)
    committed_rows = [row for path in tmp_path.glob("run/stages/caption/*.parquet") for row in read_rows(path)]
    assert len(committed_rows) in (4, 8) and all(row["caption"] for row in committed_rows)
    if fault in (400, 401, 404):
        assert len(server.requests) == success_count + 1  # these are not retryable
    journals = list(tmp_path.glob("run/cache/captions/*/*"))
    assert journals
    for journal in journals:
        journal.write_text(journal.read_text() + '\n{"id": "partial li')
    server.script, server.probe = lambda shade, attempt_index: None, lambda: "A"
    assert all(row["caption"] for row in run_captioning().values())
    assert sorted(server.captioned_shades) == list(SHADES)


@pytest.mark.parametrize("fault", ["drop", "hang", 404])
def test_requests_fail_over_to_a_healthy_server(run_captioning, server, start_server, fault, monkeypatch):
    # With no cooldown, the failing server is eligible again immediately, and always has the lowest load.
    monkeypatch.setattr(remote_captioner, "INITIAL_BACKOFF_SECONDS", 0)
    second_server = start_server()
    second_server.script = lambda shade, attempt_index: fault
    rows = run_captioning(
        servers=[second_server.url, server.url],
        concurrency=2,
        timeout_seconds=TIMEOUT_SECONDS if fault == "hang" else 60,
    )
    shades = [request["shade"] for request in second_server.requests]
    assert all(row["caption"] for row in rows.values()) and 0 < len(shades) == len(set(shades))


def test_permanent_error_on_one_server_does_not_stop_retries_on_another(run_captioning, server, start_server):
    second_server = start_server()
    second_server.script = lambda shade, attempt_index: 404
    server.script = lambda shade, attempt_index: 429 if attempt_index < 2 else None
    assert all(row["caption"] for row in run_captioning(servers=[second_server.url, server.url]).values())


def test_empty_responses_commit_no_shard(run_captioning, server, tmp_path):
    server.script = lambda shade, attempt_index: (None, "stop")
    with pytest.raises(lexidet.LexidetError, match="no image of shard .* got a caption"):
        run_captioning()
    assert not list(tmp_path.glob("run/stages/caption/*.parquet"))


def test_invalid_captions_are_regenerated_up_to_the_attempt_limit(run_captioning, server):
    refusal, loop = "I'm sorry, but I can't help with that.", "A red wall. " * 20
    first_replies = {
        0: refusal,
        1: loop,
        2: "A wall \ud83d.",
        3: (CAPTION_TEMPLATE.format(3) + " On the left there is a", "length"),
    }
    constant_replies = {4: refusal, 5: loop, 6: "It might be a wall. " * 2}
    server.script = lambda shade, attempt_index: (
        constant_replies.get(shade) or (None if attempt_index else first_replies.get(shade))
    )
    rows = run_captioning()
    assert [rows[shade]["attempts"] for shade in range(8)] == [2, 2, 2, 1, 3, 3, 3, 1]
    assert all(rows[shade]["caption"].endswith("no person is in view.") for shade in range(4))
    assert [shade for shade in SHADES if rows[shade]["truncated"]] == [3]
    assert (rows[4]["status"], rows[4]["reason"]) == ("failed", "the model refused")
    assert (rows[5]["caption"], rows[5]["fault"]) == ("A red wall.", "loop")
    assert (rows[6]["status"], rows[6]["reason"]) == ("dropped", "the model only speculated")
    sampling_values = [
        (request["temperature"] > 0, request["seed"]) for request in server.requests if request["shade"] == 4
    ]
    assert sampling_values == [(False, 0), (True, 1), (True, 2)]


def test_server_and_model_are_validated_before_any_job(run_captioning, server, tmp_path, monkeypatch):
    def assert_rejected(match, **overrides):
        with pytest.raises(lexidet.LexidetError, match=match) as error:
            run_captioning(**overrides)
        assert "canary" not in str(error.value) and not list(tmp_path.glob("run/stages/ingest/*"))

    (closed_server := ChatServer()).server_close()
    assert_rejected("serves seer, not other", model="other")
    assert_rejected("cannot be reached", servers=[server.url, closed_server.url])
    assert_rejected("returned HTTP 404", servers=f"{server.url}/wrong")
    assert_rejected("context length of 1000 tokens", max_tokens=901)
    server.probe = lambda: 400  # like a text-only model
    assert_rejected("returned HTTP 400: request failed")
    for key, match in [("wrong-canary", "401; put its API key in VLLM_API_KEY"), ("canary\nx", "HTTP header")]:
        monkeypatch.setenv("VLLM_API_KEY", key)
        assert_rejected(match)
    assert_rejected("no user, password or query", servers="http://me:canary@127.0.0.1:1")
    assert_rejected("may not contain --api", vllm_args="--api_k=canary")
    assert_rejected("may not contain --host", vllm_args=["--host", "0.0.0.0"])
    assert_rejected("both set", vllm=str(tmp_path))
    assert not any(b"canary" in path.read_bytes() for path in tmp_path.glob("run/**/*") if path.is_file())


def test_use_existing_selects_detailed_source_texts(run_captioning, server, image_directory, write_coco):
    detailed_text = "Perhaps " + " ".join(f"word{index}" for index in range(40))
    write_coco(image_directory / "texts.json", image_directory, {}, {"0.png": detailed_text, "1.png": "A square."})
    rows = run_captioning(use_existing=True)
    assert [(rows[shade]["origin"], rows[shade]["caption"] == detailed_text) for shade in (0, 1)] == [
        ("source", True),
        ("model", False),
    ]
    assert 0 not in server.captioned_shades
    rows = run_captioning(use_existing=False)
    assert (rows[0]["origin"], rows[0]["texts"]) == ("model", [detailed_text])
    assert sorted(server.captioned_shades) == list(SHADES)


def test_unannotated_images_give_a_reproducible_dataset_of_quadruples(
    run_captioning, server, tiny_model_settings, tmp_path
):
    text = "A {} with long hair sits by a cup, facing the camera. It might want a pizza. There are no cars, or buses."
    server.script = lambda shade, attempt_index: text.format("dog" if shade % 2 else "cat")
    for run_name in ("run", "again"):
        run_captioning(
            "shard",
            None,
            run_name,
            {**tiny_model_settings, "label.completion": False, "ingest.shard_size": 5, "ingest.holdout": 0},
            min_words=3,
            similarity=True,
        )
    dataset_directory, records = tmp_path / "run/dataset", read_tar_records(tmp_path / "run")
    assert set(json.loads((dataset_directory / "classes.json").read_text())) == {"cup", "cat", "dog"}
    assert len(records) == len(SHADES) and any(record["boxes"] for record in records)
    for record in records:
        text, regions = record["grounding"]["caption"], record["grounding"]["regions"]
        phrase_boxes = [
            (text[slice(*region["tokens_positive"][0])], box) for region in regions for box in region["bbox"]
        ]
        assert sorted(phrase_boxes) == sorted((box["name"], box["xyxy"]) for box in record["boxes"])
        assert all(name in record["caption"] for name, _ in phrase_boxes) and -1 <= record["caption_similarity"] <= 1
    assert [record["name"] for record in records] != sorted(record["name"] for record in records)

    for path in dataset_directory.iterdir():
        assert path.read_bytes() == (tmp_path / "again/dataset" / path.name).read_bytes(), path.name
    checksums = [
        f"{hashlib.sha256(tar.read_bytes()).hexdigest()}  {tar.name}" for tar in sorted(dataset_directory.glob("*.tar"))
    ]
    assert (dataset_directory / "SHA256SUMS").read_text().splitlines() == checksums
    assert [json.loads(path.read_text())["images"] for path in dataset_directory.glob("*.stats.json")] == [4, 4, 4]
    card = json.loads((dataset_directory / "datacard.json").read_text())
    assert card["counts"]["boxes"] == sum(len(record["boxes"]) for record in records)
    assert card["counts"]["captions"] == {"from_model": 12, "cleaned": 12}
    assert card["models"]["caption.model"] == {"name": "seer", "revision": None}
    assert card["models"]["embed.model"]["revision"] and card["settings"]["caption.min_words"] == 3
    page = (dataset_directory / "DATACARD.md").read_text()
    assert "squares" in page and str(tmp_path.parent) not in page and server.url not in page
    with pytest.raises(lexidet.LexidetError, match="neither class names nor captions"):
        run_captioning(classes=None, enabled=False)
