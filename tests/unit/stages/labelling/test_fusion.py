"""Fusion of the `label` and `ground` steps' boxes, and the dashboard's prediction of it at other thresholds."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexidet.dashboard.data.threshold_sweep import compute_max_thresholds
from lexidet.schemas.box_matching import apply_class_nms
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.settings import Settings
from lexidet.stages.labelling.fusion import fuse_labels
from lexidet.stages.labelling.supervised.fusion import build_ground_row, validate_weights

XYXY = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [60, 0, 70, 10]])
EQUAL_WEIGHT_SETTINGS = Settings().apply_overrides(
    {"select.ground_weight": 0.5, "select.ground_corners": 0.5, "ground.threshold": 0.35}
)


def create_ground_row(boxes, weight, class_names=("cat",)):
    class_weights = None if weight is None else [{"name": name, "weight": weight} for name in class_names]
    return {"boxes": boxes, "class_weights": class_weights}


def build_boxes_strategy(origin):
    box = st.tuples(st.integers(0, 3), st.sampled_from(["cat", "cup"]), st.integers(1, 999), st.booleans())
    return st.lists(box, max_size=6, unique_by=lambda values: values[2]).map(
        lambda boxes: Boxes.from_records(
            [
                {"xyxy": XYXY[index], "name": name, "score": score / 1000, "confident": confident, "origin": origin}
                for index, name, score, confident in boxes
            ]
        )
    )


LABEL_BOXES, GROUND_BOXES = build_boxes_strategy("label"), build_boxes_strategy("ground")


def test_a_box_from_both_sources_is_confident_and_an_unmatched_box_is_not():
    label_boxes = Boxes.from_xyxy(
        XYXY[:3], name="cat", score=[0.25, 0.64, 0.9], confident=[False, True, True], origin="label"
    )
    ground_boxes = Boxes.from_xyxy(XYXY[[0, 2, 3]] + [0, 0, 2, 0], name="cat", score=[0.81, 0.4, 0.49], origin="ground")
    boxes = fuse_labels(label_boxes, create_ground_row(ground_boxes, 1.0), EQUAL_WEIGHT_SETTINGS)
    assert boxes.score.tolist() == [0.6, 0.45, 0.08, 0.07] and boxes.confident.tolist() == [True, True, False, False]
    assert boxes.xyxy[:, 2].tolist() == [51, 11, 30, 72]
    np.testing.assert_equal(boxes.label_score, [0.9, 0.25, 0.64, np.nan])
    np.testing.assert_equal(boxes.ground_score, [0.4, 0.81, np.nan, 0.49])


@given(LABEL_BOXES, GROUND_BOXES)
def test_a_class_weight_of_zero_changes_no_label(label_boxes, ground_boxes):
    label_boxes = apply_class_nms(label_boxes, 0.5)
    boxes = fuse_labels(label_boxes, create_ground_row(ground_boxes, 0.0), EQUAL_WEIGHT_SETTINGS)
    for column in ("xyxy", "name", "score", "confident"):
        np.testing.assert_equal(getattr(boxes, column), getattr(label_boxes, column))


@pytest.mark.parametrize("stage", ["label", "ground"])
@given(LABEL_BOXES, GROUND_BOXES, st.sampled_from([None, 0.0, 0.4, 1.0]), st.integers(5, 100))
def test_the_sweep_predicts_the_labels_of_a_run_at_each_threshold(stage, label_boxes, ground_boxes, weight, percent):
    label_boxes = apply_class_nms(label_boxes, 0.5)
    top_scores = [label_boxes.score[label_boxes.xyxy[:, 0] == left].max() for left in label_boxes.xyxy[:, 0]]

    def apply_thresholds(settings):
        confident = (label_boxes.score == top_scores) & (label_boxes.score >= settings.label.threshold)
        thresholded = replace(ground_boxes, confident=ground_boxes.score >= settings.ground.threshold)
        return replace(label_boxes, confident=confident), create_ground_row(thresholded, weight)

    def list_objects(boxes):
        return sorted(zip(boxes.name, boxes.xyxy[:, 0], strict=True))

    for label_threshold in (0, 0.3):
        before = EQUAL_WEIGHT_SETTINGS.apply_overrides({"label.threshold": label_threshold})
        after = before.apply_overrides({f"{stage}.threshold": percent / 100})
        class_thresholds = dict.fromkeys(["cat", "cup"], label_threshold)
        boxes, max_thresholds = compute_max_thresholds(*apply_thresholds(before), class_thresholds, before)[stage]
        assert boxes.to_records() == fuse_labels(*apply_thresholds(before), before).to_records()
        expected = fuse_labels(*apply_thresholds(after), after)
        assert list_objects(boxes[max_thresholds >= percent / 100]) == list_objects(expected[expected.confident])


def test_a_confident_ground_box_is_not_suppressed_by_a_higher_scoring_candidate():
    label_boxes = Boxes.from_xyxy([0, 0, 10, 10], name="cat", score=0.34, confident=False, origin="label")
    ground_row = {"boxes": Boxes.from_xyxy([0, 0, 10, 9], name="cat", score=0.32, origin="ground")}
    boxes = fuse_labels(label_boxes, ground_row, Settings())
    assert (boxes.origin.tolist(), boxes.confident.tolist(), boxes.label_score.tolist()) == (["ground"], [True], [0.34])
    sweeps = compute_max_thresholds(label_boxes, ground_row, {}, Settings())
    assert {stage: thresholds.tolist() for stage, (_, thresholds) in sweeps.items()} == {"label": [1], "ground": [0.32]}


@pytest.mark.parametrize("weight", [0.0, 0.5, 1.0])
def test_a_threshold_of_zero_keeps_only_the_top_class_of_each_box(weight):
    label_boxes = Boxes.from_xyxy(XYXY[[0, 0]], name=["cat", "cup"], score=[0.02, 0.01], confident=[True, False])
    ground_row = create_ground_row(Boxes.from_xyxy(), weight, label_boxes.name)
    settings = Settings().apply_overrides({"label.threshold": 0})
    assert fuse_labels(label_boxes, ground_row, settings).confident.tolist() == [True, False]
    assert compute_max_thresholds(label_boxes, ground_row, {}, settings)["label"][0].confident.tolist() == [True, False]


def test_a_pretrained_grounder_adds_its_boxes_and_both_scores_are_kept():
    label_boxes = Boxes.from_xyxy(XYXY[:1], name="cat", score=0.4, origin="label")
    ground_boxes = Boxes.from_xyxy(XYXY[:2], name="cat", score=[0.9, 0.5], origin="ground")
    boxes = fuse_labels(label_boxes, {"boxes": ground_boxes}, Settings())
    assert boxes.score.tolist() == [0.9, 0.5]
    np.testing.assert_equal(boxes.label_score, [0.4, np.nan])


def test_a_supervised_detector_reranks_and_moves_boxes_but_label_decides_which_are_confident():
    label_boxes = Boxes.from_xyxy(XYXY[:2], name="cat", score=[0.2, 0.4], confident=[False, True], origin="label")
    ground_boxes = Boxes.from_xyxy(XYXY[[0, 2]] + [0, 0, 2, 0], name="cat", score=[0.6, 0.7], origin="ground")
    boxes = fuse_labels(label_boxes, build_ground_row("", ground_boxes, {"cat": 0.5}), Settings())
    assert boxes.score.tolist() == [0.4, 0.35, 0.2] and boxes.confident.tolist() == [False, False, True]
    assert boxes.xyxy[:, 2].tolist() == [11.5, 52, 30]


@pytest.mark.parametrize(("is_detector_right", "expected"), [(True, 0.75), (False, 0)])
def test_held_out_images_overrule_the_default_weight(is_detector_right, expected):
    row = {"boxes": Boxes.from_xyxy(XYXY[:2], name="cat"), "complete": ["cat"]}
    right, wrong = (
        Boxes.from_xyxy(XYXY, name="cat", score=scores) for scores in ([0.6, 0.6, 0.2, 0.2], [0.1, 0.1, 0.9, 0.9])
    )
    images = [(row, wrong, right) if is_detector_right else (row, right, wrong)] * 5
    assert validate_weights({"cat": 0.4}, images, 0.5) == {"cat": expected}
    assert validate_weights({"cat": 0.4}, [(row, right, right)] * 5, 0.5) == {"cat": 0.4}
