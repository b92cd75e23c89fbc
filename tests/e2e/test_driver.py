"""The driver process with a temporary Prefect server and a private Ray: signals, locks, listeners and failures."""

import ipaddress
import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore

from ..support.services import is_alive, wait_until, write_crops

IMAGE_COUNT, STEP_COUNT = 24, 200


def assert_loopback_listeners(processes):
    pids = {process.pid for process in processes}
    addresses = [
        connection.laddr.ip.removeprefix("::ffff:")
        for connection in psutil.net_connections("tcp")
        if connection.status == "LISTEN" and connection.pid in pids
    ]
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses


@pytest.mark.slow
def test_a_killed_run_resumes_and_leaves_no_process_or_temporary_file(
    tmp_path, sample_image_directory, tiny_model_settings, executed_jobs, build_command
):
    """Also checks that the driver accepts a long TMPDIR and ignores the user's own Prefect database."""
    source, run_directory = write_crops(tmp_path / "photos", sample_image_directory, IMAGE_COUNT), tmp_path / "run"
    settings = tiny_model_settings | {"ingest.shard_size": 2, "train.steps": STEP_COUNT, "train.checkpoint_seconds": 0}
    command = build_command("run", source, "--classes", "person,flag", "--out", run_directory, settings=settings)
    (temporary_root := tmp_path / ("too-long-for-a-socket" * 5)).mkdir()
    environment = os.environ | {"TMPDIR": str(temporary_root)}
    for prefix in ("PREFECT_SERVER", "PREFECT_API"):
        environment[f"{prefix}_DATABASE_CONNECTION_URL"] = f"sqlite+aiosqlite:///{tmp_path}/user.db"
    commit_times = {}

    def assert_no_result_was_rewritten():
        current_times = {path: path.stat().st_mtime_ns for path in run_directory.glob("stages/*/*.parquet")}
        assert commit_times.items() <= current_times.items()
        commit_times.update(current_times)

    def interrupt_run(trigger_pattern, signal_number, expected_exit_code):
        """Start the command, and send it `signal_number` once a file matches `trigger_pattern`."""
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
        try:
            wait_until(lambda: any(run_directory.glob(trigger_pattern)) or process.poll() is not None)
            assert process.poll() is None, process.stderr.read()
            descendants = psutil.Process(process.pid).children(recursive=True)
            assert len(descendants) > 5 and any(temporary_root.glob("lexidet-*/prefect.db"))
            assert_loopback_listeners(descendants)
            if signal_number == signal.SIGINT:
                with pytest.raises(lexidet.LexidetError, match="is busy"):
                    lexidet.resume(run_directory)
        finally:
            process.send_signal(signal_number)
            stderr = process.communicate()[1]
        assert process.returncode == expected_exit_code
        assert "Starting Prefect" in stderr and "Traceback" not in stderr
        wait_until(lambda: not any(map(is_alive, descendants)), timeout_seconds=15)
        assert not list(temporary_root.iterdir()) and not (tmp_path / "user.db").exists()
        assert_no_result_was_rewritten()

    interrupt_run("stages/embed/*.parquet", signal.SIGKILL, -signal.SIGKILL)
    interrupt_run("stages/train/*/.checkpoint*", signal.SIGINT, 130)
    assert JobGraph(RunStore(run_directory)).get_status()["train"]["state"] == "partial"

    # The second command has resumed on Ray, so the last resume saves a start-up by using the local executor.
    result = lexidet.resume(run_directory)
    assert {status["state"] for status in result.stages.values()} == {"done"}
    assert_no_result_was_rewritten()
    events = [json.loads(line) for line in (run_directory / "progress.jsonl").read_text().splitlines()]
    assert next(event for event in events if event.get("total") == STEP_COUNT)["advance"] > 0  # from the checkpoint
    assert not list(run_directory.rglob("*.unfinished"))

    def export_coco(directory):
        lexidet.export(directory, "coco", path := directory.with_suffix(".json"))
        return json.loads(path.read_text())

    lexidet.run(source, tmp_path / "uninterrupted", "person,flag", until="select", settings=settings)
    actual, expected = export_coco(run_directory), export_coco(tmp_path / "uninterrupted")
    assert len(actual["images"]) == IMAGE_COUNT and actual["annotations"]
    assert actual["images"] == expected["images"]
    for actual_box, expected_box in zip(actual["annotations"], expected["annotations"], strict=True):
        assert actual_box["bbox"] == pytest.approx(expected_box["bbox"], abs=0.02)
        assert actual_box["category_id"] == expected_box["category_id"]


@pytest.mark.slow
def test_a_temporary_server_that_cannot_start_is_a_clear_error(tmp_path, photo_directory, run_cli):
    (tmp_path / "aiosqlite.py").write_text("raise ImportError")
    environment = {"PYTHONPATH": str(tmp_path), "LEXIDET_CACHE": str(tmp_path / "cache")}
    if python_path := os.environ.get("PYTHONPATH"):
        environment["PYTHONPATH"] += os.pathsep + python_path
    arguments = "run", photo_directory, "--classes", "cat", "--out", tmp_path / "run", "--until", "ingest"
    result = run_cli(*arguments, settings={"ray.executor": "ray"}, code=1, env=environment)
    assert "temporary server did not start" in result.stderr


@pytest.mark.slow
def test_a_corrupt_model_stops_the_run_before_the_first_job(tmp_path, photo_directory, tiny_model_settings, run_cli):
    corrupt_model = shutil.copytree(tiny_model_settings["train.model"], tmp_path / "corrupt")
    (corrupt_model / "model.safetensors").write_bytes(b"not weights")
    arguments = "run", photo_directory, "--classes", "cat", "--out", tmp_path / "run"
    result = run_cli(*arguments, settings={**tiny_model_settings, "train.model": corrupt_model}, code=1)
    assert "cannot load" in result.stderr and str(corrupt_model) in result.stderr
    stages = JobGraph(RunStore(tmp_path / "run")).get_status()
    assert (stages["ingest"]["state"], stages["train"]["state"]) == ("pending", "failed")
