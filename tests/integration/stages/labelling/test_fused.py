"""Runs with open-vocabulary detectors and with masks, on tiny random models."""

import json
import shutil

import numpy as np
import pytest
import webdataset
from PIL import Image

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.errors import LexidetError
from lexidet.schemas.sources.loader import read_source
from lexidet.stages.dictionary import embedder

from ....support.model_inputs import save_tiny_owl, save_tiny_sam


def export_annotations(run_directory):
    lexidet.export(run_directory, "coco", path := run_directory / "labels.json")
    return json.loads(path.read_text())["annotations"]


def test_names_thresholds_examples_and_human_boxes_run_no_image_model_again(
    fused_settings, executed_jobs, photo_directory, write_coco, tmp_path, monkeypatch
):
    run_directory = tmp_path / "run"

    def run_labelling(classes, **overrides):
        executed_jobs.clear()
        lexidet.run(photo_directory, run_directory, classes, until="select", settings=fused_settings | overrides)
        return list(dict.fromkeys(step for step, _ in executed_jobs))

    assert run_labelling("cat,cup") == ["ingest", "dictionary", "propose", "embed", "adapt", "fuse", "label", "select"]
    annotations = export_annotations(run_directory)
    assert annotations and all(box["detector_scores"].keys() == {"owl"} for box in annotations)
    assert all(0 <= box[key] <= 1 for box in annotations for key in ("score", "objectness", "name_score"))
    assert run_labelling("cat,cup", **{"label.threshold": None}) == ["label", "select"]
    thresholds = json.loads((run_directory / "report/automatic-thresholds.json").read_text())
    assert thresholds["images"] == 6 and list(thresholds["classes"]) == ["cat", "cup"]

    shutil.copy(photo_directory / "chelsea.png", tmp_path / "crop.png")
    (tmp_path / "classes.yaml").write_text("- {name: cat, synonyms: [kitten], examples: [crop.png]}\n- name: rocket\n")
    assert run_labelling(tmp_path / "classes.yaml") == ["dictionary", "adapt", "fuse", "label", "select"]
    with monkeypatch.context() as patch:  # every vector of this vocabulary is cached by now
        patch.setattr(embedder, "ImageTextEncoder", None)
        patch.setattr(embedder, "load_late_fusion_detector", lambda *_, **__: pytest.fail("loaded a detector"))
        assert run_labelling("rocket,cat") == ["dictionary", "adapt", "fuse", "label", "select"]

    boxes = {name: [("cat", [100, 50, 200, 200])] for name in ("chelsea.png", "astronaut.png")}
    write_coco(photo_directory / "boxes.json", photo_directory, boxes)
    assert run_labelling("rocket,cat") == ["ingest", "calibrate", "label", "select"]
    assert json.loads((run_directory / "report/thresholds.json").read_text())["classes"]["cat"]["boxes"] == 2


@pytest.mark.parametrize("tiny_grounding_dino", ["MMGroundingDino"], indirect=True)
def test_any_number_of_labellers_are_fused(
    fused_settings, tiny_grounding_dino, executed_jobs, photo_directory, tmp_path
):
    detectors = [*fused_settings["propose.detectors"], save_tiny_owl(tmp_path / "owl2")]
    overrides = {"propose.detectors": detectors, "propose.grounders": [str(tiny_grounding_dino)], "propose.model": None}
    source = photo_directory / "nested"
    lexidet.run(source, tmp_path / "run", "word1,word2", until="label", settings=fused_settings | overrides)
    annotations = export_annotations(tmp_path / "run")
    assert {tuple(box["detector_scores"]) for box in annotations} == {("owl", "owl2", tiny_grounding_dino.name)}
    assert not any("objectness" in box for box in annotations)
    executed_jobs.clear()
    lexidet.run(source, tmp_path / "run", "word3", until="label", settings={"propose.detectors": []})
    assert "propose" in dict(executed_jobs)
    assert {tuple(box["detector_scores"]) for box in export_annotations(tmp_path / "run")} == {
        (tiny_grounding_dino.name,)
    }
    with pytest.raises(LexidetError, match="move it from propose.detectors to propose.grounders"):
        lexidet.resume(tmp_path / "run", until="label", settings={"propose.detectors": [str(tiny_grounding_dino)]})
    with pytest.raises(LexidetError, match="propose has no model"):
        lexidet.resume(tmp_path / "run", settings={"propose.detectors": [], "propose.grounders": []})


def test_masks_reach_the_tars_the_exports_and_the_mask_head(fused_settings, executed_jobs, photo_directory, tmp_path):
    overrides = {"select.masks": True, "select.mask_model": save_tiny_sam(tmp_path / "sam")}
    overrides |= {"train.head": "yolo", "train.model": "darknet-s", "train.size": 64, "train.steps": 2}
    overrides |= {"train.backbone_learning_rate": 1e-4}
    run_directory = tmp_path / "run"
    lexidet.run(photo_directory / "nested", run_directory, "cat", until="train", settings=fused_settings | overrides)
    annotations = export_annotations(run_directory)
    masked = [box for box in annotations if "segmentation" in box]
    assert len(masked) > len(annotations) / 2
    for box in masked:
        points = np.concatenate(box["segmentation"]).reshape(-1, 2) - box["bbox"][:2]
        assert (points > -0.02).all() and (points < np.add(box["bbox"][2:], 0.02)).all()
    samples = webdataset.WebDataset(list(map(str, run_directory.glob("dataset/*.tar"))), shardshuffle=False).decode()
    assert sum("mask" in box for sample in samples for box in sample["json"]["boxes"]) == len(masked)
    assert (
        lexidet.Detector.load(run_directory).predict(photo_directory / "chelsea.png", min_score=0).masks() is not None
    )

    lexidet.export(run_directory, "yolo", tmp_path / "yolo")
    lines = [line.split() for path in tmp_path.glob("yolo/labels/*/*.txt") for line in path.read_text().splitlines()]
    assert len(lines) == len(annotations) and all(len(line) >= 7 and len(line) % 2 for line in lines)
    # Read back as a source, no model label may pass for a human box.
    assert not any(len(sample.boxes) for sample in read_source(tmp_path / "yolo").samples.values())

    lexidet.resume(run_directory, "label", {"label.threshold": 0.001})
    assert JobGraph(RunStore(run_directory)).is_done("label")
    with pytest.raises(LexidetError, match="unfinished or stale"):  # it would have no masks
        export_annotations(run_directory)


def test_from_ten_annotated_images_a_trained_detector_joins_after_the_instant_labels(
    fused_settings, executed_jobs, sample_image_directory, write_coco, tmp_path
):
    (photos := tmp_path / "photos").mkdir()
    for index in range(22):
        Image.open(sample_image_directory / "coffee.png").crop((9 * index, 0, 300, 99)).save(photos / f"{index}.png")
    run_directory, settings = tmp_path / "run", fused_settings | {"train-grounder.steps": 2, "ingest.shard_size": 22}

    def annotate_and_run(image_count, until):
        write_coco(photos / "boxes.json", photos, {f"{i}.png": [("cup", [9, 9, 60, 60])] for i in range(image_count)})
        executed_jobs.clear()
        lexidet.run(photos, run_directory, "cat,cup", until=until, settings=settings)
        steps = {step for step, _ in executed_jobs}
        return steps & {"grounder", "ground"}, any("label_score" in box for box in export_annotations(run_directory))

    assert annotate_and_run(9, "select") == (set(), False)
    assert annotate_and_run(10, "label") == (set(), False)
    assert annotate_and_run(10, "select") == ({"grounder", "ground"}, True)
    assert JobGraph(RunStore(run_directory)).read_rows("grounder")[0]["weight"] == 0.25
    assert annotate_and_run(11, "label") == (set(), True)
    assert annotate_and_run(20, "label") == (set(), False)
    assert "grounder" in annotate_and_run(20, "select")[0]
    assert annotate_and_run(22, "select") == (set(), False)
