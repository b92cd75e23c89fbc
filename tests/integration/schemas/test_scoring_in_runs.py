"""Scoring within a pipeline run."""

import numpy as np
import pytest

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.metrics import score_files
from lexidet.schemas.records import read_kept_rows
from lexidet.schemas.settings import Settings
from lexidet.stages.evaluation.evaluate import EvaluateStep

from ...support.coco_documents import to_coco
from ...support.scoring_inputs import CLASSES, FIRST_BOX, SECOND_BOX, save_json


def test_novel_classes_are_those_without_training_boxes(
    photo_directory, write_coco, tiny_model_settings, executed_jobs, tmp_path
):
    val_directory = tmp_path / "val"
    val_directory.mkdir()
    (photo_directory / "chelsea.png").rename(val_directory / "chelsea.png")
    ground_truth = write_coco(
        tmp_path / "instances_val.json", val_directory, {"chelsea.png": [("cat", FIRST_BOX), ("dog", SECOND_BOX)]}
    )

    def evaluate(**overrides):
        run_settings = {**tiny_model_settings, "train.enabled": False, "label.fit_images": 0, **overrides}
        return lexidet.run(
            photo_directory, tmp_path / "run", CLASSES, ground_truth, until="evaluate", settings=run_settings
        ).report

    assert evaluate()["novel"] == []
    write_coco(photo_directory / "boxes.json", photo_directory, {"astronaut.png": [("dog", FIRST_BOX)]})
    report = evaluate()
    assert report["novel"] == ["cat", "yak"] and report["results"]["labels"]["conditioned"]["c-mAP_novel"] is not None
    write_coco(photo_directory / "boxes.json", photo_directory, {"astronaut.png": [("cat", FIRST_BOX)]})
    assert evaluate()["novel"] == ["dog", "yak"]
    assert evaluate(**{"evaluate.novel": "Cat"})["novel"] == ["cat"]


def test_lvis_file_scores_the_same_in_a_run_and_with_score_files(data, executed_jobs, tmp_path):
    path = data / "lvis/lvis_v0.5_val.json"
    lexidet.run(path, tmp_path / "run", until="ingest")
    job_graph = JobGraph(RunStore(tmp_path / "run"))
    images = [
        row
        for shard in job_graph.fingerprints["ingest"]
        for row in read_kept_rows(job_graph.get_result_path("ingest", shard))
    ]
    random, names = np.random.default_rng(0), sorted({name for image in images for name in image["boxes"].name})
    predictions = []
    for image in images:
        xyxy, size = np.tile(image["boxes"].xyxy, (4, 1)), 4 * len(image["boxes"])
        name = np.where(random.random(size) < 0.4, np.tile(image["boxes"].name, 4), random.choice(names, size))
        predictions.append(
            {**image, "boxes": Boxes.from_xyxy(xyxy[random.permutation(size)], name=name, score=random.random(size))}
        )
    file_metrics = score_files(path, save_json(tmp_path / "predictions.json", to_coco(predictions, job_graph.classes)))
    labels = {"labels": {image["id"]: image["boxes"] for image in predictions}}
    report = EvaluateStep(Settings().apply_overrides({"evaluate.intervals": False})).build_report(
        images, labels, job_graph.classes, []
    )
    for metric_name in ("AP", "APc", "APf"):
        assert 0 < file_metrics[metric_name] == pytest.approx(report["results"]["labels"][metric_name])
