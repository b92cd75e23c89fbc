"""Faults that take minutes to reproduce: a full disk, and fifty kills."""

import json
import math
import random
import shlex
import subprocess
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.records import read_rows

from ..support.services import is_alive, run_prefect_server, run_ray_cluster, wait_until, write_crops

pytestmark = pytest.mark.slow
KILL_COUNTS = {"worker": 37, "command": 3, "driver": 2, "node": 2}
TRAINING_KILL_TARGETS = ["worker", "node", "worker", "driver", "worker", "command"]


def test_a_full_disk_is_a_clear_error_and_resume_recovers(tmp_path, sample_image_directory, build_command):
    """The disk is a small tmpfs in a private mount namespace. It fills as the first results are written."""
    photos, disk = write_crops(tmp_path / "photos", sample_image_directory, 64), tmp_path / "disk"
    disk.mkdir()
    unshare_command = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if subprocess.run([*unshare_command, f"mount -t tmpfs none {shlex.quote(str(disk))}"]).returncode:
        pytest.skip("needs unprivileged mount namespaces")
    command = build_command("run", photos, "--classes", "cat", "--out", "disk/run", "--until", "ingest")
    script = f"""
        mount -t tmpfs -o size=256k none disk
        {shlex.join(command)} 2> error.txt && exit 9
        ls disk/run/stages/ingest > before.txt
        mount -o remount,size=16m disk
        {shlex.join(command)}
        cp -a disk/run run
    """
    subprocess.run([*unshare_command, script], cwd=tmp_path, check=True, timeout=900)
    error = (tmp_path / "error.txt").read_text()
    assert "lexidet: ingest: " in error and "No space left on device" in error and "Traceback" not in error
    assert 0 < (tmp_path / "before.txt").read_text().count(".parquet") < 16
    assert JobGraph(RunStore(tmp_path / "run")).get_status()["ingest"]["kept"] == 64


def test_fifty_random_kills_lose_and_duplicate_no_row(
    tmp_path, sample_image_directory, tiny_model_settings, executed_jobs, build_command
):
    photos = write_crops(tmp_path / "photos", sample_image_directory, 240)
    run_directory = tmp_path / "run"
    generator = random.Random(0)
    settings = {
        **tiny_model_settings,
        "ingest.shard_size": 2,
        "embed.views": 0,
        "train.steps": 2000,
        "train.checkpoint_seconds": 0,
    }
    (photos / ".slow").touch()  # so that kills fall within jobs
    targets = list(Counter(KILL_COUNTS).elements())
    generator.shuffle(targets)
    targets = TRAINING_KILL_TARGETS + targets  # popped from the end
    commit_times, descendants, interrupted_steps = {}, set(), set()

    def list_checkpoint_times():
        return [path.stat().st_mtime_ns for path in run_directory.glob("stages/train/*/.checkpoint.safetensors")]

    def list_result_times():
        current_times = {
            path: path.stat().st_mtime_ns
            for path in run_directory.glob("stages/*/*.parquet")
            if "listing" not in path.parts
        }
        assert commit_times.keys() <= current_times.keys()
        commit_times.update(current_times)
        return current_times

    def list_target_processes(target):
        with suppress(psutil.Error):
            descendants.update(command_process.children(recursive=True))
            if target in ("command", "driver"):
                return [command_process] if target == "command" else command_process.children()
            busy_titles = ("ray::WorkerActor.run_job", "ray::RayTrainWorker")
            return [
                process
                for process in psutil.Process().children(True)
                if "".join(process.cmdline()).startswith(busy_titles)
            ]

    def kill_target(target):
        process = generator.choice(wait_until(lambda: restart_if_failed() and list_target_processes(target), 900))
        if target == "node":
            cluster.remove_node(nodes.pop(generator.randrange(2)), allow_graceful=False)
            nodes.append(cluster.add_worker_node())
        else:
            process.kill()

    with (
        run_prefect_server(tmp_path / "prefect") as server,
        run_ray_cluster() as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        nodes = [cluster.add_worker_node(), cluster.add_worker_node()]
        for name, value in {**server.environment, **cluster.environment}.items():
            patch.setenv(name, value)
        command = build_command("run", photos, "--classes", "person,flag", "--out", run_directory, settings=settings)
        command_process = psutil.Popen(command)

        def restart_if_failed():
            """Restart the command if it has failed. Always return True, for use in a polled condition."""
            nonlocal command_process
            if (code := command_process.poll()) is not None:
                assert code != 0, f"the run finished with {len(targets)} kills remaining"
                command_process = psutil.Popen(command)
            time.sleep(0.1)
            return True

        def wait_for_progress(target_result_count, checkpoint_times):
            def has_progressed():
                return len(list_result_times()) >= target_result_count or list_checkpoint_times() != checkpoint_times

            wait_until(lambda: restart_if_failed() and has_progressed(), 900)

        try:
            while targets:
                additional_result_count = (
                    generator.randint(1, 24) if len(targets) > len(TRAINING_KILL_TARGETS) else math.inf
                )
                target_result_count = len(list_result_times()) + additional_result_count
                checkpoint_times = list_checkpoint_times()
                wait_for_progress(target_result_count, checkpoint_times)
                time.sleep(generator.random() / 10)
                with suppress(psutil.NoSuchProcess):
                    kill_target(targets[-1])
                    targets.pop()
                    interrupted_steps.add(
                        "train"
                        if list_checkpoint_times()
                        else max(list_result_times(), key=commit_times.__getitem__).parent.name
                    )
            for _ in range(3):
                if command_process.wait(900) == 0:
                    break
                command_process = psutil.Popen(command)
            assert command_process.returncode == 0
        finally:
            with suppress(psutil.NoSuchProcess):
                command_process.kill()
    wait_until(lambda: not any(map(is_alive, descendants)), 30)
    print("Interrupted:", *sorted(interrupted_steps))
    assert len(interrupted_steps) >= 5 and "train" in interrupted_steps
    assert list_result_times() and not list(run_directory.rglob("*.unfinished"))

    job_graph = JobGraph(RunStore(run_directory))
    image_ids = sorted(
        row["id"] for shard in job_graph.plan.shards for row in read_rows(job_graph.store.get_listing_path(shard))
    )
    for step in ("ingest", "propose", "embed", "label", "select", "shard"):
        paths = (job_graph.get_result_path(step, shard) for shard in job_graph.shards)
        assert sorted(row["id"] for path in paths for row in read_rows(path)) == image_ids
    assert len(image_ids) == 240 and {stage["state"] for stage in job_graph.get_status().values()} == {"done"}
    lexidet.run(photos, tmp_path / "uninterrupted", "person,flag", until="select", settings=settings)
    for name in ("run", "uninterrupted"):
        lexidet.export(tmp_path / name, "coco", tmp_path / f"{name}.json")
    actual, expected = (
        json.loads((tmp_path / f"{name}.json").read_text())["annotations"] for name in ("run", "uninterrupted")
    )
    assert actual and [box["bbox"] for box in actual] == [pytest.approx(box["bbox"], abs=0.02) for box in expected]
