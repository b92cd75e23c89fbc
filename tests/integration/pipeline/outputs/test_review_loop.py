"""The review loop, with files in the formats that CVAT and Label Studio export."""

import json
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import lexidet
from lexidet.cli.main import main
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.outputs.labels import iterate_labeled_images
from lexidet.pipeline.outputs.review_loop import export_for_review, import_corrections
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.corrections import read_corrections

CLASSES = ["cat", 'a <b> & "c"']


@pytest.fixture
def create_run(tmp_path, photo_directory, tiny_model_settings, executed_jobs):
    def run_until_select(source=photo_directory):
        settings = {**tiny_model_settings, "ingest.shard_size": 2, "ingest.holdout": 0.3}
        lexidet.run(source, tmp_path / "run", CLASSES, until="select", settings=settings, quiet=True)
        executed_jobs.clear()
        return tmp_path / "run"

    return run_until_select


def read_images_by_id(run):
    return {image["id"]: image for image in iterate_labeled_images(JobGraph(RunStore(run)))}


def read_cvat_batch(directory):
    with zipfile.ZipFile(directory / "cvat.zip") as archive:
        data = json.loads(archive.read("annotations/instances_default.json"))
        for image in data["images"]:
            pixels = Image.open(archive.open(f"images/default/{image['file_name']}"))
            assert pixels.size == (image["width"], image["height"])
    return data


def write_cvat_export(directory, path, bbox, name="cat", **fields):
    """Write CVAT's export in which the first image has only `bbox`. Return its path and that image's id.

    CVAT renumbers the categories.
    """
    data = read_cvat_batch(directory)
    data["categories"] = [{"id": 9 - entry["id"], "name": entry["name"].upper()} for entry in data["categories"]]
    data["categories"] += [{"id": 1, "name": name}]
    other_annotations = [
        {**box, "category_id": 9 - box["category_id"]} for box in data["annotations"] if box["image_id"] != 1
    ]
    data["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": bbox, **fields}, *other_annotations]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("annotations/instances_Train.json", json.dumps(data))
    return path, data["images"][0]["file_name"].split("-")[1]


def test_a_correction_reruns_only_dependent_steps_and_survives_renames_and_new_settings(
    create_run, tmp_path, photo_directory, executed_jobs, capsys
):
    run, batch_directory = create_run(), tmp_path / "out"
    assert main(["review", str(run), "--to", str(batch_directory), "--count", "3"]) == 0
    file, image_id = write_cvat_export(batch_directory, tmp_path / "export.zip", [10, 20, 30, 40])
    assert main(["review", str(run), "--from", str(file)]) == 0
    assert "Ignored 2 images: unchanged" in capsys.readouterr().out

    def resume_and_list_boxes(**settings):
        executed_jobs.clear()
        lexidet.resume(run, "ingest", settings, quiet=True)
        for stage in ("label", "select"):
            lexidet.resume(run, stage, quiet=True)
        return [
            (box["name"], box["xyxy"], box["origin"]) for box in read_images_by_id(run)[image_id]["boxes"].to_records()
        ]

    assert resume_and_list_boxes() == [("cat", [10, 20, 40, 60], "human")]
    assert {step for step, _ in executed_jobs} == {"ingest", "calibrate", "label", "select"}
    assert [step for step, _ in executed_jobs].count("ingest") == 1
    assert sum("human" in image["boxes"].origin for image in read_images_by_id(run).values()) == 1

    (photo_directory / read_images_by_id(run)[image_id]["name"]).rename(photo_directory / "renamed.png")
    assert resume_and_list_boxes(**{"label.threshold": 0.01}) == [("cat", [10, 20, 40, 60], "human")]
    assert import_corrections(run, file).file is None and resume_and_list_boxes() and not executed_jobs

    export_for_review(run, tmp_path / "next", 100)
    assert not list((tmp_path / "next" / "images").glob(f"*{image_id}*"))
    import_corrections(run, write_cvat_export(batch_directory, tmp_path / "later.zip", [1, 2, 3, 4])[0])
    assert resume_and_list_boxes() == [("cat", [1, 2, 4, 6], "human")]
    assert len(list((run / "corrections").iterdir())) == 2


def test_a_model_box_becomes_human_only_if_it_was_reviewed(create_run, tmp_path):
    run, batch_directory = create_run(), tmp_path / "out"
    count, before = export_for_review(run, batch_directory, 100), read_images_by_id(run)
    assert count == sum(image["split"] == "train" for image in before.values()) == 4
    assert (
        import_corrections(run, batch_directory / "cvat.zip").image_count
        == import_corrections(run, batch_directory / "label-studio.json").image_count
        == 0
    )

    assert [
        label.get("value") for label in ElementTree.parse(batch_directory / "label-studio.xml").iter("Label")
    ] == CLASSES
    accepted, emptied, skipped, _ = tasks = json.loads((batch_directory / "label-studio.json").read_text())
    assert all((batch_directory / task["data"]["image"].partition("?d=")[2]).is_file() for task in tasks)
    accepted["annotations"] = [
        {"result": accepted["predictions"][0]["result"], "updated_at": "2026-02-01T00:00:00Z"},
        {"result": [], "updated_at": "2026-01-01T00:00:00Z"},
    ]
    emptied["annotations"], skipped["annotations"] = [{"result": []}], [{"result": [], "was_cancelled": True}]
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    assert import_corrections(run, tmp_path / "export.json").notes == ["Ignored 2 images: skipped or not submitted"]
    (first, kept), (_, empty) = read_corrections(run).items()
    assert np.array([box.xyxy for box in kept.boxes]) == pytest.approx(before[first]["boxes"].xyxy, abs=0.011)
    assert (empty.boxes, empty.complete) == ([], CLASSES)
    assert import_corrections(run, batch_directory / "cvat.zip", all_checked=True).image_count == 2
    assert empty in read_corrections(run).values()


def test_a_correction_replaces_the_sources_boxes_except_crowds_and_other_classes(
    create_run, tmp_path, photo_directory, write_coco
):
    boxes = [("cat", [1, 1, 9, 9]), ("cat", [5, 5, 50, 50]), ("dog", [2, 2, 9, 9])]
    boxes_by_name = {path.name: boxes for path in photo_directory.glob("*.png")}
    data = json.loads(write_coco(photo_directory / "boxes.json", photo_directory, boxes_by_name).read_text())
    for box in data["annotations"][1::3]:
        box["iscrowd"] = 1
    (photo_directory / "boxes.json").write_text(json.dumps(data))
    run = create_run(photo_directory / "boxes.json")
    export_for_review(run, tmp_path / "out", 1, held_out=True)
    file, image_id = write_cvat_export(tmp_path / "out", tmp_path / "export.zip", [10, 20, 30, 40], name="Bird")
    assert "'Bird'" in import_corrections(run, file).notes[-1]
    lexidet.resume(run, "ingest", quiet=True)
    image = read_images_by_id(run)[image_id]
    assert image["split"] == "val"
    assert list(zip(image["human_boxes"].name, image["human_boxes"].crowd, strict=True)) == [
        ("Bird", False),
        ("cat", True),
        ("dog", False),
    ]


def test_invalid_files_are_rejected_with_their_cause_and_store_no_correction(create_run, tmp_path, photo_directory):
    run, batch_directory = create_run(), tmp_path / "out"
    export_for_review(run, batch_directory, 1)
    coco, (task,) = read_cvat_batch(batch_directory), json.loads((batch_directory / "label-studio.json").read_text())
    image, box = coco["images"][0], coco["annotations"][0]
    polygon = {"type": "polygonlabels", "original_width": 9}
    for cause, contents in {
        "export COCO 1.0": [{"image": "JSON-MIN has no data"}],
        "does not distinguish skipped": {**coco, "info": {"contributor": "Label Studio"}},
        "has no image that": {**coco, "images": [{**image, "file_name": "other.jpg"}]},
        "four numbers": {**coco, "annotations": [{**box, "bbox": [1, 2, float("nan"), 4]}]},
        "refers to nothing": {**coco, "annotations": [{**box, "category_id": 77}]},
        "has the size": {**coco, "images": [{**image, "width": 7}], "annotations": [{**box, "bbox": [1, 2, 3, 4]}]},
        "polygonlabels": [{**task, "annotations": [{"result": [polygon]}]}],
    }.items():
        (tmp_path / "bad.json").write_text(json.dumps(contents))
        with pytest.raises(lexidet.LexidetError, match=f"bad.json.*{cause}"):
            import_corrections(run, tmp_path / "bad.json")
    assert not read_corrections(run)
    (batch_directory / "export.json").write_text("{}")
    for directory, cause in (
        (batch_directory, "was not written by Lexidet"),
        (photo_directory, "sources are read-only"),
    ):
        with pytest.raises(lexidet.LexidetError, match=cause):
            export_for_review(run, directory, 1)
