"""Which predictions each protocol scores."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexidet.schemas.boxes import Boxes
from lexidet.schemas.metrics import coco_metrics, conditioned_metrics
from lexidet.schemas.scoring.evaluator import Evaluator
from lexidet.schemas.scoring.instances import FederatedLabels, GroundTruth, Instances
from lexidet.schemas.scoring.protocols import LVIS_FIXED

from ....support.scoring_inputs import CLASSES, FIRST_BOX, SECOND_BOX


def test_conditioning_drops_absent_classes_before_top_k():
    ground_truth = [
        Boxes.from_xyxy([FIRST_BOX, SECOND_BOX], name=["cat", "yak"]),
        Boxes.from_xyxy([FIRST_BOX], name="dog"),
    ]
    predictions = [
        Boxes.from_xyxy([FIRST_BOX, FIRST_BOX, SECOND_BOX], name=["dog", "cat", "yak"], score=[0.9, 0.8, 0.7]),
        Boxes.from_xyxy([FIRST_BOX], name="dog", score=0.1),
    ]
    assert coco_metrics(ground_truth, predictions, CLASSES)["AP50_by_class"]["dog"] == pytest.approx(0.5)
    assert conditioned_metrics(ground_truth, predictions, CLASSES, k=2)["c-mAP"] == pytest.approx(1)
    top_1 = conditioned_metrics(ground_truth, predictions, CLASSES, k=1, novel=["Yak"])
    assert [top_1[name] for name in ("c-mAP", "c-AR", "c-mAP_base", "c-mAP_novel")] == pytest.approx(
        [2 / 3, 2 / 3, 1, 0]
    )


@pytest.mark.parametrize(("false_positive_count", "recall"), [(9_999, 1), (10_000, 0)])
def test_fixed_ap_keeps_ten_thousand_boxes_per_class(false_positive_count, recall):
    ground_truth = GroundTruth.from_boxes(
        [Boxes.from_xyxy([FIRST_BOX], name="cat"), Boxes.from_xyxy()], CLASSES, FederatedLabels([[], []], [[], []])
    )
    predictions = [
        Boxes.from_xyxy([FIRST_BOX], name="cat", score=0.1),
        Boxes.from_xyxy([SECOND_BOX] * false_positive_count, name="cat", score=0.5),
    ]
    assert Evaluator(ground_truth, Instances.from_boxes(predictions, CLASSES), LVIS_FIXED).metrics["AR"] == recall


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3))), st.integers(1, 4))
def test_top_k_keeps_the_highest_scores_and_breaks_ties_by_order(boxes, k):
    group, score = np.array(boxes, dtype=int).reshape(-1, 2).T
    indices, ranked = np.arange(len(boxes)), defaultdict(list)
    for index in sorted(indices, key=lambda index: -score[index]):
        ranked[group[index]].append(index)
    kept = Instances(indices, indices, indices, score, indices, indices).select_top_k(k, group)
    assert kept.image.tolist() == sorted(index for ranking in ranked.values() for index in ranking[:k])
