"""Unsupported URLs, transient S3 faults, and local copies, on a mock server."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import lexidet
from lexidet.pipeline.execution import job_runner
from lexidet.pipeline.storage import lease
from lexidet.schemas.errors import LexidetError
from lexidet.schemas.io import object_store
from lexidet.schemas.io.atomic import write_text
from lexidet.schemas.io.object_mirror import sync_mirror, trim_local_copies

from ....support.s3_mock import MockS3
from ....support.services import get_s3_environment, serve_in_thread, wait_until


@pytest.fixture(scope="module")
def mock_server():
    """One server and client for the module, since creating a client takes longer than most of these tests."""
    with serve_in_thread(MockS3()) as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        environment = get_s3_environment(server.server_port, "key", "secret") | {"AWS_MAX_ATTEMPTS": "1"}
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.setattr(object_store, "RETRY_DELAYS_SECONDS", [0] * len(object_store.RETRY_DELAYS_SECONDS))
        object_store._get_client.cache_clear()
        yield server
        object_store._get_client.cache_clear()


@pytest.fixture
def s3(mock_server, monkeypatch, tmp_path):
    monkeypatch.setenv("LEXIDET_CACHE", str(tmp_path / "cache"))
    mock_server.objects, mock_server.requests, mock_server.faults, mock_server.latency = {}, [], {}, 0
    return mock_server


@pytest.fixture
def run_directory(s3):
    return object_store.resolve_location("s3://lab/run")


@pytest.mark.parametrize("url", ["gs://lab/x", "az://lab/x", "HTTPS://lab/x", "s3a://lab/x", "zip::gcs://lab/x"])
@pytest.mark.parametrize("convert", [str, Path])
def test_unsupported_urls_are_refused(url, convert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("source", "out", "val", "classes"):
        arguments = {"source": "photos", "out": "run", "classes": "cat", name: convert(url)}
        with pytest.raises(LexidetError, match=f"{url}: .* not supported"):
            lexidet.run(**arguments)
    with pytest.raises(LexidetError, match="not supported"):
        lexidet.resume(convert(url))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["truncated_body", "slow_down", "lost_reply"])
def test_transient_faults_are_retried(s3, run_directory, fault):
    expected = {f"{index}.tar": f"content {index}" for index in range(3)}
    s3.faults = {"PUT": ["slow_down", "lost_reply"], "HEAD": ["slow_down"]}
    for name, text in expected.items():
        write_text(run_directory / name, text)
        (run_directory / name).unlink()
    s3.faults["GET"] = [fault] * 5
    assert object_store.read_bytes(run_directory / "0.tar") == b"content 0"
    s3.faults["GET"] = [None, fault, None, fault, fault]  # the listing's second page, then the downloads
    sync_mirror(run_directory, lambda name: True)
    assert {path.name: path.read_text() for path in run_directory.iterdir()} == expected
    assert not any(s3.faults.values())


def test_persistent_outage_is_an_error_and_missing_object_is_not_retried(s3, run_directory):
    with pytest.raises(FileNotFoundError):
        object_store.read_bytes(run_directory / "a.tar")
    assert len(s3.requests) == 1
    s3.faults["GET"] = ["slow_down"] * 100
    with pytest.raises(LexidetError, match="s3://lab/run/a.tar.*SlowDown"):
        object_store.read_bytes(run_directory / "a.tar")


@pytest.mark.parametrize("fault", ["lost_reply", "timeout"])
def test_lease_survives_lost_replies_but_not_a_takeover(s3, run_directory, monkeypatch, fault):
    monkeypatch.setattr(lease, "RENEWALS_PER_LEASE", 100)
    monkeypatch.setattr(lease, "READ_TIMEOUT_SECONDS", 0.3)
    s3.faults["PUT"] = [fault]
    with lease.Lease(run_directory / ".lock", "first") as lock:
        s3.faults["PUT"], renewal_time = [fault], lock.last_renewal_time
        wait_until(lambda: lock.is_lost or (not s3.faults["PUT"] and lock.last_renewal_time > renewal_time), 30)
        lock.require_held()
        s3.faults["PUT"] = [fault]
    assert json.loads(s3.objects["/lab/run/.lock"].body)["holder"] is None

    with lease.Lease(run_directory / ".lock", "first") as lock:
        s3.put_object("/lab/run/.lock", b'{"holder": "second"}')
        wait_until(lambda: lock.is_lost, 30)
    assert json.loads(s3.objects["/lab/run/.lock"].body)["holder"] == "second"


def test_copy_with_its_own_etag_is_made_once_for_each_version(s3, run_directory):
    source, target = run_directory / "stages/0.tar", run_directory / "dataset/0.tar"
    for version_count, text in enumerate(["first", "second"], 1):
        write_text(source, text)
        for _ in range(2):
            object_store.copy_object(source, target)
            sync_mirror(run_directory, lambda name: False)
        assert s3.requests.count(("PUT", "/lab/run/dataset/0.tar")) == version_count
        assert object_store.read_bytes(target) == text.encode()


def test_workers_on_one_node_download_each_object_once(s3, run_directory):
    paths = [f"/lab/run/{index}.tar" for index in range(2)]
    for path in paths:
        s3.put_object(path, b"content")
    s3.latency = 0.1
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: sync_mirror(run_directory, lambda name: True), range(8)))
    assert [s3.requests.count(("GET", path)) for path in paths] == [1, 1]


def test_trimming_keeps_what_the_bucket_lacks(s3, run_directory):
    for name in ("0.tar", "ledger.json"):
        write_text(run_directory / name, "content")
    (run_directory / "not-uploaded.bin").write_text("weights")
    assert [trim_local_copies(run_directory, dry_run) for dry_run in (True, False, False)] == [7, 7, 0]
    assert [path.name for path in run_directory.iterdir() if object_store.is_placeholder(path.stat())] == ["0.tar"]
    sync_mirror(run_directory, lambda name: True)
    assert (run_directory / "0.tar").read_text() == "content"


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="each training node copies the tars and does not stream")
def test_training_copies_no_tar(s3, run_directory, tmp_path):
    s3.put_object("/lab/run/stages/shard/0-a/0.tar", b"content")
    inputs = {"shard": [run_directory / "stages/shard/0-a.parquet"]}
    job = SimpleNamespace(
        output_directory=run_directory / "stages/train/all-a", inputs=inputs, cache_directory=tmp_path
    )
    job_runner.download_inputs(SimpleNamespace(cpu_only=False), job)
    assert ("GET", "/lab/run/stages/shard/0-a/0.tar") not in s3.requests
