"""MarvelOVD's mining, assignment and reweighting, against values computed manually."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lexidet.models.losses.marvelovd_mining import assign_proposals, compute_mining_scores
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.settings import MiningSettings
from lexidet.stages.training.data.dataset import SampleTargets
from lexidet.stages.training.objectives.marvelovd import MarvelOvdObjective, is_candidate, mine_candidates


def test_novelty_is_divided_by_the_image_maximum_or_min_novelty():
    novel_mask, clip_scores = torch.tensor([False, True, True]), torch.tensor([0.9, 1.0])
    probability = torch.tensor([[0.1, 0.5, 0.3, 0.1], [0.1, 0.1, 0.1, 0.7]])  # novelty 0.8 and 0.2
    assert compute_mining_scores(probability, novel_mask, clip_scores, 0.5, 0.5).tolist() == pytest.approx(
        [0.95, 0.625]
    )
    assert compute_mining_scores(probability[1:], novel_mask, clip_scores[1:], 0.5, 0).tolist() == pytest.approx([1])
    assert compute_mining_scores(probability[1:], novel_mask, clip_scores[1:], 0.5, 0.5).tolist() == pytest.approx(
        [0.7]
    )
    assert compute_mining_scores(probability[:0], novel_mask, clip_scores[:0], 0.5, 0).tolist() == []


def test_stratified_assignment_gives_human_boxes_priority():
    boxes, is_human = torch.tensor([[0.0, 0, 10, 6], [0, 0, 10, 9]]), torch.tensor([True, False])
    proposals = torch.tensor([[0.0, 0, 10, 10], [0, 3, 10, 10], [0, 8, 10, 10]])  # IoU 0.6 0.9; 0.3 0.6; 0 0.1
    assert assign_proposals(proposals, boxes, is_human, stratified=True).tolist() == [0, 1, -1]
    assert assign_proposals(proposals, boxes, is_human, stratified=False).tolist() == [1, 1, -1]


@pytest.mark.parametrize(
    ("overrides", "is_burned_in", "labels", "weights"),
    [
        # The pseudo-label scores (1 + 0.1 / 0.8) / 2 and is rejected. The candidate scores (0.8 + 1) / 2 = 0.9 and is
        # accepted, so a proposal on it with background probability 0.4 has the weight 2 * (0.9 + 0.6) / 2.
        ({}, True, [0, 2, 1, 2, 1], [1, 0, 1.7, 1, 1.5]),
        ({"reweight": False}, True, [0, 2, 1, 2, 1], [1, 0, 1, 1, 1]),
        ({}, False, [0, 1, 2, 1, 2], [1, 1, 0, 1, 1]),
        ({"online": False}, True, [0, 1, 2, 1, 2], [1, 1.1, 0, 1.5, 1]),
    ],
)
def test_a_mining_step_gives_the_expected_labels_and_weights(overrides, is_burned_in, labels, weights):
    """The boxes: a human one, a false pseudo-label whose score of 1 must not make it human, and a true candidate."""
    xyxy = [[0, 0, 0.2, 0.2], [0.4, 0.4, 0.6, 0.6], [0.8, 0.8, 1, 1]]
    boxes = Boxes.from_xyxy(xyxy, origin=["human", "label", "label"], score=[1, 1, 0.8])
    boxes, complete_mask = replace(boxes, confident=np.array([True, True, False])), torch.tensor([True, False])
    probability = torch.tensor([[1, 0, 0], [0, 0.1, 0.9], [0, 0.8, 0.2], [0, 0.5, 0.5], [0, 0.6, 0.4]])
    objective = MarvelOvdObjective(None, torch.eye(2), MiningSettings(threshold=0.85, **overrides), 1)
    sample, regions = (
        SampleTargets(boxes, torch.tensor([0, 1, 1]), complete_mask, complete_mask),
        torch.tensor(xyxy + xyxy[1:]),
    )
    assignment = objective.assign_targets(sample, regions, probability, is_burned_in)
    assert assignment[0].tolist() == labels and assignment[1].tolist() == pytest.approx(weights)
    assert assignment[2].xyxy.equal(regions[[0, labels.index(1)]])
    assert is_candidate(boxes, objective.settings).tolist() == [False, True, True]


def test_a_candidate_at_min_score_is_mined_only_if_the_detector_agrees():
    settings = MiningSettings()
    boxes = Boxes.from_xyxy([[0, 0, 1, 1]] * 2, origin="label", score=settings.min_score, confident=False)
    assert is_candidate(boxes, settings).all()
    probability = torch.tensor([[0.0, 1, 0], [0, 0, 1]])  # of a base class, a novel class and background
    is_accepted, _ = mine_candidates(boxes, probability, torch.tensor([False, True]), settings)
    assert is_accepted.tolist() == [True, False]
