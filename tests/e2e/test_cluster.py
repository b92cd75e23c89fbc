"""Deployments, several Ray nodes and faults, on one real Prefect server and one real Ray cluster."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from PIL import Image

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore

from ..support.chat_server import ChatServer
from ..support.services import (
    BIN_DIRECTORY,
    FAULTS_DIRECTORY,
    build_wheel,
    find_free_port,
    run_prefect_server,
    run_ray_cluster,
    run_service,
    serve_in_thread,
    wait_until,
    write_crops,
)

IMAGE_COUNT = 8


@pytest.fixture(scope="module")
def prefect(tmp_path_factory):
    with run_prefect_server(tmp_path_factory.mktemp("prefect")) as server:
        yield server


@pytest.fixture(scope="module")
def cluster():
    with run_ray_cluster() as cluster:
        cluster.add_worker_node()
        yield cluster


@pytest.fixture
def environment(prefect, cluster):
    return {**prefect.environment, **cluster.environment}


@pytest.fixture
def source(tmp_path, sample_image_directory):
    return write_crops(tmp_path / "source", sample_image_directory, IMAGE_COUNT)


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start_run(source, run_directory, build_command, environment):
    @contextmanager
    def start_command(until, settings=None, exit_code=0, **variables):
        """Yield a running `lexidet run` process. After the block, its `stderr_text` holds its standard error."""
        settings = {"ingest.shard_size": 2, "ingest.holdout": 0, **(settings or {})}
        arguments = "run", source, "--classes", "cat", "--out", run_directory, "--until", until
        variables = {**os.environ, **environment, "RAY_AUTH_MODE": "", **variables}
        variables = {name: value for name, value in variables.items() if value}
        command = build_command(*arguments, settings=settings)
        with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield process
                process.stderr_text = process.communicate(timeout=600)[1]
            finally:
                process.kill()
        assert process.returncode == exit_code and "Traceback" not in process.stderr_text, process.stderr_text

    return start_command


def block_workers(source, stage):
    for path in source.glob("*.jpg"):
        path.with_name(f".{path.name}.{stage}.hold").touch()


def release_workers(source):
    for path in source.glob(".*.hold"):
        path.unlink()


def wait_for_blocked_worker(source, process, seen_pids):
    """Return a worker that is blocked in the middle of a job and is not in `seen_pids`, to which it is added."""

    def list_new_pids():
        assert process.poll() is None, process.stderr.read()
        return {int(path.name.removeprefix(".held-")) for path in source.glob(".held-*")} - seen_pids

    seen_pids.add(pid := min(wait_until(list_new_pids)))
    return psutil.Process(pid)


def list_kept_names(run_directory, step_name):
    job_graph = JobGraph(RunStore(run_directory))
    names_by_id = {row["id"]: row["name"] for shard in job_graph.shards for row in job_graph.read_rows("ingest", shard)}
    shards = job_graph.fingerprints[step_name]
    return sorted(names_by_id[row["id"]] for shard in shards for row in job_graph.read_rows(step_name, shard))


def list_image_names(source):
    return sorted(path.name for path in source.glob("*.jpg"))


def test_a_stage_uses_a_new_node_and_survives_the_loss_of_a_worker_and_a_node(
    start_run, source, run_directory, cluster, prefect
):
    block_workers(source, "ingest")
    with start_run("ingest") as process:
        first_worker = wait_for_blocked_worker(source, process, seen_pids := set())
        node = cluster.add_worker_node()
        second_worker = wait_for_blocked_worker(source, process, seen_pids)
        assert first_worker.ppid() != second_worker.ppid()
        first_worker.kill()
        wait_for_blocked_worker(source, process, seen_pids)
        cluster.remove_node(node, allow_graceful=False)
        release_workers(source)
    assert list_kept_names(run_directory, "ingest") == list_image_names(source)
    states = {flow_run["flow"]: flow_run["state_type"] for flow_run in prefect.list_flow_runs(run_directory)}
    assert states == {"lexidet": "COMPLETED", "lexidet-ingest": "COMPLETED"}


@pytest.mark.slow  # test_local_executor.py covers the exclusion logic, which both executors share
@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_an_image_that_crashes_its_decoder_or_hangs_is_excluded(start_run, source, run_directory, fault):
    """The crash occurs in planning too, which decodes images to find near duplicates."""
    if fault == "crash":
        Image.new("RGB", (13, 13)).save(source / "3.jpg")
    else:
        (source / ".3.jpg.ingest.hold").touch()
    python_path = os.pathsep.join(filter(None, [str(FAULTS_DIRECTORY), os.environ.get("PYTHONPATH")]))
    timeout_settings = {"ray.stall_seconds": 2} if fault == "hang" else {}
    with start_run("ingest", {"ingest.holdout": 0.3, **timeout_settings}, PYTHONPATH=python_path):
        pass
    assert list_kept_names(run_directory, "ingest") == [name for name in list_image_names(source) if name != "3.jpg"]
    [excluded] = json.loads((run_directory / "set-aside.json").read_text())["files"]
    assert excluded["name"] == "3.jpg" and "killed its worker in ingest" in excluded["reason"]


def test_stages_overlap_and_resume_recovers_from_a_lost_caption_server_and_a_changed_image(
    start_run, source, run_directory, tiny_model_settings, cluster, executed_jobs
):
    """`propose` is blocked in its first shard while `caption` starts and loses its server."""
    block_workers(source, "propose")
    with serve_in_thread(ChatServer()) as server:
        captions = {"enabled": True, "model": "seer", "servers": server.url, "retries": 0, "similarity": False}
        settings = {**tiny_model_settings, **{f"caption.{key}": value for key, value in captions.items()}}
        server.script = lambda *_: None if any(source.glob(".held-*")) and len(server.requests) < 3 else "drop"
        server.probe = lambda: "A" if not server.requests else "drop"
        with start_run("shard", settings, exit_code=1) as process:
            wait_for_blocked_worker(source, process, set())
            wait_until((run_directory / "stages/caption/failure.json").exists)
            Image.new("RGB", (64, 64), "red").save(source / "5.jpg")
            release_workers(source)
        stages = JobGraph(RunStore(run_directory)).get_status()
        assert "caption: " in process.stderr_text and server.url in process.stderr_text
        assert "5.jpg changed during the run" in stages["propose"]["error"]
        assert (stages["caption"]["state"], stages["dictionary"]["state"]) == ("failed", "done")

        server.script, server.probe = lambda *_: None, lambda: "A"
        lexidet.run(source, run_directory, "cat", until="shard", settings={**settings, "ingest.holdout": 0})
    for step_name in ("postprocess_captions", "shard"):
        assert list_kept_names(run_directory, step_name) == list_image_names(source)


def test_a_wrong_token_is_a_clear_error(start_run):
    with start_run("ingest", exit_code=1, RAY_AUTH_TOKEN="wrong") as process:
        pass
    assert "rejected the authentication token" in process.stderr_text


def test_a_wrong_address_is_a_clear_error(start_run):
    address = f"127.0.0.1:{find_free_port()}"
    with start_run("ingest", {"ray.address": address}, exit_code=1) as process:
        pass
    assert f"cannot connect to Ray at {address}" in process.stderr_text


def test_an_unschedulable_step_is_a_clear_error(start_run):
    with start_run("ingest", {"ray.cpus.ingest": 64, "ray.patience_seconds": 1}, exit_code=1) as process:
        pass
    assert "cannot schedule step `ingest`: `ray.cpus.ingest=64` exceeds the largest node" in process.stderr_text


@pytest.fixture(scope="module")
def wheel_directory(tmp_path_factory):
    """Return a directory in which the built wheel is installed."""
    directory, checkout = tmp_path_factory.mktemp("wheel"), Path(__file__).parents[2]
    shutil.copytree(checkout, directory / "lexidet", ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"))
    shutil.unpack_archive(build_wheel(directory / "lexidet", directory), directory / "installed", "zip")
    return directory / "installed"


@pytest.fixture
def run_deployment(environment):
    def run(name, run_directory, exit_code=0):
        command = [BIN_DIRECTORY / "prefect", "deployment", "run", name, "-p", f"run={run_directory}"]
        command += ["--watch", "--watch-interval", "1"]
        result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == exit_code, result.stdout + result.stderr

    return run


@pytest.mark.slow
def test_deployments_run_their_stage_from_a_wheel(
    source, run_directory, tiny_model_settings, executed_jobs, wheel_directory, prefect, environment, run_deployment
):
    with (
        run_service(
            [BIN_DIRECTORY / "lexidet", "serve"],
            cwd=run_directory.parent,
            PYTHONPATH=str(wheel_directory),
            **environment,
        ),
        serve_in_thread(ChatServer()) as server,
    ):
        settings = {"caption.model": "seer", "caption.servers": server.url, "caption.similarity": False}
        lexidet.run(
            source,
            run_directory,
            "cat",
            until="ingest",
            settings={**tiny_model_settings, "caption.enabled": True, **settings},
        )
        registered = wait_until(lambda: len(deployments := prefect.list_objects("deployments")) == 14 and deployments)
        assert all(entry["entrypoint"].startswith("lexidet.flows.deployments.") for entry in registered)
        run_deployment("lexidet-caption/default", run_directory)
        run_deployment("lexidet-embed/default", run_directory, exit_code=1)
    caption, embed = prefect.list_flow_runs(run_directory)
    assert list_kept_names(run_directory, "postprocess_captions") == list_image_names(source)
    assert JobGraph(RunStore(run_directory)).get_status()["propose"]["state"] == "pending"
    assert "run propose first" in embed["state"]["message"]
    artifact_filter = {"flow_run_id": {"any_": [caption["id"]]}}
    artifacts = {
        artifact["key"]: artifact["data"] for artifact in prefect.list_objects("artifacts", artifacts=artifact_filter)
    }
    assert artifacts["caption-progress"] == 100
    assert json.loads(artifacts["caption-statistics"])[0]["kept"] == IMAGE_COUNT


@pytest.mark.slow
def test_a_work_pool_runs_the_whole_graph_and_trains_on_two_nodes_of_which_one_is_lost(
    source, run_directory, tiny_model_settings, executed_jobs, wheel_directory, cluster, prefect, environment, run_cli
):
    settings = {**tiny_model_settings, "train.workers": 2, "train.steps": 150, "train.checkpoint_seconds": 0}
    lexidet.run(source, run_directory, "cat", until="ingest", settings=settings)
    node = cluster.add_worker_node()
    worker_command = [BIN_DIRECTORY / "prefect", "worker", "start", "--pool", "nodes", "--type", "process"]
    with run_service(worker_command, PYTHONPATH=str(wheel_directory), PREFECT_WORKER_QUERY_SECONDS="1", **environment):
        wait_until(lambda: prefect.list_objects("work_pools"))
        run_cli("serve", "--work-pool", "nodes", env=environment)
        command = [
            BIN_DIRECTORY / "prefect",
            "deployment",
            "run",
            "lexidet/default",
            "-p",
            f"run={run_directory}",
            "--watch",
        ]
        with run_service(command, **environment) as watcher:
            wait_until(
                lambda: any(run_directory.glob("stages/train/*/.checkpoint*")) or watcher.poll() is not None, 900
            )
            cluster.remove_node(node, allow_graceful=False)
            node = cluster.add_worker_node()
            assert watcher.wait(900) == 0
    cluster.remove_node(node)
    assert {stage["state"] for stage in JobGraph(RunStore(run_directory)).get_status().values()} == {"done"}
    assert {flow_run["flow"] for flow_run in prefect.list_flow_runs(run_directory)} > {
        "lexidet",
        "lexidet-train",
        "lexidet-evaluate",
    }
    events = map(json.loads, (run_directory / "progress.jsonl").read_text().splitlines())
    initial_step, resumed_step = (event["advance"] for event in events if event.get("total") == 150)
    assert initial_step == 0 < resumed_step


@pytest.mark.slow
def test_an_image_that_crashes_a_model_is_excluded_but_not_if_every_image_does(
    start_run, source, run_directory, tiny_model_settings
):
    for path in source.glob("*.jpg"):
        path.with_name(f".{path.name}.ingest.crash").touch()
    with start_run("ingest", {"ingest.shard_size": 4}, exit_code=1) as process:
        pass
    assert "a worker died" in process.stderr_text and not RunStore(run_directory).read_crash_reasons()
    for path in source.glob(".*.crash"):
        path.unlink()
    (source / ".3.jpg.embed.crash").touch()
    with start_run("label", tiny_model_settings | {"ray.actors.embed": 1}):  # so that `embed` opens the images itself
        pass
    assert list_kept_names(run_directory, "label") == [name for name in list_image_names(source) if name != "3.jpg"]


@pytest.mark.slow
def test_a_lost_prefect_server_is_a_clear_error_and_loses_no_job(
    start_run, source, run_directory, tmp_path, executed_jobs
):
    block_workers(source, "ingest")
    # Fewer retries keep this short, but some must remain: a live server returns 503 while SQLite is locked.
    with (
        run_prefect_server(tmp_path / "prefect") as server,  # not the module's, since this test kills it
        start_run("ingest", exit_code=1, PREFECT_CLIENT_MAX_RETRIES="2", **server.environment) as process,
    ):
        wait_for_blocked_worker(source, process, set())
        server.process.kill()
        release_workers(source)
    assert "Prefect at PREFECT_API_URL stopped responding" in process.stderr_text
    lexidet.resume(run_directory, "ingest")
    assert not executed_jobs and list_kept_names(run_directory, "ingest") == list_image_names(source)
