"""Verdicts and mistakes, from Python and from the command, on tiny random models."""

import json
from dataclasses import replace

import pytest
from PIL import Image, PngImagePlugin

import lexidet
from lexidet.cli.main import main
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.outputs.labels import iterate_labeled_images
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.stages import ingest
from lexidet.stages.labelling.fused.learning import cross_validation


@pytest.fixture
def run_directory(fused_settings, executed_jobs, photo_directory, tmp_path):
    settings = fused_settings | {"ingest.shard_size": 2}
    lexidet.run(photo_directory, tmp_path / "run", "cat,cup", until="select", settings=settings, quiet=True)
    executed_jobs.clear()
    return tmp_path / "run"


def read_boxes(run_directory):
    """Return the origin and score of each final box, by its image's file name, class and corners."""
    return {
        (image["name"], box["name"], tuple(box["xyxy"])): (box["origin"], box["score"])
        for image in iterate_labeled_images(JobGraph(RunStore(run_directory)), 0)
        for box in image["boxes"].to_records()
    }


def test_verdicts_teach_at_once_and_resume_gives_the_same_scores_with_no_image_read(
    run_directory, executed_jobs, photo_directory, monkeypatch
):
    monkeypatch.setattr(cross_validation, "choose_strength", lambda *_: 1)  # random models leave nothing real to learn
    original_boxes, verifier = read_boxes(run_directory), lexidet.Verifier(run_directory)
    crops = list({crop.image_id: crop for crop in verifier.select_crops("cat", 200)}.values())
    assert all(original_boxes[crop.file_name, "cat", crop.xyxy] == ("label", crop.score) for crop in crops)
    assert verifier.load_image(crops[0]).size == crops[0].image_size
    verifier.accept_crops(crops[:2])
    verifier.reject_crops(crops[2:5])
    verifier.reassign_crops(crops[5:], "CUP")
    counts = [(entry.accepted_count, entry.rejected_count) for entry in verifier.estimate_classes()]
    assert counts == [(2, 4), (1, 0)]
    remaining = {(crop.file_name, "cat", crop.xyxy): ("label", crop.score) for crop in verifier.list_crops("cat")}
    assert not remaining.items() <= original_boxes.items()
    with pytest.raises(lexidet.LexidetError, match="--until label"):
        lexidet.export(run_directory, "coco", run_directory / "labels.json")

    with monkeypatch.context() as patch:
        patch.setattr(ingest, "decode_image", lambda *_: pytest.fail("decoded an image"))
        lexidet.resume(run_directory, until="select", quiet=True)
    assert {step for step, _ in executed_jobs} == {"ingest", "calibrate", "label", "select"}
    boxes = read_boxes(run_directory)
    assert {key: value for key, value in boxes.items() if key[1] == "cat" and value[0] == "label"} == remaining
    expected = {(crop.file_name, "cat", crop.xyxy) for crop in crops[:2]} | {(crops[5].file_name, "cup", crops[5].xyxy)}
    assert {key for key, (origin, _) in boxes.items() if origin == "human"} == expected
    assert not any(image["complete"] for image in iterate_labeled_images(JobGraph(RunStore(run_directory))))

    lexidet.Verifier(run_directory).withdraw_verdicts(crops)
    lexidet.resume(run_directory, until="select", quiet=True)
    assert read_boxes(run_directory) == original_boxes


def test_a_verdict_survives_a_metadata_edit_a_rename_and_cleaning(run_directory, photo_directory):
    verifier = lexidet.Verifier(run_directory)
    crop = next(crop for crop in verifier.list_crops("cup") if crop.file_name == "chelsea.png")
    verifier.accept_crops([crop])
    (metadata := PngImagePlugin.PngInfo()).add_text("Author", "a tagging tool")
    Image.open(photo_directory / "chelsea.png").copy().save(photo_directory / "chelsea.png", pnginfo=metadata)
    lexidet.resume(run_directory, until="ingest", quiet=True)
    (photo_directory / "chelsea.png").rename(photo_directory / "renamed.png")
    assert main(["clean", str(run_directory)]) == 0
    lexidet.resume(run_directory, until="select", settings={"label.nms_iou": 0.4}, quiet=True)
    assert read_boxes(run_directory)["renamed.png", "cup", crop.xyxy][0] == "human"
    assert lexidet.Verifier(run_directory).estimate_classes()[1].accepted_count == 1


def test_an_invalid_verdict_stores_nothing(run_directory):
    verifier = lexidet.Verifier(run_directory)
    valid, other = verifier.select_crops("cat", 2)
    for fields, message in [
        ({"name": "dog"}, "'dog' is not a class"),
        ({"image_id": "0" * 24}, "has no image with the id"),
        ({"xyxy": (0, 0, 1e6, 5)}, "is empty or exceeds"),
    ]:
        with pytest.raises(lexidet.LexidetError, match=message):
            verifier.accept_crops([valid, replace(other, **fields)])
    assert not (run_directory / "corrections").exists()
    with pytest.raises(lexidet.LexidetError, match="'dog' is not a class"):
        verifier.select_crops("dog")
    with pytest.raises(lexidet.LexidetError, match="fewer than 2 annotated"):
        lexidet.find_mistakes(run_directory)


def test_mistakes_are_listed_and_their_images_exported_with_the_human_boxes(
    run_directory, photo_directory, write_coco, tmp_path, capsys
):
    boxes = {}
    for file_name, name, (x1, y1, x2, y2) in read_boxes(run_directory):
        if name == "cat":
            boxes.setdefault(file_name, []).append((name, [x1, y1, x2 - x1, y2 - y1]))
    write_coco(photo_directory / "boxes.json", photo_directory, boxes | {"chelsea.png": [("cat", [0, 0, 2, 2])]})
    lexidet.resume(run_directory, until="label", quiet=True)
    mistakes = lexidet.find_mistakes(run_directory, 1000)
    assert [mistake.score for mistake in mistakes] == sorted((mistake.score for mistake in mistakes), reverse=True)
    assert {mistake.crop.file_name for mistake in mistakes if mistake.kind == "missing"} >= {"chelsea.png"}
    assert main(["review", str(run_directory), "--mistakes", "--count", "2"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 and lines[0].endswith(mistakes[0].reason)
    assert main(["review", str(run_directory), "--mistakes", "--count", "1000", "--to", str(tmp_path / "batch")]) == 0
    tasks = json.loads((tmp_path / "batch/label-studio.json").read_text())
    (task,) = [task for task in tasks if task["data"]["image"].endswith("-chelsea.png")]
    assert len(task["predictions"][0]["result"]) == 1 and task["data"]["classes"] == ["cat"]


def test_a_class_with_only_rejections_is_shown_other_objects(run_directory):
    verifier = lexidet.Verifier(run_directory)
    verifier.reject_crops(rejected := verifier.select_crops("cat", 10))
    crops = verifier.select_crops("cat", 5)
    assert len(crops) == 5 and not {crop.xyxy for crop in crops} & {crop.xyxy for crop in rejected}
    assert not set(crops) & set(verifier.list_crops("cat"))  # their scores are of being any object
    verifier.accept_crops(crops[:1])
    assert set(verifier.select_crops("cat", 5)) <= set(verifier.list_crops("cat"))
