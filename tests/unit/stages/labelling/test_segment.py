"""From a grid of mask logits to a label's polygons and box."""

import json

import numpy as np
import pytest

from lexidet.schemas.masks import rasterize_mask
from lexidet.stages.labelling.segment import fit_mask

SIZE = (400, 200)


def draw_logits(*rectangles):
    """Return a 100 x 100 grid over the image. Each rectangle is xyxy in cells, and inverts what it covers."""
    logits = np.full((100, 100), -5.0, np.float32)
    for left, top, right, bottom in rectangles:
        logits[top:bottom, left:right] *= -1
    return logits


@pytest.mark.parametrize(
    ("xyxy", "tighten", "expected"),
    [
        ([72, 36, 248, 124], True, [76, 38, 244, 122]),
        ([72, 36, 248, 124], False, [72, 36, 248, 124]),
        ([0, 0, 400, 200], True, [0, 0, 400, 200]),  # the mask disagrees with the label
    ],
)
def test_a_box_moves_half_way_to_a_mask_that_nearly_fills_it(xyxy, tighten, expected):
    box, mask = fit_mask(draw_logits((20, 20, 60, 60)), np.array(xyxy, float), SIZE, tighten)
    assert box == pytest.approx(expected, abs=0.5)
    assert rasterize_mask(mask, 64).mean() * np.prod(box[2:] - box[:2]) == pytest.approx(160 * 80, rel=0.03)


def test_separate_parts_are_kept_and_holes_and_specks_are_not():
    logits = draw_logits((0, 0, 40, 100), (10, 30, 30, 70), (60, 0, 100, 100), (49, 49, 51, 51))
    _, mask = fit_mask(logits, np.array([0, 0, *SIZE], float), SIZE, False)
    assert len(json.loads(mask)) == 2 and rasterize_mask(mask, 64).mean() == pytest.approx(0.8, abs=0.02)


def test_no_positive_logit_gives_no_mask():
    box, mask = fit_mask(draw_logits(), np.array([10.0, 10, 50, 50]), SIZE, True)
    assert (box.tolist(), mask) == ([10, 10, 50, 50], "")
