"""The `calibrate` and `label` steps on stored embeddings: large vocabularies, held-out images and corrections."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from lexidet.models.encoders.zero_shot import fit_correction
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.records import write_result, write_rows
from lexidet.schemas.settings import Settings
from lexidet.stages.job import Job
from lexidet.stages.labelling.calibrate import CalibrateStep, assign_targets
from lexidet.stages.labelling.classifier_inputs import PROMPTS_FILE_NAME, load_classifier
from lexidet.stages.labelling.label import LabelStep

EMBEDDING_DIM = 8
XYXY = np.array([[20 * index, 0, 20 * index + 10, 10] for index in range(3)])


def create_job(directory, class_count, splits, complete_count=None):
    """Return a job whose images have three proposals. The first two match human boxes of the last two classes."""
    random, names = np.random.default_rng(0), [f"class {index}" for index in range(class_count)]
    prompts = random.normal(0, 0.02, (class_count + 1, EMBEDDING_DIM))
    prompt_rows = [
        {"vector": row, "class_index": index, "example": False, "logit_penalty": 0} for index, row in enumerate(prompts)
    ]
    (directory / "dictionary").mkdir(parents=True)
    write_rows(directory / "dictionary" / PROMPTS_FILE_NAME, prompt_rows)
    annotations = {
        "boxes": Boxes.from_xyxy(XYXY[:2], name=names[-2:]),
        "complete": names[-(complete_count or class_count) :],
    }
    rows = {
        "dictionary": [],
        "ingest": [annotations | {"split": split} for split in splits],
        "propose": [{"boxes": Boxes.from_xyxy(XYXY, objectness=0.9)} for _ in splits],
        "embed": [
            {"box_vectors": np.eye(3, EMBEDDING_DIM) + random.normal(0, 0.1, (3, EMBEDDING_DIM))} for _ in splits
        ],
    }
    inputs = {step: [directory / f"{step}.parquet"] for step in rows}
    for step, (path,) in inputs.items():
        write_result(path, [row | {"id": str(index)} for index, row in enumerate(rows[step])], 0, 0)
    return Job("run", directory, names, [], inputs, directory / "result", directory / "cache")


def add_calibration_result(job, rows):
    job.inputs["calibrate"] = [job.image_root / "calibrate.parquet"]
    write_result(job.inputs["calibrate"][0], rows, 0, 0)


def test_100000_classes_are_fitted_and_labelled(tmp_path):
    job = create_job(tmp_path, 100_000, ["train"] * 5)
    add_calibration_result(job, rows := CalibrateStep(Settings()).run(job))
    assert [index for index, row in enumerate(rows) if row["correction"]] == [99_998, 99_999]
    assert (rows[0]["images"], rows[0]["boxes"], rows[-2]["boxes"], rows[-2]["recall"]) == (5, 0, 5, 1)
    for row in LabelStep(Settings()).run(job):
        labels = row["boxes"][row["boxes"].confident]
        assert dict(zip(labels.name, labels.xyxy[:, 0], strict=True)) == {"class 99998": 0, "class 99999": 20}


@pytest.mark.parametrize(("class_count", "complete_count"), [(2, 2), (6, 2), (6, 4), (6, 6)])
def test_pooled_classes_give_the_same_correction_as_unpooled_ones(tmp_path, class_count, complete_count):
    job = create_job(tmp_path, class_count, ["train"] * 4, complete_count)
    embeddings = np.concatenate([row["box_vectors"] for row in job.read_rows("embed")], dtype=np.float32)
    logits = load_classifier(job).compute_logits(embeddings)
    image, proposals = job.read_rows("ingest")[0], job.read_rows("propose")[0]["boxes"]
    target_mask, weights = assign_targets(image, proposals, job.classes)
    trainable_mask = np.array([False] * (class_count - 2) + [True, True, class_count == 2])
    correction = fit_correction(logits, embeddings, np.tile(target_mask, (4, 1)), np.tile(weights, 4), trainable_mask)
    expected = correction.correct_logits(logits, embeddings)
    dense_weights = np.zeros((class_count + 1, EMBEDDING_DIM + 1))  # a row of zeros is the same as no correction
    dense_weights[correction.class_indices] = correction.weights.T
    for rows in (CalibrateStep(Settings()).run(job), [{"correction": row} for row in dense_weights.tolist()]):
        add_calibration_result(job, rows)
        np.testing.assert_allclose(load_classifier(job).compute_logits(embeddings), expected, atol=0.02, rtol=0)


def test_an_unmatched_proposal_may_have_any_class_that_is_not_fully_annotated():
    image = {"boxes": Boxes.from_xyxy([[0, 0, 10, 10]], name="cat"), "complete": ["cat"]}
    proposals = Boxes.from_xyxy([[0, 0, 10, 9], [50, 50, 60, 60], [0, 0, 10, 4]], objectness=0.8)
    target_mask, weights = assign_targets(image, proposals, ["cat", "dog"])
    assert target_mask[:2].tolist() == [[True, False, False], [False, True, True]]
    assert weights.tolist() == pytest.approx([0.8, 0.8, 0])


def test_relabelling_imports_no_torch_and_only_a_fit_imports_scipy(tmp_path):
    job = create_job(tmp_path, 3, ["train"] * 2)
    add_calibration_result(job, CalibrateStep(Settings()).run(job))
    write_result(tmp_path / "label.parquet", LabelStep(Settings()).run(job), 0, 0)
    job.inputs["label"] = [tmp_path / "label.parquet"]
    script = """
import pickle, sys
from lexidet.schemas.settings import Settings
from lexidet.stages.labelling import calibrate, label, select

job = pickle.load(sys.stdin.buffer)
for step in (label.LabelStep, select.SelectStep, calibrate.CalibrateStep):
    assert step(Settings()).run(job)
    print(step.name, *sys.modules.keys() & {"scipy", "torch", "torchvision", "transformers"})
"""
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(job))
    assert output.decode().splitlines() == ["label", "select", "calibrate scipy"]


def test_held_out_images_are_not_fitted_on(tmp_path):
    splits = {"training": ["train"] * 3, "all": ["train"] * 3 + ["val", "test"], "held out": ["val", "test"]}
    rows = {name: CalibrateStep(Settings()).run(create_job(tmp_path / name, 3, splits[name])) for name in splits}
    assert rows["all"] == rows["training"] != [] and rows["held out"] == []
