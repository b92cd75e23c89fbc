"""Which jobs each change of the source or the settings makes stale."""

import json
import os
import shutil
import tarfile

import pytest
from PIL import Image

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.outputs.labels import iterate_labeled_images
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.records import read_rows


@pytest.fixture
def run_pipeline(tmp_path, photo_directory, tiny_model_settings, executed_jobs):
    def call(classes="cat,cup", source=photo_directory, out="run", until="shard", val=None, **settings):
        """Return the shards that ran, by step."""
        executed_jobs.clear()
        changes = {key.replace("__", "."): value for key, value in settings.items()}
        lexidet.run(
            source,
            tmp_path / out,
            classes,
            val,
            until=until,
            settings={**tiny_model_settings, "ingest.shard_size": 2, **changes},
        )
        return {step: [shard for name, shard in executed_jobs if name == step] for step, _ in executed_jobs}

    return call


@pytest.fixture
def load_job_graph(tmp_path):
    return lambda: JobGraph(RunStore(tmp_path / "run"))


def test_new_names_and_thresholds_rerun_no_model_on_an_image(run_pipeline):
    assert len(run_pipeline()["embed"]) == 3
    assert run_pipeline() == {}
    assert run_pipeline(label__threshold=0.9).keys() == {"label", "select", "shard", "index"}
    assert run_pipeline("cat,cup,dog").keys() == {"dictionary", "label", "select", "shard", "index"}


def test_reverting_settings_restores_their_files(run_pipeline, tmp_path):
    run_pipeline()
    original_tar = (tmp_path / "run/dataset/00000.tar").read_bytes()
    run_pipeline(label__threshold=1)
    assert (tmp_path / "run/dataset/00000.tar").read_bytes() != original_tar
    assert run_pipeline() == {}
    assert (tmp_path / "run/dataset/00000.tar").read_bytes() == original_tar


def test_new_images_make_new_shards(run_pipeline, photo_directory, sample_image_directory):
    run_pipeline()
    shutil.copy(sample_image_directory / "coins.png", photo_directory / "aaa.png")
    assert run_pipeline() == {
        **dict.fromkeys(["ingest", "propose", "embed", "label", "select", "shard"], ["00003"]),
        "index": ["run"],
    }


def test_touched_renamed_and_moved_images_rerun_no_model(run_pipeline, photo_directory, tmp_path):
    run_pipeline()
    os.utime(photo_directory / "astronaut.png", (1, 1))
    assert run_pipeline() == {}
    assert run_pipeline(source=shutil.copytree(photo_directory, tmp_path / "moved")) == {}
    (photo_directory / "astronaut.png").rename(photo_directory / "renamed.png")
    assert run_pipeline().keys() == {"ingest", "shard", "index"}


def test_removed_images_leave_the_data_set(run_pipeline, photo_directory, tmp_path):
    run_pipeline(ingest__shard_size=1)
    (photo_directory / "astronaut.png").unlink()
    lexidet.resume(tmp_path / "run", until="shard", allow_missing=True)
    tars = list((tmp_path / "run/dataset").rglob("*.tar"))
    assert len(tars) == 5 and not any(b"astronaut" in tar.read_bytes() for tar in tars)


def test_human_boxes_are_kept_and_correcting_one_reruns_no_model(
    run_pipeline, photo_directory, write_coco, load_job_graph
):
    write_coco(photo_directory / "boxes.json", photo_directory, {"chelsea.png": [("Cat", [1, 2, 30, 40])]})
    run_pipeline()
    write_coco(photo_directory / "boxes.json", photo_directory, {"chelsea.png": [("Cat", [5, 2, 30, 40])]})
    assert run_pipeline().keys().isdisjoint({"propose", "embed", "dictionary"})
    boxes = next(
        image["boxes"] for image in iterate_labeled_images(load_job_graph(), 0) if image["name"] == "chelsea.png"
    )
    assert [(box["xyxy"], box["origin"]) for box in boxes[boxes.name == "cat"].to_records()] == [
        ([5, 2, 35, 42], "human")
    ]
    assert "cup" in boxes.name  # the annotations do not cover cups


def test_the_trained_proposer_stays_pinned_until_its_stage_is_requested(
    run_pipeline, photo_directory, write_coco, load_job_graph
):
    options = {"train_rpn__enabled": True, "ingest__holdout": 0, "propose__min_objectness": 0, "train__min_boxes": 0}
    write_coco(photo_directory / "boxes.json", photo_directory, {"chelsea.png": [("cat", [1, 2, 300, 200])]})
    assert "rpn" in run_pipeline(**options)
    write_coco(photo_directory / "boxes.json", photo_directory, {"chelsea.png": [("cat", [9, 2, 300, 200])]})
    assert run_pipeline(**options).keys().isdisjoint({"rpn", "propose", "embed"})
    assert "pinned" in load_job_graph().get_status()["train-rpn"]["note"]
    assert run_pipeline(until="train-rpn", **options).keys() == {"rpn"}
    assert load_job_graph().get_status()["propose"]["state"] == "stale"


def test_captions_give_a_vocabulary_that_new_images_do_not_change(
    run_pipeline, photo_directory, write_coco, load_job_graph
):
    captions = {"chelsea.png": "Two cats, full of happiness.", "astronaut.png": "A woman with a cat"}
    write_coco(photo_directory / "texts.json", photo_directory, {}, captions)
    run_pipeline(None)
    assert load_job_graph().classes == ["cat", "person"]
    write_coco(photo_directory / "texts.json", photo_directory, {}, {**captions, "motorcycle_left.png": "a motorcycle"})
    assert "dictionary" not in run_pipeline(None)
    run_pipeline(None, until="dictionary")
    assert load_job_graph().classes == ["cat", "motorcycle", "person"]


def test_edits_of_the_concept_file_are_used_and_never_overwritten(run_pipeline, tmp_path, load_job_graph):
    run_pipeline()
    path = tmp_path / "run/concepts.yaml"
    path.write_text(edited := path.read_text() + "- name: rocket\n  look_alikes: tower\n")
    assert "dictionary" in run_pipeline()
    assert load_job_graph().classes == ["cat", "cup", "rocket"]
    with pytest.raises(lexidet.LexidetError, match="holds your edits"):
        run_pipeline("dog")
    assert run_pipeline(path) == {}
    assert path.read_text() == edited


def test_one_stage_alone_names_its_unfinished_dependency(run_pipeline, tmp_path, load_job_graph, executed_jobs):
    run_pipeline(until="propose")
    with pytest.raises(lexidet.LexidetError, match="label needs dictionary"):
        lexidet.resume(tmp_path / "run", "label")
    executed_jobs.clear()
    lexidet.resume(tmp_path / "run", "embed")
    assert {step for step, _ in executed_jobs} == {"embed"}
    assert [load_job_graph().get_status()[stage]["state"] for stage in ("embed", "label")] == ["done", "pending"]


def test_bad_files_are_excluded_and_every_file_is_accounted_for(
    run_pipeline, photo_directory, tmp_path, load_job_graph
):
    (photo_directory / "empty.jpg").touch()
    (photo_directory / "text.JPG").write_text("not an image")
    (photo_directory / "cut.png").write_bytes((photo_directory / "chelsea.png").read_bytes()[:9000])
    (photo_directory / "gone.jpg").symlink_to(tmp_path / "nowhere")
    (photo_directory / os.fsdecode(b"caf\xe9.jpg")).write_text("named in Latin-1")
    shutil.copy(photo_directory / "chelsea.png", photo_directory / "nested" / "chelsea.png")
    run_pipeline(until=None, ingest__shard_size=1)
    assert [load_job_graph().get_status()["ingest"][count] for count in ("kept", "dropped", "failed")] == [6, 1, 5]
    reasons = {
        path["name"]: path["reason"] for path in json.loads((tmp_path / "run/set-aside.json").read_text())["files"]
    }
    assert reasons["empty.jpg"] == "empty file" and "truncated" in reasons["cut.png"]
    assert reasons["nested/chelsea.png"] == "exact copy of chelsea.png"
    assert load_job_graph().get_status()["evaluate"]["state"] == "done"


def test_a_image_that_changes_in_mid_run_is_never_a_result(run_pipeline, photo_directory, load_job_graph):
    run_pipeline(until="ingest")
    job_graph = load_job_graph()
    (photo_directory / "chelsea.png").write_bytes(b"changed")
    with pytest.raises(lexidet.LexidetError, match="chelsea.png changed during the run"):
        for shard in job_graph.shards:
            job = job_graph.create_job(job_graph.steps["propose"], shard)
            list(map(job.load_image, job.read_rows("ingest")))


def test_validation_images_are_scored_and_never_trained_on(
    run_pipeline, photo_directory, write_coco, tmp_path, load_job_graph
):
    val = tmp_path / "val"
    val.mkdir()
    shutil.copy(photo_directory / "chelsea.png", val / "same image.png")
    ground_truth_path = write_coco(
        tmp_path / "instances_val.json", val, {"same image.png": [("cat", [0, 0, 400, 300])]}
    )
    run_pipeline(until=None, val=ground_truth_path)
    assert [load_job_graph().get_status()["train"][count] for count in ("kept", "dropped")] == [5, 1]
    report = json.loads((tmp_path / "run/report/report.json").read_text())
    assert (report["measure"], report["images"], report["boxes"]) == ("accuracy", 1, 1)
    assert report["results"].keys() == {"labels", "confident_labels", "detector"}
    with pytest.raises(lexidet.LexidetError, match="nothing to train on"):
        run_pipeline(source=val, out="other", until=None, val=ground_truth_path)


def test_rotated_images_are_stored_upright(run_pipeline, data, tmp_path, load_job_graph):
    run_pipeline(source=data / "exif", ingest__shard_size=8)
    assert {
        (row["width"], row["height"]) for row in read_rows(load_job_graph().get_result_path("ingest", "00000"))
    } == {(1200, 1800)}
    with tarfile.open(tmp_path / "run/dataset/00000.tar") as tar:
        stored = [tar.extractfile(member) for member in tar if member.name.endswith(".jpg")]
        assert {(image.size, image.getexif().get(274, 1)) for image in map(Image.open, stored)} == {((1200, 1800), 1)}


def test_the_image_filter_drops_with_a_reason(run_pipeline, photo_directory, write_coco, load_job_graph):
    write_coco(photo_directory / "texts.json", photo_directory, {}, {"chelsea.png": "a cat"})
    run_pipeline(select__min_image_score=1)
    assert [load_job_graph().get_status()[stage]["kept"] for stage in ("label", "select", "shard")] == [6, 5, 5]


def test_a_run_from_a_later_format_is_refused(run_pipeline, tmp_path, load_job_graph):
    run_pipeline(until="ingest")
    path = tmp_path / "run/lexidet-run.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99}))
    with pytest.raises(lexidet.LexidetError, match="format version 99"):
        load_job_graph()


def test_a_mostly_empty_annotation_file_is_taken_as_unfinished(
    run_pipeline, photo_directory, write_coco, load_job_graph
):
    def list_model_labeled_names():
        return {image["name"] for image in iterate_labeled_images(load_job_graph()) if "label" in image["boxes"].origin}

    write_coco(
        photo_directory / "boxes.json",
        photo_directory,
        {"chelsea.png": [("cat", [1, 2, 30, 40])], "astronaut.png": [], "motorcycle_left.png": []},
    )
    run_pipeline("cat")
    assert "astronaut.png" in list_model_labeled_names() and "chelsea.png" not in list_model_labeled_names()
    run_pipeline("cat", ingest__empty_images="negative")
    assert "astronaut.png" not in list_model_labeled_names()
