"""The fused score, the references and the automatic thresholds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexidet.schemas.records import read_rows, write_rows
from lexidet.schemas.settings import LabelSettings
from lexidet.stages.labelling.fused import ranking, self_calibration
from lexidet.stages.labelling.fused.adapt import calibrate_sample
from lexidet.stages.labelling.fused.evidence import compute_margins
from lexidet.stages.labelling.fused.postprocess import select_boxes, vote_boxes
from lexidet.stages.labelling.fused.references import ReferenceSet, fit_references
from lexidet.stages.labelling.fused.scorer import FusedScorer

from .....support.fused_inputs import build_evidence, generate_images

NAMES, CLASSES = np.array(["cat", "dog"], dtype=object), np.arange(2)


def label_images(images):
    references = fit_references(images, len(images))
    class_rows = calibrate_sample(images, references, len(NAMES), LabelSettings())
    offsets, thresholds = (np.array([row[key] for row in class_rows]) for key in ("offset", "threshold"))
    scored = map(FusedScorer(references, offsets).score_boxes, images)
    selections = [select_boxes(image, NAMES, thresholds, LabelSettings()) for image in scored]
    return [
        (selection.box_indices[selection.boxes.confident], selection.columns[selection.boxes.confident])
        for selection in selections
    ]


def test_references_correct_the_models_mistakes_on_single_boxes():
    images, kinds = generate_images(40, noise=2)

    def count_mistakes(references):
        scores = np.stack([ranking.compute_ranking_scores(image, references, CLASSES) for image in images])
        return (scores.argmax(2) != kinds)[:, kinds < 2].sum()

    assert count_mistakes(fit_references(images, len(images))) < 0.5 * count_mistakes(None)


def test_one_image_is_not_compared_with_itself():
    images, _ = generate_images(1, noise=1)
    with_references, without = (
        ranking.compute_ranking_scores(images[0], references, CLASSES)
        for references in (fit_references(images, 1), None)
    )
    assert with_references == pytest.approx(without)


def test_references_are_stored_exactly(tmp_path):
    images, _ = generate_images(5, noise=1)
    references = fit_references(images, len(images))
    write_rows(tmp_path / "result.parquet", [{"offset": 0.0}, {"references": references.to_arrays()}])
    loaded = ReferenceSet.from_arrays(read_rows(tmp_path / "result.parquet")[-1]["references"])
    assert all(np.array_equal(values, vars(loaded)[name]) for name, values in vars(references).items())


@pytest.mark.parametrize("logit_shift", [0, -2])
def test_thresholds_find_the_objects_whatever_the_detectors_scale(logit_shift):
    images, kinds = generate_images(20, noise=0.3, logit_shift=logit_shift)
    labels = label_images(images)
    assert all((kinds[indices] == classes).all() for indices, classes in labels)
    assert sum(len(indices) for indices, _ in labels) > 0.9 * 4 * len(images)


def test_an_absent_class_gets_no_label():
    images, _ = generate_images(20, noise=0.3)
    images = [
        build_evidence(image.image_id, image.boxes.xyxy, image.detector_logits - 3, image.name_probabilities * 0.02)
        for image in images
    ]
    assert not any(len(indices) for indices, _ in label_images(images))


@given(st.lists(st.floats(0, 1), max_size=30))
def test_the_threshold_has_the_best_expected_f1_above_its_floor(values):
    probabilities = np.array(values)

    def compute_expected_f1(threshold):
        kept = probabilities[probabilities >= threshold]
        return 2 * kept.sum() / max(len(kept) + probabilities.sum(), 1e-9)

    threshold = self_calibration.choose_threshold(probabilities)
    alternatives = [compute_expected_f1(value) for value in values if value >= self_calibration.MIN_THRESHOLD]
    assert self_calibration.MIN_THRESHOLD <= threshold <= 0.5
    assert compute_expected_f1(threshold - 1e-6) >= max(alternatives, default=0) - 1e-4


def test_a_margin_is_zero_for_a_clear_winner_and_for_a_single_class():
    assert compute_margins(np.array([[5.0, 0, 1], [1, 1, -9]]), -4, 3).tolist() == [[0, -7, -7], [-3, -3, -7]]
    assert compute_margins(np.array([[5.0]]), -4, 3).tolist() == [[0]]


def test_only_a_better_box_of_the_same_class_makes_a_box_a_part():
    evidence = build_evidence("a", [[0, 0, 100, 200], [20, 0, 80, 40]], [[0, 0]] * 2, [[0.5, 0.5]] * 2)
    margins = ranking.compute_container_margins(evidence, np.array([[0.0, -3], [-2, 0]]))
    assert margins.tolist() == [[-4, -4], [2, -3]]


def test_voting_averages_overlapping_boxes_by_score():
    evidence = build_evidence("a", [[0, 0, 100, 100], [10, 0, 110, 100], [200, 0, 300, 100]], [[0]] * 3, [[1]] * 3)
    assert vote_boxes(evidence, np.zeros((3, 1)))[:, 0].tolist() == [5, 5, 200]
    assert vote_boxes(evidence, np.array([[0.0], [-9], [0]]))[0, 0] == pytest.approx(0, abs=0.01)
