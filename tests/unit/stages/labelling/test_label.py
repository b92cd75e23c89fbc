"""Class probabilities, candidates and caption scores in the `label` step."""

import math

import numpy as np
import pytest

from lexidet.models.encoders.zero_shot import LOGIT_SCALE, ZeroShotClassifier
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.settings import LabelSettings
from lexidet.stages.labelling.label import (
    compute_caption_score,
    compute_class_probabilities,
    label_proposals,
    select_top_classes,
)


@pytest.mark.parametrize(("completion", "expected"), [(True, [0.25, 0.5]), (False, [0, 0.5])])
def test_without_completion_only_mentioned_classes_have_a_probability(completion, expected):
    settings = LabelSettings(caption_weight=math.log(2), completion=completion)
    assert compute_class_probabilities(np.zeros((1, 3)), [1], settings)[0].tolist() == pytest.approx(expected)


def test_a_label_is_not_suppressed_by_the_second_class_of_another_proposal():
    proposals = Boxes.from_xyxy([[0, 0, 10, 10], [0, 0, 10, 9]], objectness=1)
    probabilities, class_names = np.array([[0.55, 0.45], [0.1, 0.4]]), np.array(["cat", "dog"], dtype=object)
    boxes = label_proposals(proposals, probabilities, class_names, np.full(2, 0.35), LabelSettings())
    assert boxes.name[boxes.confident].tolist() == ["cat", "dog"]


@pytest.mark.parametrize("row_count", [0, 30])
def test_top_classes_are_those_of_a_stable_sort(row_count):
    probabilities = np.random.default_rng(0).random((row_count, 9)).round(1)
    values, class_indices = select_top_classes(probabilities, 4)
    np.testing.assert_equal(class_indices, np.argsort(-probabilities, kind="stable")[:, :4])
    np.testing.assert_equal(values, -np.sort(-probabilities)[:, :4])


@pytest.mark.parametrize(("prompt_count", "reference_similarity"), [(3, 0), (14, 0.04)])
def test_a_caption_is_scored_against_the_tenth_most_similar_prompt(prompt_count, reference_similarity):
    prompts, no_examples = np.arange(prompt_count)[:, None] / 100, np.zeros((0, 1))
    classifier = ZeroShotClassifier(
        1, prompts, np.zeros(prompt_count), np.zeros(prompt_count, int), no_examples, np.zeros(0, int)
    )
    caption_embedding = np.array([reference_similarity + math.log(3) / LOGIT_SCALE])
    assert compute_caption_score(classifier, np.ones(1), caption_embedding) == pytest.approx(0.75)
