"""The two backends against each other, and the bootstrap against real resampling."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lexidet.schemas.boxes import Boxes
from lexidet.schemas.metrics import build_evaluator
from lexidet.schemas.scoring import bootstrap, reference
from lexidet.schemas.scoring.evaluator import Evaluator
from lexidet.schemas.scoring.instances import FederatedLabels, GroundTruth, Instances
from lexidet.schemas.scoring.protocols import COCO, LVIS, LVIS_FIXED

from ....support.scoring_inputs import CLASSES, FIRST_BOX

PROTOCOLS = [COCO, COCO.to_conditioned(3), LVIS, replace(LVIS_FIXED, max_per_class=7), LVIS.to_conditioned(3)]


def make_random_boxes(seed, image_count, tie_scores):
    """Return ground truth, predictions and federated labels.

    Boxes lie on a coarse grid, so that IoUs tie, areas fall on the boundaries of the area ranges, and some are zero.
    """
    random = np.random.default_rng(seed)

    def make_boxes(max_count, crowd_probability):
        count = random.integers(max_count + 1)
        origins = random.choice([0, 8], (count, 2))
        sizes = random.choice([0, 32, 32, 40, 96, 104], (count, 1)).repeat(2, 1)
        return Boxes.from_xywh(
            np.hstack([origins, sizes]),
            name=random.choice(CLASSES, count),
            score=random.integers(4, size=count) / 4 if tie_scores else random.random(count),
            crowd=random.random(count) < crowd_probability,
        )

    ground_truth = [make_boxes(5, 0.15) for _ in range(image_count)]
    predictions = [make_boxes(12, 0) for _ in range(image_count)]
    negative, not_exhaustive = [], []
    for boxes in ground_truth:
        labels = [label for label in range(len(CLASSES)) if random.random() < 0.5]
        negative.append([label for label in labels if CLASSES[label] not in boxes.name])
        not_exhaustive.append([label for label in labels if CLASSES[label] in boxes.name])
    return ground_truth, predictions, FederatedLabels(negative, not_exhaustive, dict(enumerate("rcf")))


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 6))
def test_both_backends_give_the_same_metrics(seed, image_count):
    ground_truth, predictions, federated_labels = make_random_boxes(seed, image_count, tie_scores=True)
    for protocol in PROTOCOLS:
        arguments = (
            GroundTruth.from_boxes(ground_truth, CLASSES, federated_labels),
            Instances.from_boxes(predictions, CLASSES),
            protocol,
            ["yak"],
        )
        assert Evaluator(*arguments).metrics == pytest.approx(
            Evaluator(*arguments, engine=reference.compute_precision_recall).metrics
        )


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([COCO, COCO.to_conditioned(3), LVIS]))
def test_bootstrap_draw_equals_scoring_the_sampled_images(seed, protocol):
    ground_truth, predictions, federated_labels = make_random_boxes(seed, 6, tie_scores=False)
    arguments = (
        GroundTruth.from_boxes(ground_truth, CLASSES, federated_labels),
        Instances.from_boxes(predictions, CLASSES),
        protocol,
        ["yak"],
    )
    draws = Evaluator(*arguments, draws=4).compute_bootstrap_draws()
    for draw, weights in enumerate(next(bootstrap.sample_image_weights(6, 4, 1))):
        sampled_ground_truth, sampled_predictions, negative, not_exhaustive = (
            [per_image[index] for index in np.repeat(range(6), weights)]
            for per_image in (ground_truth, predictions, federated_labels.negative, federated_labels.not_exhaustive)
        )
        sampled_labels = replace(federated_labels, negative=negative, not_exhaustive=not_exhaustive)
        sample = GroundTruth.from_boxes(sampled_ground_truth, CLASSES, sampled_labels)
        expected = Evaluator(sample, Instances.from_boxes(sampled_predictions, CLASSES), protocol, ["yak"]).metrics
        for name, values in draws.items():
            assert values[draw] == pytest.approx(np.nan if expected[name] is None else expected[name], nan_ok=True)


def test_intervals_contain_their_metric_and_are_paired(monkeypatch):
    ground_truth, predictions, _ = make_random_boxes(0, 40, tie_scores=False)
    evaluator = build_evaluator(ground_truth, predictions, CLASSES, draws=100)
    for name, (low, high) in evaluator.summarize_metrics()["intervals"].items():
        assert low < evaluator.metrics[name] < high
    monkeypatch.setattr(bootstrap, "MAX_ARRAY_ELEMENTS", 500)  # the draws do not depend on how they are batched
    difference = evaluator.compute_difference(build_evaluator(ground_truth, predictions, CLASSES, draws=100))
    assert difference["intervals"]["AP"] == pytest.approx([0, 0])
    gain = build_evaluator(ground_truth, ground_truth, CLASSES, draws=100).compute_difference(evaluator)
    assert 0 < gain["intervals"]["AP"][0] < gain["AP"] < gain["intervals"]["AP"][1]
    assert (
        build_evaluator(ground_truth[:3], predictions[:3], CLASSES, draws=10).summarize_metrics()["intervals"]["AP"]
        is None
    )


def test_intervals_cover_the_population_metric():
    """A weak detector on rare classes, where AP on 25 images is far above the population's."""
    simulation = runpy.run_path(str(Path(__file__).parents[4] / "benchmarks/interval_coverage.py"))
    detectors = simulation["score_population"](simulation["Scenario"](20, 4, -0.5, 10), 800)
    results = simulation["measure_coverage"](*detectors, image_count=25, trial_count=20, draws=20)
    assert len(results) == 6 and results["AP50"][2] > 0.05
    coverage, width, _ = np.array(list(results.values())).T
    assert min(results["AP50"][0], results["AP"][0], coverage.mean()) >= 0.95 and width.max() < 0.5


def test_sample_without_errors_has_an_interval_of_nonzero_width():
    boxes = [Boxes.from_xyxy([FIRST_BOX], name="cat")] * 20
    intervals = build_evaluator(boxes, boxes, CLASSES, draws=20).summarize_metrics()["intervals"]
    assert intervals["AP50"] == pytest.approx([0.85, 1], abs=0.005)
