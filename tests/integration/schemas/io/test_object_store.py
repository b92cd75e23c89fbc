"""Sources and runs on a real S3 server. A new LEXIDET_CACHE simulates another machine."""

import json
import os
import re
import secrets
import shutil
import subprocess
import tarfile
import threading
import time
from contextlib import suppress

import pytest
from starlette.testclient import TestClient

import lexidet
from lexidet.cli.main import main
from lexidet.dashboard.app import Dashboard
from lexidet.dashboard.data import watcher
from lexidet.pipeline.execution.job_runner import JobRunner
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage import lease
from lexidet.pipeline.storage.cleanup import clean_run
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.errors import RunLockedError
from lexidet.schemas.io import object_store
from lexidet.schemas.io.atomic import write_text

from ....support.services import find_free_port, run_seaweedfs, wait_until, write_crops


@pytest.fixture(scope="module")
def s3_environment(tmp_path_factory):
    with run_seaweedfs(tmp_path_factory.mktemp("seaweed")) as (_, environment):
        yield environment


class Bucket:
    def __init__(self, name):
        self.name, self.url, self.client = name, f"s3://{name}", object_store._get_client()
        self.client.create_bucket(Bucket=name)

    def put_object(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def put_directory(self, prefix, directory):
        for path in filter(os.path.isfile, directory.rglob("*")):
            self.put_object(f"{prefix}/{path.relative_to(directory)}", path.read_bytes())

    def get_object(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def list_keys(self, prefix):
        response = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix)
        return [entry["Key"] for entry in response.get("Contents", [])]


@pytest.fixture
def switch_machine(monkeypatch, tmp_path):
    return lambda: monkeypatch.setenv("LEXIDET_CACHE", str(tmp_path / secrets.token_hex(4)))


@pytest.fixture
def bucket(s3_environment, monkeypatch, switch_machine):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_environment.items():
        monkeypatch.setenv(name, value)
    switch_machine()
    object_store._get_client.cache_clear()
    yield Bucket(f"lab-{secrets.token_hex(4)}")
    object_store._get_client.cache_clear()


def simulate_new_node_per_job(monkeypatch):
    """Delete the local mirror of the run's results around each job, so that its inputs and outputs use the bucket."""
    run_job = JobRunner.run_job

    def run_job_on_new_node(runner, step, settings, job, thread_count, **options):
        if "earlier_seconds" in options:  # it runs within the job that it follows
            return run_job(runner, step, settings, job, thread_count, **options)
        stages_directory = job.output_directory.parents[1]
        shutil.rmtree(stages_directory, ignore_errors=True)
        run_job(runner, step, settings, job, thread_count, **options)
        shutil.rmtree(stages_directory)
        RunStore(stages_directory.parent).refresh_mirror()
        return None

    monkeypatch.setattr(JobRunner, "run_job", run_job_on_new_node)


def test_bucket_run_equals_a_local_run_and_resumes_on_another_machine(
    bucket, photo_directory, tmp_path, tiny_model_settings, write_coco, switch_machine, executed_jobs, monkeypatch
):
    write_coco(photo_directory / "boxes.json", photo_directory, {"chelsea.png": [("cat", [1, 2, 300, 200])]})
    with tarfile.open(photo_directory / "more.tar", "w") as tar:
        tar.add(photo_directory / "astronaut.png", "a.png")
    (photo_directory / "astronaut.png").unlink()
    settings = {**tiny_model_settings, "ingest.shard_size": 3}
    run_url = f"{bucket.url}/photos/run"  # inside its own source
    local_result = lexidet.run(photo_directory, tmp_path / "local", "cat,cup", until="shard", settings=settings)
    bucket.put_directory("photos", photo_directory)
    simulate_new_node_per_job(monkeypatch)
    result = lexidet.run(f"{bucket.url}/photos", run_url, "cat,cup", settings=settings)
    assert {stage["state"] for stage in result.stages.values()} == {"done"} and result.report
    tars = {path.name: path.read_bytes() for path in local_result.folder.glob("dataset/*.tar")}
    assert len(tars) == 2 and tars == {name: bucket.get_object(f"photos/run/dataset/{name}") for name in tars}
    assert bucket.get_object("photos/run/detector/detector.safetensors") and not bucket.list_keys("photos/run/cache")
    mirror_paths = object_store.get_cache_directory().rglob("*.png")
    is_placeholder = {path.name: object_store.is_placeholder(path.stat()) for path in mirror_paths}
    assert is_placeholder == dict.fromkeys(["camera.png", "chelsea.png", "coffee.png", "motorcycle_left.png"], True)

    switch_machine()
    executed_jobs.clear()
    assert (
        JobGraph(RunStore(run_url)).get_status() == result.stages == lexidet.resume(run_url).stages
        and not executed_jobs
    )
    assert lexidet.export(run_url, "yolo", tmp_path / "yolo")[0] == 6
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["predict", run_url, f"{bucket.url}/photos/nested", "--to", str(tmp_path / "predictions.json")]) == 0
    assert len(json.loads((tmp_path / "predictions.json").read_text())["images"]) == 3

    [tar_key] = [key for key in bucket.list_keys("photos/run/stages/shard/00001") if key.endswith(".tar")]
    bucket.put_object(tar_key, bytes(len(tars["00001.tar"])))
    bucket.client.delete_object(Bucket=bucket.name, Key=bucket.list_keys("photos/run/stages/label/00000")[0])
    lexidet.resume(run_url)
    assert executed_jobs == [("label", "00000"), ("shard", "00001")]
    assert bucket.get_object("photos/run/dataset/00001.tar") == tars["00001.tar"]

    lexidet.resume(run_url, "label", {"label.threshold": 0.5})
    assert len(bucket.list_keys("photos/run/stages/label/0")) == 4
    # The finished detector was made from the earlier labels, and has no replacement yet.
    assert "label" not in clean_run(run_url) and len(bucket.list_keys("photos/run/stages/label/0")) == 4


def test_the_dashboard_follows_a_run_in_a_bucket(
    bucket, photo_directory, tiny_model_settings, executed_jobs, monkeypatch, tmp_path
):
    def run_on_other_machine(until):
        with monkeypatch.context() as patch:
            patch.setenv("LEXIDET_CACHE", str(tmp_path / "other"))
            lexidet.run(photo_directory, f"{bucket.url}/run", "cat", until=until, settings=tiny_model_settings)

    monkeypatch.setattr(watcher, "BUCKET_POLL_SECONDS", 0.5)
    run_on_other_machine("ingest")
    (store := RunStore(f"{bucket.url}/run")).load_plan()
    dashboard = Dashboard(store)
    client = TestClient(dashboard.app, "http://localhost")
    client.get("/static/page.js", params={"token": dashboard.access_token}).raise_for_status()  # sets the cookie
    wait_until(lambda: "/thumbnail?" in client.get("/samples").text, 60)
    assert "/thumbnail?" not in client.get("/concept?name=cat").text
    run_on_other_machine("label")
    crop = wait_until(lambda: re.search(r'/thumbnail\?[^"]+', client.get("/concept?name=cat").text), 60)
    assert client.get(crop[0].replace("&amp;", "&")).headers["content-type"] == "image/jpeg"
    page = client.get("/samples?sort=uncertainty").text
    assert f"lexidet review {bucket.url}/run" in page and object_store.BUCKET_PATH_MARKER not in page
    with pytest.raises(lexidet.LexidetError, match="local path"):
        lexidet.export(f"{bucket.url}/run", "coco", f"{bucket.url}/labels.json")


def test_a_file_that_a_library_writes_in_place_reaches_the_bucket(bucket):
    path = object_store.resolve_location(f"{bucket.url}/run/weights.bin")
    path.parent.mkdir(parents=True)
    path.write_bytes(b"weights")
    object_store.upload_unsynced_files([path])
    RunStore(f"{bucket.url}/run").refresh_mirror()
    assert bucket.get_object("run/weights.bin") == path.read_bytes() == b"weights"


def test_a_copy_records_its_source(bucket):
    source, target = (object_store.resolve_location(f"{bucket.url}/{name}") for name in ("a.tar", "b.tar"))
    write_text(source, "content")
    object_store.copy_object(source, target)
    os.utime(target, ns=(1, 1))  # as if the copy had another ETag
    assert object_store.is_object_copy(source, target) and bucket.get_object("b.tar") == b"content"


def test_every_source_form_is_read_from_a_bucket(bucket, photo_directory, ingest, write_coco, tmp_path):
    write_coco(photo_directory / "boxes.json", photo_directory, {"chelsea.png": [("cat", [1, 2, 300, 200])]})
    for index, name in enumerate(["astronaut.png", "chelsea.png", "motorcycle_left.png"]):
        with tarfile.open(photo_directory / f"{index}.tar", "w") as tar:
            tar.add(photo_directory / name, name)
    bucket.put_directory("data", photo_directory)
    bucket.put_object("elsewhere/boxes.json", (photo_directory / "boxes.json").read_bytes())

    def ingest_source(source, **settings):
        return ingest(f"{bucket.url}/{source}", "cat", out=secrets.token_hex(4), **settings)

    assert ingest_source("data/{0..1}.tar").keys() == {"0.tar/astronaut.png", "1.tar/chelsea.png"}
    assert len(ingest_source("data/*.tar")) == len(ingest_source("data/nested/")) == 3
    assert len(ingest_source("data/boxes.json")["chelsea.png"]["boxes"]) == 1
    assert len(ingest_source("elsewhere/boxes.json", images=f"{bucket.url}/data")["chelsea.png"]["boxes"]) == 1
    previous_id = ingest_source("data/chelsea.png")["chelsea.png"]["id"]
    data = (photo_directory / "chelsea.png").read_bytes()
    bucket.put_object("data/chelsea.png", data[:-1] + b"!")  # of the same size, and perhaps in the same second
    assert ingest_source("data/chelsea.png")["chelsea.png"]["id"] != previous_id


def test_storage_errors_name_their_cause_and_exclude_no_image(bucket, photo_directory, tmp_path, monkeypatch, capsys):
    def run_failing_command(source, *options, **variables):
        with monkeypatch.context() as patch:
            for name, value in {"AWS_MAX_ATTEMPTS": "1", **variables}.items():
                patch.setenv(name, value)
            object_store._get_client.cache_clear()
            assert main(["run", source, "--classes", "cat", "--out", str(tmp_path / "run"), *options]) == 1
        assert not (tmp_path / "run").exists()
        return capsys.readouterr().err

    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(object_store, "RETRY_DELAYS_SECONDS", (0,))
    bucket.put_directory("photos", photo_directory)
    source = f"{bucket.url}/photos"
    assert f"{bucket.url}/nothing: no such file" in run_failing_command(f"{bucket.url}/nothing")
    assert "NoSuchBucket" in run_failing_command("s3://no-such-bucket/photos")
    assert "SignatureDoesNotMatch" in run_failing_command(source, AWS_SECRET_ACCESS_KEY="wrong")
    assert "Could not connect" in run_failing_command(source, AWS_ENDPOINT_URL=f"http://127.0.0.1:{find_free_port()}")
    assert f"{source} is not empty" in run_failing_command(source, "--out", source)


def test_one_machine_at_a_time_holds_the_lock_until_it_stops_renewing(bucket, switch_machine, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_DURATION_SECONDS", 3)

    def open_store_on_new_machine():
        switch_machine()
        return RunStore(f"{bucket.url}/run")

    def contend_for_lock(store):
        with suppress(RunLockedError), store.acquire_command_lock():
            holders.append(store)
            release_event.wait(60)

    holders, release_event = [], threading.Event()
    threads = [threading.Thread(target=contend_for_lock, args=[open_store_on_new_machine()]) for _ in range(6)]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: holders and sum(thread.is_alive() for thread in threads) == 1, 30)
        time.sleep(lease.LEASE_DURATION_SECONDS + 1.5)
        with (
            pytest.raises(RunLockedError, match="is working on it"),
            open_store_on_new_machine().acquire_command_lock(),
        ):
            pass
        holders[0].lease.stop_event.set()  # as if its machine had lost its connection
        time.sleep(lease.LEASE_DURATION_SECONDS + 1.5)
        with (next_holder := open_store_on_new_machine()).acquire_command_lock():
            with pytest.raises(lexidet.LexidetError, match="could not keep its lock"):
                holders[0].require_lock()
            release_event.set()
            wait_until(lambda: not any(thread.is_alive() for thread in threads))
            assert json.loads(bucket.get_object("run/.lock"))["holder"] == next_holder.lease.holder
    finally:
        release_event.set()
    with open_store_on_new_machine().acquire_command_lock():
        assert len(holders) == 1


@pytest.mark.slow
def test_a_killed_command_on_a_bucket_is_resumed_without_waiting_for_its_lease(
    bucket, tmp_path, sample_image_directory, tiny_model_settings, run_cli, build_command
):
    bucket.put_directory("photos", write_crops(tmp_path / "photos", sample_image_directory, 24))
    arguments = "run", f"{bucket.url}/photos", "--classes", "cat", "--out", f"{bucket.url}/run"
    with subprocess.Popen(build_command(*arguments, settings=tiny_model_settings)) as command:
        wait_until(lambda: bucket.list_keys("run/stages/propose/0") or command.poll() is not None)
        command.kill()
    assert f"{bucket.url}/run/detector" in run_cli(*arguments, settings=tiny_model_settings).stdout
    stages = json.loads(run_cli("status", f"{bucket.url}/run", "--json").stdout)["stages"]
    assert {stage["state"] for stage in stages.values()} == {"done"} and stages["shard"]["kept"] == 24
