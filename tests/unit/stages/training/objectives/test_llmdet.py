import pytest
import torch

from lexidet.stages.training.data.transforms import AugmentedView
from lexidet.stages.training.objectives.llmdet import LEADING_DETERMINER_PATTERN, get_box_phrases, undo_conflicting_flip


@pytest.mark.parametrize(
    ("caption", "grounding_text", "is_flipped"),
    [
        ("A dog on the LEFT.", "dog.", False),
        ("A dog.", "the rightmost dog.", False),
        ("A bright, upright leftover.", "dog.", True),
    ],
)
def test_a_view_is_not_flipped_if_a_text_mentions_left_or_right(caption, grounding_text, is_flipped):
    row = {"caption": caption, "grounding": {"caption": grounding_text}}
    view = undo_conflicting_flip(AugmentedView("ab", bytes, 64, 3), row)
    assert view.is_flipped == is_flipped and view.view_index >= 2


def test_a_region_target_is_its_phrase_without_the_determiner():
    regions = [
        {"phrase": "Two dogs", "bbox": [[0, 0, 20, 50], [30, 0, 50, 50]]},
        {"phrase": "an ant", "bbox": [[80, 0, 100, 50]]},
    ]
    row = {"width": 100, "height": 50, "grounding": {"regions": regions}}
    flipped_view = AugmentedView("ab", bytes, 64, 1)
    phrases = get_box_phrases(row, flipped_view, torch.tensor([[0, 0, 0.2, 1], [0.5, 0, 0.7, 1]]))
    assert [LEADING_DETERMINER_PATTERN.sub("", phrase) for phrase in phrases] == ["ant", "dogs"]
