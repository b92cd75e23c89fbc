"""The local executor, the logic that it shares with Ray's, and the choice between them."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image

import lexidet
from lexidet.flows.driver import launch
from lexidet.pipeline.execution import devices, local_executor
from lexidet.pipeline.execution.job_runner import JobRunner
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.errors import AllImagesFailedError, ImagesFailedError
from lexidet.schemas.records import read_rows
from lexidet.schemas.settings import Settings

from ...support.services import FAULTS_DIRECTORY

IMAGE_COUNT = 4


@pytest.fixture(autouse=True)
def no_services(monkeypatch):
    for name in ("RAY_ADDRESS", "PREFECT_API_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def source(tmp_path):
    (directory := tmp_path / "source").mkdir()
    for index in range(IMAGE_COUNT):
        Image.new("RGB", (100, 80), (60 * index, 0, 0)).save(directory / f"{index}.jpg")
    return directory


@pytest.fixture
def run_ingest(source, tmp_path):
    def run(settings=None, until="ingest"):
        settings = {"ingest.holdout": 0, "ingest.shard_size": 2, **(settings or {})}
        return lexidet.run(source, tmp_path / "run", "cat", until=until, settings=settings, quiet=True)

    return run


def test_a_small_command_shows_progress_and_imports_no_framework(source, tmp_path):
    script = (
        "import sys, lexidet; lexidet.run(*sys.argv[1:], 'cat', until='ingest');"
        "print(*{'ray', 'prefect', 'torch'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, source, tmp_path / "run"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == ""
    assert "ingest     4/4" in result.stderr and "Starting Prefect" not in result.stderr


def test_auto_chooses_ray_for_models_services_and_many_images(run_ingest, tmp_path, executed_jobs, monkeypatch):
    run_ingest()

    def is_local(step_name="label", settings=None):
        job_graph = JobGraph(RunStore(tmp_path / "run"))
        job_graph.settings = job_graph.settings.apply_overrides(settings or {})
        return launch.uses_local_executor(job_graph, [job_graph.steps[step_name], job_graph.steps["select"]])

    assert is_local() and is_local("shard") and is_local("embed", {"ray.executor": "local"})
    assert not is_local("embed")
    assert not is_local(settings={"ray.executor": "ray"})
    assert not is_local(settings={"ray.address": "127.0.0.1:1"})
    for name in ("RAY_ADDRESS", "PREFECT_API_URL"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "127.0.0.1:1")
            assert not is_local()
    with launch.PARENT_FLOW_CONTEXT.set(b"flow run"):
        assert not is_local()
    monkeypatch.setattr(local_executor, "MAX_DECODED_IMAGES", IMAGE_COUNT - 1)
    assert is_local() and not is_local("shard")


@pytest.mark.parametrize("fault", ["crash", pytest.param("hang", marks=pytest.mark.slow)])
def test_an_image_that_crashes_or_hangs_the_decoder_is_excluded(run_ingest, source, tmp_path, monkeypatch, fault):
    if fault == "crash":
        Image.new("RGB", (13, 13)).save(source / "3.jpg")
    else:
        (source / ".3.jpg.ingest.hold").touch()
    monkeypatch.setenv("PYTHONPATH", str(FAULTS_DIRECTORY), prepend=os.pathsep)
    monkeypatch.setattr("lexidet.pipeline.execution.worker_process.MAX_ATTEMPTS", 1)  # each starts a process
    children = set(psutil.Process().children())
    # With a holdout, planning decodes the images too, and must survive the crash.
    assert run_ingest({"ray.stall_seconds": 2, "ingest.holdout": 0.3}).stages["ingest"]["kept"] == IMAGE_COUNT - 1
    [excluded] = json.loads((tmp_path / "run/set-aside.json").read_text())["files"]
    assert excluded["name"] == "3.jpg" and "killed its worker in ingest" in excluded["reason"]
    assert set(psutil.Process().children()) <= children


@pytest.fixture
def inject_errors(monkeypatch):
    def inject(get_error):
        """Make each job raise `get_error(job, attempted_shards)` unless it is None. Return `attempted_shards`."""
        attempted_shards, run_job = [], JobRunner.run_job

        def run_job_or_raise(job_runner, step, settings, job, *arguments, **options):
            attempted_shards.append(job.shard_name)
            if error := get_error(job, attempted_shards):
                raise error
            run_job(job_runner, step, settings, job, *arguments, **options)

        monkeypatch.setattr(JobRunner, "run_job", run_job_or_raise)
        return attempted_shards

    return inject


@pytest.mark.parametrize("failure_count", [1, 2])
def test_a_shard_whose_images_all_fail_is_retried_once_after_the_others(
    run_ingest, executed_jobs, inject_errors, failure_count
):
    def fail_first_shard(job, attempted_shards):
        fails = job.shard_name == attempted_shards[0] and attempted_shards.count(job.shard_name) <= failure_count
        return AllImagesFailedError("every image raised") if fails else None

    attempted_shards = inject_errors(fail_first_shard)
    if failure_count == 1:
        assert run_ingest().stages["ingest"]["kept"] == IMAGE_COUNT
    else:
        with pytest.raises(lexidet.LexidetError, match="ingest: every image raised"):
            run_ingest()
    assert attempted_shards == ["00000", "00001", "00000"]


def test_no_image_is_excluded_if_most_of_them_raise(run_ingest, tmp_path, executed_jobs, inject_errors):
    def fail_every_image(job, attempted_shards):
        return ImagesFailedError({row["id"]: "ValueError: too thin" for row in read_rows(job.inputs["listing"][0])})

    inject_errors(fail_every_image)
    with pytest.raises(lexidet.LexidetError, match="4 of 4 images raised.*too thin"):
        run_ingest()
    assert not RunStore(tmp_path / "run").read_crash_reasons()


def test_an_exception_is_one_line_with_its_traceback_in_the_log(
    run_ingest, tmp_path, executed_jobs, inject_errors, capfd
):
    inject_errors(lambda job, attempted_shards: ZeroDivisionError("a bug"))
    with pytest.raises(lexidet.LexidetError, match="ingest: ZeroDivisionError: a bug"):
        run_ingest()
    assert "a bug" in JobGraph(RunStore(tmp_path / "run")).get_status()["ingest"]["error"]
    assert "Traceback" in (tmp_path / "run/log.txt").read_text() and not capfd.readouterr().err


def test_ctrl_c_keeps_finished_jobs_and_releases_the_locks(run_ingest, tmp_path, executed_jobs, inject_errors):
    attempted_shards = inject_errors(
        lambda job, attempted_shards: KeyboardInterrupt() if len(attempted_shards) == 2 else None
    )
    with pytest.raises(KeyboardInterrupt):
        run_ingest()
    assert JobGraph(RunStore(tmp_path / "run")).get_status()["ingest"]["state"] == "partial"
    assert run_ingest().stages["ingest"]["state"] == "done"
    assert attempted_shards == ["00000", "00001", "00001"]


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    import torch

    def create_ones(*size, original_ones=torch.ones, **options):
        if options.get("device") == "cuda":
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")
        return original_ones(*size, **options)

    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch, "ones", create_ones)


def test_an_unusable_gpu_stops_a_local_run_unless_the_cpu_is_chosen(
    run_ingest, tiny_model_settings, executed_jobs, unusable_gpu
):
    with pytest.raises(lexidet.LexidetError, match="propose: .*cannot use.*driver on your system is too old.*gpus=0"):
        run_ingest(tiny_model_settings, "propose")
    assert not executed_jobs
    assert run_ingest({**tiny_model_settings, "ray.gpus": 0}, "propose").stages["propose"]["kept"] == IMAGE_COUNT


def test_a_ray_actor_with_an_unusable_gpu_loads_no_model(unusable_gpu, monkeypatch):
    from lexidet.pipeline.execution.cluster import actor_pool
    from lexidet.pipeline.execution.resources import ResourceRequest
    from lexidet.pipeline.graph.steps import STEPS

    monkeypatch.setattr(actor_pool, "set_up_process", lambda resources: None)
    actor_pool.WorkerActor(ResourceRequest(1, 0)).load_step(STEPS[0], Settings())
    with pytest.raises(lexidet.LexidetError, match="driver on your system is too old"):
        actor_pool.WorkerActor(ResourceRequest(1, 0.5)).load_step(STEPS[0], Settings())


def test_a_full_tmpdir_is_a_clear_error(run_ingest, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0 if path == tmp_path else 10**12))
    with pytest.raises(lexidet.LexidetError, match=f"No space left in the temporary directory {tmp_path}.*TMPDIR"):
        run_ingest({"ray.executor": "ray"})
