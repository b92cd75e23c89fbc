"""Dry runs, trials, recomputed shards, corrupt results and `clean`."""

import os
import shutil
import tarfile
from itertools import product

import pytest
from PIL import Image

import lexidet
from lexidet.cli.main import main
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.cleanup import clean_run
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.sources import tar_scans


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def run_pipeline(run_directory, photo_directory, tiny_model_settings, executed_jobs):
    def call(changes=None, classes="cat,cup", until="shard", **options):
        executed_jobs.clear()
        settings = {**tiny_model_settings, "ingest.shard_size": 2, **(changes or {})}
        return lexidet.run(photo_directory, run_directory, classes, until=until, settings=settings, **options)

    return call


@pytest.fixture
def run_command(monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def call(*arguments, code=0):
        assert main(list(map(str, arguments))) == code
        return "".join(capsys.readouterr())

    return call


def read_file_states(directory):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in directory.rglob("*") if path.is_file()}


def read_tars(run_directory):
    return {path: path.read_bytes() for path in (run_directory / "dataset").rglob("*.tar")}


def test_a_dry_run_explains_the_stale_jobs_and_changes_nothing(
    run_pipeline, run_directory, photo_directory, sample_image_directory, executed_jobs, run_command
):
    def list_reasons(*arguments, **options):
        before = read_file_states(run_directory)
        stages = run_pipeline(*arguments, dry_run=True, **options).forecast
        assert read_file_states(run_directory) == before and not executed_jobs
        return {stage: "; ".join(forecast["reasons"]) for stage, forecast in stages.items() if forecast["to_do"]}

    assert set(list_reasons().values()) == {"it has not run yet"} and not run_directory.exists()
    run_pipeline()
    assert list_reasons() == {}
    assert list_reasons({"label.threshold": 0.5}) == {
        "label": "label.threshold was 0.0 and is 0.5",
        "select": "it reads label, which has changed",
        "shard": "it reads select, which has changed",
    }
    assert list_reasons(classes="cat,dog")["dictionary"] == "the classes or vocabularies have changed"
    (photo_directory / "chelsea.png").rename(photo_directory / "cat.png")
    assert list_reasons().keys() == {"ingest", "shard"} and "names" in list_reasons()["ingest"]
    shutil.copy(sample_image_directory / "coins.png", photo_directory)
    (photo_directory / "astronaut.png").unlink()
    assert list_reasons(allow_missing=True)["propose"] == "new shards: 1; shards whose images have changed: 1"
    assert "2 of 4 to do: new shards" in run_command(
        "resume", run_directory, "--dry-run", "--stage", "embed", "--allow-missing"
    )

    expected = {
        stage: forecast["to_do"] for stage, forecast in run_pipeline(dry_run=True, allow_missing=True).forecast.items()
    }
    run_pipeline(allow_missing=True)
    steps = JobGraph(RunStore(run_directory)).steps
    assert expected == {stage: sum(steps[step].stage == stage for step, _ in executed_jobs) for stage in expected}


def test_a_trial_estimates_the_full_run_and_its_results_are_reused(
    run_pipeline, run_directory, photo_directory, sample_image_directory, executed_jobs, write_coco
):
    shutil.rmtree(photo_directory)
    photo_directory.mkdir()
    for index in range(24):
        Image.open(sample_image_directory / "astronaut.png").rotate(15 * index).resize((96, 96)).save(
            photo_directory / f"{index}.bmp"
        )
    write_coco(photo_directory / "texts.json", photo_directory, {}, {f"{index}.bmp": "a cat" for index in range(24)})
    trial = run_pipeline(classes=None, limit=6)
    assert trial.stages["embed"]["kept"] == 6 and "6 of 24" in trial.stages["ingest"]["note"]
    assert trial.estimate["embed"]["seconds"] == pytest.approx(4 * trial.stages["embed"]["seconds"], abs=0.01)
    assert lexidet.resume(run_directory, "label", {"label.threshold": 0.1}).stages["label"]["kept"] == 6

    full_run = run_pipeline(classes=None)
    assert full_run.stages["embed"]["kept"] == 24 and full_run.estimate is None
    assert sum(step == "embed" for step, _ in executed_jobs) == 9
    assert ("dictionary", "run") in executed_jobs  # mined again from every caption, and not pinned to the trial's
    written = RunStore(run_directory).compute_size((run_directory / "dataset").rglob("*.tar"))
    assert trial.estimate["shard"]["bytes"] == pytest.approx(2 * written, rel=0.3)
    assert (
        run_pipeline(classes=None, limit=6).stages["embed"]["kept"] == 24 and not executed_jobs
    )  # a limit never shrinks a run


def test_a_trial_scales_the_cache_budget_and_ends_at_the_requested_stage(
    photo_directory, run_directory, tiny_model_settings, executed_jobs
):
    """With all of the budget, its features would be cached where the whole source's are not, and it would seem fast."""
    trial = lexidet.run(
        photo_directory,
        run_directory,
        "cat",
        settings={**tiny_model_settings, "train.cache_gb": 4e-5, "train.min_boxes": 0},
        limit=3,
    )
    assert (
        0 < RunStore(run_directory).compute_size([run_directory / "cache/features"]) <= 2e4
        and trial.estimate["feature cache"]["bytes"] <= 4e4
    )
    stages = lexidet.resume(run_directory, until="label").stages
    assert (stages["label"]["kept"], stages["label"]["state"], stages["train"]["state"]) == (6, "done", "stale")


def test_mining_without_wordnet_is_reported(photo_directory, run_directory, executed_jobs, monkeypatch):
    monkeypatch.setattr("lexidet.pipeline.planning.planner.WORDNET_SEARCH_PATHS", ())
    (photo_directory / "chelsea.txt").write_text("A cat.")
    assert "WordNet is missing" in lexidet.run(photo_directory, run_directory, until="ingest").notes[-1]
    assert not lexidet.run(photo_directory, run_directory, "cat", until="ingest").notes


def test_one_stage_is_recomputed_for_some_shards_and_then_its_dependents(
    run_pipeline, run_directory, executed_jobs, run_command
):
    run_pipeline(until=None)
    before = read_tars(run_directory)
    executed_jobs.clear()
    lexidet.resume(run_directory, "embed", shards="0, 00002")
    assert executed_jobs == [("embed", "00000"), ("embed", "00002")]
    executed_jobs.clear()
    lexidet.resume(run_directory)
    downstream_jobs = [(step, shard) for step in ("label", "select", "shard") for shard in ("00000", "00002")]
    assert [job for job in executed_jobs if job[0] not in ("benchmark_latency", "evaluate")] == [
        *downstream_jobs,
        ("index", "run"),
    ]
    assert read_tars(run_directory) == before

    executed_jobs.clear()
    lexidet.resume(run_directory, "propose", {"propose.size": 96}, shards="1-1")
    lexidet.resume(run_directory, "embed", shards="1")
    assert executed_jobs == [("propose", "00001"), ("embed", "00001")]
    for arguments, message in [
        ("--stage embed --shards 0-1", "embed needs propose"),
        ("--stage embed --shards 7-9", "its shards are 00000 to 00002"),
        ("--stage embed --shards one", "numbers and ranges"),
        ("--stage train --shards 1", "whole run at once"),
        ("--shards 1", "needs --stage"),
        ("--limit 0", "1 or more"),
    ]:
        assert message in run_command("resume", run_directory, *arguments.split(), code=1)
    assert JobGraph(RunStore(run_directory)).get_result_path("embed", "00001").exists()


def corrupt_file(path):
    data = bytearray(path.read_bytes())
    middle = slice(len(data) // 4, len(data) // 2)
    data[middle] = data[middle][::-1]
    path.write_bytes(data)


def test_a_damaged_or_deleted_output_is_recomputed(run_pipeline, run_directory, executed_jobs):
    run_pipeline(until=None)
    job_graph, before = JobGraph(RunStore(run_directory)), read_tars(run_directory)
    embedded, tar = (
        job_graph.get_result_path("embed", "00001"),
        job_graph.get_result_path("shard", "00002").with_suffix("") / "00002.tar",
    )
    detector = job_graph.get_result_path("train").with_suffix("") / "detector.safetensors"
    corruptions = [os.unlink, lambda path: path.write_bytes(path.read_bytes()[:100]), corrupt_file]
    embed, shard = (embedded, ("embed", "00001")), (tar, ("shard", "00002"))
    for (path, job), corrupt in [*product([embed, shard], corruptions), ((detector, ("train", "run")), corrupt_file)]:
        corrupt(path)
        if corrupt is not corrupt_file:  # `status` reads no file in full
            assert job_graph.get_status()[job[0]]["state"] != "done"
        run_pipeline(until=None)
        assert executed_jobs == [job] and read_tars(run_directory) == before
    assert (run_directory / "detector" / detector.name).read_bytes() == detector.read_bytes()

    detector.unlink()
    (detector.parent / ".checkpoint.safetensors").write_bytes(b"damaged")
    (run_directory / "dataset/00000.tar").unlink()
    job_graph.store.get_listing_path(job_graph.shards["00000"]).unlink()
    job_graph.get_result_path("propose", "00000").unlink()
    run_pipeline(until=None)
    assert (
        executed_jobs == [("propose", "00000"), ("embed", "00000"), ("train", "run")]
        and read_tars(run_directory) == before
    )


def test_clean_removes_only_what_no_current_result_needs(run_pipeline, run_directory, executed_jobs, run_command):
    def list_result_paths(directory):
        return {path.relative_to(directory) for path in (directory / "stages").rglob("*") if "curves" not in path.parts}

    for size in (96, 128):
        changes = {"propose.size": size}
        run_pipeline(changes, until=None)
    (run_directory / "notes.txt").write_text("mine")
    before, all_paths = read_file_states(run_directory), list_result_paths(run_directory)
    assert "Would remove" in run_command("clean", run_directory, "--dry-run")
    assert read_file_states(run_directory).keys() >= before.keys()
    assert {"embed", "shard", "train", "cache/features"} <= clean_run(run_directory).keys()

    run_pipeline(changes, until=None)
    assert not executed_jobs and (run_directory / "notes.txt").exists() and list_result_paths(run_directory) < all_paths
    assert all(path.read_bytes() == data for path, (_, data) in before.items() if path.parent.name == "dataset")
    assert "Nothing to remove" in run_command("clean", run_directory)
    retained_paths = list_result_paths(run_directory)
    shutil.rmtree(run_directory / "stages")
    run_pipeline(changes, until=None)
    assert list_result_paths(run_directory) == retained_paths


def test_a_tar_is_scanned_again_only_if_it_changes(photo_directory, tmp_path, ingest, monkeypatch):
    def write_tar(*names):
        with tarfile.open(tmp_path / "photos.tar", "w") as tar:
            for name in names:
                tar.add(photo_directory / name, name)

    (photo_directory / "chelsea.txt").write_text("a cat")
    write_tar("chelsea.png", "chelsea.txt")
    assert ingest(tmp_path / "photos.tar", "cat")["photos.tar/chelsea.png"]["texts"] == ["a cat"]
    with monkeypatch.context() as patch:
        patch.delattr(tar_scans.tarfile, "open")
        assert ingest(tmp_path / "photos.tar", "cat")["photos.tar/chelsea.png"]["texts"] == ["a cat"]
    write_tar("astronaut.png", "chelsea.png")
    assert lexidet.resume(tmp_path / "ingested", until="ingest", allow_missing=True).stages["ingest"]["kept"] == 2
    assert len(list((tmp_path / "ingested/cache/tars").iterdir())) == 1
