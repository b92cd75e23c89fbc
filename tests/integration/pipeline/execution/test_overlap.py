"""Steps that share decoded images, and steps that start on a shard as soon as its inputs are done."""

import os
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

import lexidet
from lexidet.flows import api
from lexidet.flows.driver import launch
from lexidet.pipeline.execution.pending_jobs import PendingJobs, ShardQueue
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.outputs.cost_estimate import apportion_wall_seconds
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.stages.job import Job

FAULTS_DIRECTORY = Path(__file__).parents[3] / "support/faults"


def read_vectors(run_directory):
    job_graph = JobGraph(RunStore(run_directory))
    return np.vstack([row["box_vectors"] for shard in job_graph.shards for row in job_graph.read_rows("embed", shard)])


def test_propose_and_embed_decode_an_image_once_and_give_what_they_do_separately(
    photo_directory, tmp_path, fused_settings, executed_jobs, monkeypatch
):
    decode_counts, load_image = Counter(), Job.load_image

    def count_decode(job, image, *arguments):
        decode_counts[image["name"]] += 1
        return load_image(job, image, *arguments)

    monkeypatch.setattr(Job, "load_image", count_decode)
    lexidet.run(photo_directory, tmp_path / "together", "cat", until="embed", settings=fused_settings)
    assert list(decode_counts.values()) == [1] * 6
    for stage in ("propose", "embed"):
        lexidet.run(photo_directory, tmp_path / "separate", "cat", until=stage, settings=fused_settings)
    assert list(decode_counts.values()) == [3] * 6
    assert np.allclose(read_vectors(tmp_path / "together"), read_vectors(tmp_path / "separate"), atol=1e-3)


def test_a_job_is_ready_once_its_own_inputs_are(photo_directory, tmp_path, fused_settings, executed_jobs):
    settings = fused_settings | {"ingest.shard_size": 2, "label.sample_images": 2}
    lexidet.run(photo_directory, tmp_path / "run", "cat", until="ingest", settings=settings)
    job_graph = JobGraph(RunStore(tmp_path / "run"))
    steps, (first, second, third) = job_graph.steps, job_graph.shards
    pending = PendingJobs(job_graph, [step for step in steps.values() if job_graph.list_pending_shards(step)])
    assert not PendingJobs(job_graph, [steps["dictionary"], steps["select"]]).can_start(steps["select"], first)
    queue = ShardQueue(pending, steps["fuse"], list)
    pending.finish_step(steps["dictionary"])
    for shard in (second, first):
        assert not pending.can_start(steps["adapt"], "run")  # its sample is the first shard
        pending.finish_job(steps["propose"], shard)
        pending.finish_job(steps["embed"], shard)
    assert pending.can_start(steps["adapt"], "run") and not queue.take_ready_items()
    pending.finish_step(steps["adapt"])
    assert queue.take_ready_items() == [first, second] and queue.waiting_items == [third] and queue.is_open
    assert not pending.can_start(steps["train"], "run")
    pending.abandon_step(steps["embed"])
    assert not queue.is_open and not list(pending.iterate_startable_steps([steps["select"], steps["evaluate"]]))


def test_an_estimate_counts_the_time_of_overlapping_steps_once():
    def create_entries(*intervals):
        return [SimpleNamespace(started=start, seconds=end - start) for start, end in intervals]

    entries = {
        "propose": create_entries((0, 6), (0, 2)),
        "embed": create_entries((2, 8)),
        "shard": create_entries((9, 10)),
    }
    assert apportion_wall_seconds(entries) == {"propose": 4, "embed": 4, "shard": 1}


@pytest.fixture
def jpeg_directory(tmp_path):
    (directory := tmp_path / "source").mkdir()
    for index in range(4):
        Image.effect_noise((100, 80), 50).save(directory / f"{index}.jpg")
    return directory


def test_worker_processes_write_a_tar_while_a_later_shard_is_still_in_propose(
    jpeg_directory, tmp_path, tiny_model_settings, executed_jobs, monkeypatch
):
    settings, run_directory = tiny_model_settings | {"ingest.shard_size": 2, "ingest.holdout": 0}, tmp_path / "run"
    for stage in ("ingest", "dictionary"):
        lexidet.run(jpeg_directory, run_directory, "cat", until=stage, settings=settings)
    job_graph = JobGraph(RunStore(run_directory))
    held_name = job_graph.read_rows("ingest", list(job_graph.shards)[-1])[0]["name"]
    (marker := jpeg_directory / f".{held_name}.propose.hold").touch()
    observations, children = [], set(psutil.Process().children())

    def release_after_first_tar():
        deadline = time.monotonic() + 240
        while not (tars := list(run_directory.glob("stages/shard/*/*.tar"))) and time.monotonic() < deadline:
            time.sleep(0.1)
        observations.append((len(tars), len(list(run_directory.glob("stages/propose/*.parquet")))))
        marker.unlink()

    monkeypatch.setenv("PYTHONPATH", str(FAULTS_DIRECTORY), prepend=os.pathsep)
    monkeypatch.setattr(api, "launch_steps", launch.launch_steps)
    threading.Thread(target=release_after_first_tar, daemon=True).start()
    result = lexidet.resume(run_directory, until="shard", settings={"ray.executor": "processes", "ray.actors": 1})
    assert observations == [(1, 1)] and result.stages["shard"]["kept"] == 4
    assert (run_directory / "dataset/index.parquet").exists() and set(psutil.Process().children()) <= children
