"""A plan never shrinks or changes unasked, and nothing is scored on images that it was fitted to."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.planning.holdout import HELD_OUT, NEW, TRAINED_ON, select_holdout
from lexidet.pipeline.planning.perceptual_hash import HASH_LENGTH, PerceptualHashIndex
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.records import read_rows
from lexidet.stages.labelling.embed import EmbedStep
from lexidet.stages.labelling.ground import GroundStep
from lexidet.stages.labelling.propose import ProposeStep


def write_images(directory, seeds):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        pixels = np.random.default_rng(seed).integers(0, 256, (8, 10, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((100, 80), Image.Resampling.BICUBIC).save(directory / f"{seed}.jpg")
    return directory


@pytest.fixture
def source(tmp_path):
    return write_images(tmp_path / "source", range(8))


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start_run(source, run_directory, tiny_model_settings, executed_jobs):
    def call(until="ingest", val=None, **overrides):
        settings = {**tiny_model_settings, "ingest.shard_size": 4, "ingest.holdout": 0.25}
        settings |= {key.replace("__", "."): value for key, value in overrides.items()}
        result = lexidet.run(source, run_directory, "cat,cup", val, until=until, settings=settings)
        executed_jobs.clear()
        return result

    return call


@pytest.fixture
def model_calls(monkeypatch):
    """The (stage class, image name) pairs that reach a model stage."""
    calls = []
    for stage in (ProposeStep, EmbedStep, GroundStep):

        def run(self, job, original=stage.run):
            calls.extend((type(self).__name__, row["name"]) for row in job.read_rows("ingest"))
            return original(self, job)

        monkeypatch.setattr(stage, "run", run)
    return calls


def read_assignments(run_directory):
    work = JobGraph(RunStore(run_directory))
    listings = {shard.name: read_rows(work.store.get_listing_path(shard)) for shard in work.list_shards("source")}
    return {row["name"]: (shard, row["split"]) for shard, rows in listings.items() for row in rows}


def list_held_out(run_directory):
    return {name for name, (_, split) in read_assignments(run_directory).items() if split != "train"}


def test_missing_files_stop_the_command_and_keep_their_assignments(
    start_run, source, run_directory, tmp_path, executed_jobs
):
    disk = write_images(tmp_path / "disk", range(8, 16))
    (source / "linked").symlink_to(disk)
    start_run()
    expected, plan = read_assignments(run_directory), (run_directory / "lexidet-run.json").read_bytes()
    assert any(name.startswith("linked") for name in list_held_out(run_directory))
    disk.rename(tmp_path / "unmounted")
    for dry_run in (True, False):
        with pytest.raises(lexidet.LexidetError, match=r"8 of the run's images are missing.*linked/.*--allow-missing"):
            lexidet.resume(run_directory, until="ingest", dry_run=dry_run)
    assert (run_directory / "lexidet-run.json").read_bytes() == plan and not executed_jobs

    lexidet.resume(run_directory, until="ingest", allow_missing=True)
    assert read_assignments(run_directory) == {key: value for key, value in expected.items() if "linked" not in key}
    shutil.rmtree(run_directory / "cache")
    (tmp_path / "unmounted").rename(disk)
    lexidet.resume(run_directory, until="ingest")
    assert read_assignments(run_directory) == expected


def test_a_missing_annotation_file_stops_the_command(start_run, source, run_directory, write_coco):
    annotations = write_coco(source / "boxes.json", source, {"0.jpg": [("cat", [1, 2, 30, 40])]})
    start_run()
    annotations.unlink()
    with pytest.raises(lexidet.LexidetError, match=r"lost all their boxes.*'0.jpg'"):
        lexidet.resume(run_directory, until="ingest")
    assert lexidet.resume(run_directory, until="ingest", allow_missing=True).stages["ingest"]["kept"] == 8


def test_changing_one_image_runs_no_model_on_the_others(start_run, source, run_directory, model_calls, write_coco):
    boxes = {f"{seed}.jpg": [("cat", [1, 2, 60, 50])] for seed in range(2, 8)}
    write_coco(source / "boxes.json", source, boxes)
    start_run("select", ground__enabled=True)
    expected = read_assignments(run_directory)
    assert len(model_calls) == 3 * 8
    model_calls.clear()

    (source / "0.jpg").unlink()
    lexidet.resume(run_directory, until="select", allow_missing=True)
    assert model_calls == []
    (write_images(source.parent / "edited", [99]) / "99.jpg").replace(source / "1.jpg")
    lexidet.resume(run_directory, until="select")
    assert model_calls == [("ProposeStep", "1.jpg"), ("EmbedStep", "1.jpg"), ("GroundStep", "1.jpg")]
    assert read_assignments(run_directory) == {key: value for key, value in expected.items() if key != "0.jpg"}

    def read_vectors():
        work = JobGraph(RunStore(run_directory))
        return [row["box_vectors"] for shard in work.shards for row in read_rows(work.get_result_path("embed", shard))]

    reused = read_vectors()
    lexidet.resume(run_directory, "embed", shards="0-1")
    assert len(model_calls) == 3 + 7
    np.testing.assert_allclose(np.concatenate(reused), np.concatenate(read_vectors()), atol=2e-3)


def test_renaming_and_moving_reruns_no_model_or_training(
    source, run_directory, tiny_model_settings, tmp_path, executed_jobs
):
    models = {
        key: shutil.copytree(tiny_model_settings[key], tmp_path / key) for key in ("propose.model", "train.model")
    }
    settings = {**tiny_model_settings, "ground.enabled": True, **{key: str(path) for key, path in models.items()}}
    lexidet.run(source, run_directory, "cat,cup", settings=settings)
    write_images(source, [20])
    lexidet.resume(run_directory)
    executed_jobs.clear()

    (models["propose.model"] / "NOTES.md").write_text("notes")
    (models["train.model"] / "results.json").write_text("{}")
    lexidet.resume(run_directory)
    moved = {key: str(shutil.copytree(path, f"{path}-2", copy_function=shutil.copy)) for key, path in models.items()}
    lexidet.resume(run_directory, settings=moved)
    source = source.rename(tmp_path / "moved")
    lexidet.run(source, run_directory)
    assert executed_jobs == []
    (source / "0.jpg").rename(source / "renamed.jpg")
    lexidet.resume(run_directory)
    assert [step for step, _ in executed_jobs] == ["ingest", "shard", "index"]
    assert "renamed.jpg" in {row["name"] for row in read_rows(run_directory / "dataset/index.parquet")}

    with open(f"{moved['propose.model']}/config.json", "a") as file:
        file.write("\n")
    assert lexidet.resume(run_directory, dry_run=True).forecast["propose"]["to_do"] == 3


@pytest.mark.parametrize("change", ["holdout", "val"])
def test_holding_out_a_training_image_refits_the_grounder(start_run, source, run_directory, tmp_path, change):
    start_run("ground", ground__enabled=True)
    if change == "holdout":
        result = start_run("ground", ground__enabled=True, ingest__holdout=0.5)
    else:
        name = min(read_assignments(run_directory).keys() - list_held_out(run_directory))
        (tmp_path / "val").mkdir()
        shutil.copy(source / name, tmp_path / "val")
        result = start_run("ground", tmp_path / "val", ground__enabled=True)
    work = JobGraph(RunStore(run_directory))
    rows = [row for shard in work.shards for row in read_rows(work.get_result_path("ingest", shard))]
    scored_ids = {row["id"] for row in rows if row["split"] == "val"}
    fitted_ids = {row["id"] for row in read_rows(work.get_result_path("grounder"))}
    assert scored_ids and fitted_ids and scored_ids.isdisjoint(fitted_ids)
    assert any("refitted" in note for note in result.notes)


def test_a_later_run_is_never_scored_on_its_detectors_training_images(
    start_run, source, run_directory, tiny_model_settings, tmp_path
):
    start_run("train")
    write_images(source, range(8, 12))
    settings = {**tiny_model_settings, "train.start_from": str(run_directory), "ingest.holdout": 0.5}
    lexidet.run(source, tmp_path / "tuned", "cat,cup", until="ingest", settings=settings)
    trained_on = read_assignments(run_directory).keys() - list_held_out(run_directory)
    assert (
        list_held_out(run_directory)
        < list_held_out(tmp_path / "tuned")
        <= read_assignments(tmp_path / "tuned").keys() - trained_on
    )
    with pytest.raises(lexidet.LexidetError, match="are training images of"):
        lexidet.run(source, tmp_path / "leaky", "cat,cup", source / min(trained_on), settings=settings)


def test_the_test_split_is_scored_separately_and_only_on_request(start_run, source, run_directory, write_coco):
    for split, seeds in (("valid", [10, 11]), ("test", [12, 13, 14])):
        boxes = {f"{seed}.jpg": [("cat", [1, 2, 60, 50])] for seed in seeds}
        write_coco(source / split / "boxes.json", write_images(source / split, seeds), boxes)
    report = start_run("evaluate", train__enabled=False).report
    assert (report["split"], report["images"]) == ("val", 2)
    report = lexidet.resume(run_directory, settings={"evaluate.split": "test"}).report
    assert (report["split"], report["images"]) == ("test", 3)
    assert json.loads((run_directory / "report/report.json").read_text()) == report


@pytest.mark.parametrize("is_in_source", [True, False])
def test_a_near_copy_of_a_validation_image_is_not_trained_on(
    start_run, source, run_directory, write_coco, is_in_source
):
    directory = write_images((source if is_in_source else source.parent) / "valid", [10])
    annotations = write_coco(directory / "boxes.json", directory, {"10.jpg": [("cat", [1, 2, 60, 50])]})
    Image.open(directory / "10.jpg").resize((75, 60)).save(source / "copy.jpg", quality=40)
    result = start_run("shard", None if is_in_source else annotations)
    index = read_rows(run_directory / "dataset/index.parquet")
    assert {row["name"] for row in index if row["split"] == "train"} == {f"{seed}.jpg" for seed in range(8)}
    assert any(note.startswith("Near copies") and note.endswith(": 1") for note in result.notes)


def test_planning_lists_annotation_names_that_match_no_class(source, run_directory, write_coco, tmp_path):
    val = write_images(tmp_path / "val", [10])
    write_coco(val / "boxes.json", val, {"10.jpg": [("black-pawn", [1, 2, 30, 40]), ("rook", [5, 5, 9, 9])]})
    (note,) = lexidet.run(source, run_directory, "black pawn", val, dry_run=True).notes
    assert "--val" in note and "'rook'" in note and "pawn" not in note


@given(
    st.lists(st.tuples(st.sampled_from([HELD_OUT, NEW, TRAINED_ON]), st.integers(0, 9)), min_size=2, max_size=40),
    st.integers(0, 20),
    st.booleans(),
)
def test_only_new_images_are_assigned_a_split(images, count, by_directory):
    states, groups = np.array(images).T
    vectors = np.random.default_rng(0).integers(-127, 128, (40, HASH_LENGTH), dtype=np.int8)
    hashes = PerceptualHashIndex(vectors[: len(groups)] if by_directory else vectors[groups])
    held_out = select_holdout(count, states, hashes, groups if by_directory else None, keep_splits=True)
    assert held_out[states == HELD_OUT].all() and not held_out[states == TRAINED_ON].any()
    for group in set(groups[states == NEW]):
        assert len(set(held_out[(groups == group) & (states == NEW)])) == 1
    assert held_out[np.isin(groups, groups[states == HELD_OUT]) & (states == NEW)].all()
