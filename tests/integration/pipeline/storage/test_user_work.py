"""Corrections, saved settings, edited files and finished detectors are never lost or left out."""

import json
import shutil

import pytest
from PIL import Image, PngImagePlugin

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.outputs.review_loop import export_for_review, import_corrections
from lexidet.pipeline.storage.cleanup import clean_run
from lexidet.pipeline.storage.run_store import RunStore

DRAWN_BOX = [5, 6, 30, 40]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, tiny_model_settings, use_local_executor, sample_image_directory):
    directory = tmp_path_factory.mktemp("finished")
    (directory / "source").mkdir()
    for name in ("astronaut.png", "camera.png", "chelsea.png", "coffee.png"):
        Image.open(sample_image_directory / name).resize((100, 80)).save(directory / "source" / name)
    with use_local_executor():
        lexidet.run(directory / "source", directory / "run", "cat,cup", settings=tiny_model_settings)
    return directory


@pytest.fixture
def run_directory(finished_run, tmp_path, executed_jobs):
    """A copy of the finished run, with its own copy of the source."""
    shutil.copytree(finished_run, tmp_path, dirs_exist_ok=True, copy_function=shutil.copy)
    lexidet.run(tmp_path / "source", tmp_path / "run")
    assert executed_jobs == []
    return tmp_path / "run"


def correct_one_image(run_directory):
    """Draw one box in a review batch and import it. Returns the image's name."""
    export_for_review(run_directory, batch := run_directory.parent / "batch", 1)
    image = {"id": 1, "file_name": next((batch / "images").iterdir()).name, "width": 100, "height": 80}
    annotation = {"id": 1, "image_id": 1, "category_id": 1, "bbox": DRAWN_BOX}
    export = {"images": [image], "annotations": [annotation], "categories": [{"id": 1, "name": "cat"}]}
    (path := run_directory.parent / "corrected.json").write_text(json.dumps(export))
    (correction,) = json.loads(import_corrections(run_directory, path).file.read_text())["images"].values()
    return correction["name"]


def export_human_boxes(run_directory):
    lexidet.export(run_directory, "coco", path := run_directory.parent / "labels.json")
    return [box["bbox"] for box in json.loads(path.read_text())["annotations"] if box["origin"] == "human"]


def test_an_export_never_omits_corrections(run_directory):
    correct_one_image(run_directory)
    assert JobGraph(RunStore(run_directory)).get_status()["ingest"]["state"] == "stale"
    with pytest.raises(lexidet.LexidetError, match="corrections .* have changed"):
        export_human_boxes(run_directory)
    lexidet.resume(run_directory, until="select")
    assert export_human_boxes(run_directory) == [DRAWN_BOX]


def test_a_second_round_takes_the_corrections_along(run_directory, tiny_model_settings, tmp_path):
    correct_one_image(run_directory)
    settings = {**tiny_model_settings, "ground.enabled": True, "ground.model": str(run_directory)}
    lexidet.run(tmp_path / "source", tmp_path / "round-2", "cat,cup", until="select", settings=settings)
    shutil.rmtree(run_directory / "corrections")
    assert export_human_boxes(tmp_path / "round-2") == [DRAWN_BOX]


@pytest.mark.parametrize("has_pixel_hash", [True, False])
def test_a_correction_follows_its_pixels_through_metadata_edits(run_directory, tmp_path, has_pixel_hash):
    path = tmp_path / "source" / correct_one_image(run_directory)
    if not has_pixel_hash:  # as the first release stored it
        (file,) = (run_directory / "corrections").iterdir()
        file.write_text(file.read_text().replace("pixel_hash", "unknown"))
    for author in ("first", "second"):
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text("Author", author)
        Image.open(path).copy().save(path, pnginfo=metadata)
        assert not lexidet.resume(run_directory, until="shard").notes
        assert export_human_boxes(run_directory) == [DRAWN_BOX]
    Image.open(path).rotate(180).save(path)
    (note,) = lexidet.resume(run_directory, until="select").notes
    assert "match no image" in note and path.name in note and export_human_boxes(run_directory) == []


def test_clean_keeps_results_that_have_no_finished_replacement(run_directory, tiny_model_settings, executed_jobs):
    lexidet.resume(run_directory, settings={"propose.size": 96}, until="propose")
    clean_run(run_directory)
    lexidet.resume(
        run_directory, settings={"propose.size": tiny_model_settings["propose.size"], "train.enabled": False}
    )
    clean_run(run_directory)
    executed_jobs.clear()
    lexidet.resume(run_directory, settings={"train.enabled": True})
    assert [step for step, _ in executed_jobs] == ["evaluate"]  # which was finished without the detector


def test_a_repeated_run_keeps_what_was_saved_and_lists_changes(run_directory, tmp_path, sample_image_directory):
    def run(**options):
        changes = lexidet.run(tmp_path / "source", run_directory, until="ingest", **options).changes
        return RunStore(run_directory).load_plan().request, changes

    run(val=sample_image_directory / "coins.png", settings={"label.threshold": 0.2, "propose.mirror": False})
    request, changes = run()
    assert (request.class_names, request.val.name, request.settings.label.threshold) == (
        ["cat", "cup"],
        "coins.png",
        0.2,
    )
    assert changes == []
    assert run(settings={"label.threshold": 0.3})[1] == ["Changed label.threshold from 0.2 to 0.3"]

    (recipe := tmp_path / "recipe.yaml").write_text("label: {threshold: 0.9, nms_iou: 0.25}")
    changes = lexidet.resume(run_directory, until="ingest", recipe=recipe).changes
    assert changes[0].startswith("Changed label.nms_iou") and changes[1].startswith(
        "Kept the saved label.threshold=0.3"
    )
    assert run(recipe="default")[0].settings == request.settings.apply_overrides({"label.threshold": 0.3})
    request, changes = run(classes="dog", reset=True)
    assert request.val is None and request.settings.label.threshold is None
    assert any(line.startswith("Changed --val") for line in changes)


def test_retraining_keeps_the_finished_detector(run_directory):
    original = (run_directory / "detector/detector.safetensors").read_bytes()
    (note,) = lexidet.resume(run_directory, settings={"train.steps": 3}, until="train").notes
    clean_run(run_directory)
    (archive,) = (run_directory / "previous-detectors").iterdir()
    assert str(archive) in note and lexidet.Detector.load(archive).classes == ["cat", "cup"]
    assert (archive / "detector.safetensors").read_bytes() == original
    assert (run_directory / "detector/detector.safetensors").read_bytes() != original


def test_only_unchanged_published_files_are_replaced(run_directory, executed_jobs):
    added = ["dataset/backup.tar", "dataset/00007.tar", "dataset/00000.old.tar", "detector/model.safetensors"]
    edited = ["dataset/DATACARD.md", "dataset/00000.tar", "report/report.md", "samples.jpg"]
    for name in (*added, *edited):
        with open(run_directory / name, "ab") as file:
            file.write(b"user's edit")
    expected = {name: (run_directory / name).read_bytes() for name in (*added, *edited)}
    assert not lexidet.resume(run_directory).notes and executed_jobs == []  # so no stored result was damaged

    notes = lexidet.resume(run_directory, settings={"label.nms_iou": 0.01}).notes
    assert {name: (run_directory / name).read_bytes() for name in expected} == expected
    current = run_directory / "dataset/00000.tar.new"
    assert any(str(current) in note for note in notes)
    tar = current.read_bytes()
    (run_directory / "dataset/00000.tar").unlink()
    lexidet.resume(run_directory)
    assert (run_directory / "dataset/00000.tar").read_bytes() == tar and not current.exists()
