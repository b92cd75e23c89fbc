"""What the fused labels learn from human boxes and verdicts."""

import numpy as np
import pytest

from lexidet.schemas.boxes import Boxes
from lexidet.stages.labelling.fused.learning import cross_validation
from lexidet.stages.labelling.fused.learning.active_selection import (
    compute_priorities,
    select_diverse,
    select_unexplained_boxes,
)
from lexidet.stages.labelling.fused.learning.human_fit import compute_box_features, fit_weights, get_generic_logits
from lexidet.stages.labelling.fused.learning.mistakes import find_image_mistakes
from lexidet.stages.labelling.fused.learning.targets import AnnotatedImage
from lexidet.stages.labelling.fused.references import fit_references
from lexidet.stages.labelling.fused.scorer import FusedScorer
from lexidet.stages.labelling.thresholds import ClassMatches

from .....support.fused_inputs import generate_images

NAMES, CLASSES = ["cat", "dog"], np.arange(2)
SCORER = FusedScorer(None, np.zeros(2, np.float32))
EVIDENCE, KINDS = generate_images(10, noise=0.3)
REFERENCES, XYXY = fit_references(EVIDENCE, 10), EVIDENCE[0].boxes.xyxy


def annotate_images(row):
    return [
        AnnotatedImage(row, SCORER.score_boxes(image), compute_box_features(image, REFERENCES)) for image in EVIDENCE
    ]


def draw_boxes(class_by_kind, margin=0, complete=NAMES):
    """Return a row whose human boxes exceed the models' by `margin` pixels on each side."""
    indices = np.flatnonzero(np.isin(KINDS, list(class_by_kind)))
    xyxy = XYXY[indices] + margin * np.array([-1, -1, 1, 1])
    return {"boxes": Boxes.from_xyxy(xyxy, name=[class_by_kind[kind] for kind in KINDS[indices]]), "complete": complete}


def correct_new_image(row):
    (evidence,), _ = generate_images(1, noise=0.3, seed=1)
    scored, (correction, _) = (
        SCORER.score_boxes(evidence),
        cross_validation.fit_folds(annotate_images(row), CLASSES, NAMES, 1),
    )
    return scored, correction.apply(scored, compute_box_features(evidence, REFERENCES))


def test_human_boxes_teach_a_class_that_the_models_take_for_clutter():
    before, after = correct_new_image(draw_boxes({0: "cat", 2: "dog"}))
    assert KINDS[before.logits[:, 1].argmax()] == 1
    assert after.logits[KINDS == 2, 1].min() > 0 > after.logits[KINDS != 2, 1].max()


@pytest.mark.parametrize("complete", [[], ["cat"]])
def test_verdicts_teach_a_class_and_leave_the_edges_alone(complete):
    decisions = Boxes.from_xyxy(XYXY[[2, 4]] + 3, name="dog", confident=[False, True])
    before, after = correct_new_image({"boxes": decisions[1:], "decisions": decisions, "complete": complete})
    assert after.logits[KINDS == 2, 1].min() > after.logits[KINDS == 1, 1].max()
    assert after.xyxy == pytest.approx(before.xyxy)


@pytest.mark.parametrize("margin", [-4, 0, 12])
def test_human_boxes_teach_where_edges_are_drawn(margin):
    before, after = correct_new_image(draw_boxes({0: "cat", 1: "dog"}, margin))
    expected = before.xyxy[0, 0] + margin * np.array([-1, -1, 1, 1])
    assert after.xyxy[0, 0] == pytest.approx(expected, abs=0.25 * abs(margin) + 0.01)


def test_an_unboxed_object_of_an_incomplete_class_is_no_negative():
    _, incomplete = correct_new_image(draw_boxes({0: "cat", 2: "dog"}, complete=["cat"]))
    _, complete = correct_new_image(draw_boxes({0: "cat", 2: "dog"}))
    assert incomplete.logits[KINDS == 1, 1].min() > complete.logits[KINDS == 1, 1].max() + 1


@pytest.mark.parametrize("has_verdicts", [False, True])
def test_cross_validation_rejects_a_correction_that_is_worse_than_the_names(monkeypatch, has_verdicts):
    def fit_with_inverted_dog(samples):
        weights = fit_weights(samples)
        weights[1] = 0
        weights[1, -2] = -2  # negates the names-only logit
        return weights

    row = draw_boxes({0: "cat", 1: "dog"})
    if has_verdicts:
        decisions = Boxes.concatenate([row["boxes"], Boxes.from_xyxy(XYXY[4:6], name="dog", confident=False)])
        row |= {"complete": ["cat"], "decisions": decisions}
    monkeypatch.setattr(cross_validation, "fit_weights", fit_with_inverted_dog)
    cat, dog = cross_validation.fit_with_validation(annotate_images(row), NAMES, [0.3, 0.3], 0.5).class_rows
    assert cat["correction"] and "correction" not in dog
    assert cat["recall"] == cat["precision"] == 1 and cat["boxes"] == 20


def test_precision_is_estimated_from_checked_boxes_that_are_no_random_sample():
    generator = np.random.default_rng(0)
    checked_scores, label_scores = generator.uniform(0.1, 0.9, 2000), generator.uniform(0.7, 0.9, 500)
    outcomes = ClassMatches(checked_scores, generator.random(2000) < checked_scores**2, 0)  # the scores are too high
    assert cross_validation.estimate_precision(label_scores, outcomes) == pytest.approx(
        (label_scores**2).mean(), abs=0.04
    )
    assert (
        cross_validation.estimate_precision(label_scores, ClassMatches(checked_scores[:4], np.ones(4, bool), 0)) is None
    )


def test_selection_prefers_uncertain_disputed_and_unlike_boxes():
    ascending = np.arange(4.0)
    assert compute_priorities(np.array([0.01, 0.5, 0.3, 0.99]), ascending, ascending).argmax() == 1
    assert compute_priorities(np.full(4, 0.5), ascending, np.array([1.0, 2, 3, 0])).argmax() == 3
    features, priorities = np.eye(3)[[0, 0, 1, 2]], np.array([0.9, 0.8, 0.3, 0.2])
    assert select_diverse(priorities, features, features[:0], 9) == [0, 2, 3, 1]
    assert select_diverse(priorities, features, features[:1], 1) == [2]


def test_find_image_mistakes_detects_all_kinds_without_false_positives():
    _, scored = correct_new_image(row := draw_boxes({0: "cat", 1: "dog"}))
    assert [mistake for mistake in find_image_mistakes(row, scored, NAMES) if mistake.score > 0.3] == []
    boxes = Boxes.from_xyxy([XYXY[0], XYXY[1] + [0, 0, 30, 30], XYXY[2]], name=["dog", "cat", "dog"])
    mistakes = find_image_mistakes({"boxes": boxes, "complete": NAMES}, scored, NAMES)
    assert [(entry.kind, entry.name, entry.predicted_name) for entry in mistakes if entry.score > 0.3] == [
        ("swapped", "dog", "cat"),
        ("loose", "cat", "cat"),
        ("missing", "dog", "dog"),
    ]
    assert "missing" not in [
        entry.kind for entry in find_image_mistakes({"boxes": boxes, "complete": []}, scored, NAMES)
    ]


@pytest.mark.parametrize(
    ("ranks", "expected"), [((0, 0, 0), 0.5), ((60, 60, 60), 1), ((0, 0, 60), 0.5), ((0, 60, 60), 0), ((20, 20, 0), 1)]
)
def test_a_correction_applies_in_full_only_where_it_clearly_helps_or_the_names_are_weak(ranks, expected):
    def create_matches(false_positive_count):
        is_true_positive = np.arange(false_positive_count + 100) >= false_positive_count
        return ClassMatches(-np.arange(len(is_true_positive)), is_true_positive, 100)

    assert cross_validation.choose_strength(*map(create_matches, ranks)) == expected


def test_exploration_prefers_objects_that_no_other_class_explains():
    _, scored, features = annotate_images(draw_boxes({}))[0]
    assert get_generic_logits(features) == pytest.approx(EVIDENCE[0].statistics[:, 0])
    logits = np.where((KINDS[:, None] == 0) & (CLASSES == 0), 3, -9)
    boxes, indices, _ = select_unexplained_boxes(scored._replace(logits=logits), features, 1, "dog")
    assert KINDS[indices[-2:]].tolist() == [0, 0] and set(boxes.name) == {"dog"}
