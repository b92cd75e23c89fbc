"""Mosaics and phrase boxes in the training targets."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from lexidet.schemas.boxes import Boxes
from lexidet.stages.training.data.targets import GroundingSample, build_mosaics, get_phrase_boxes


@given(st.integers(0, 2**32))
def test_a_mosaic_moves_its_boxes_with_its_pixels(seed):
    pixels = torch.zeros(2, 96, 96, 3, dtype=torch.uint8)
    pixels[0, 24:72, 12:60, 0] = 255
    samples = [
        GroundingSample(Boxes.from_xyxy([12 / 96, 0.25, 60 / 96, 0.75]), np.array([True, True])),
        GroundingSample(Boxes.from_xyxy(), np.array([True, False])),
    ]
    for canvas, sample in zip(*build_mosaics(pixels, samples, np.random.default_rng(seed)), strict=True):
        red_mask, box_mask = canvas[..., 0].numpy() > 127, np.zeros((96, 96), bool)
        for left, top, right, bottom in (96 * sample.boxes.xyxy).round().astype(int):
            box_mask[top:bottom, left:right] = True
        assert (red_mask ^ box_mask).sum() <= 0.1 * red_mask.sum() + 20
        assert sample.supervised_mask[0] and (not sample.supervised_mask[1] or len(sample.boxes) or not red_mask.any())


def test_only_phrases_without_a_class_become_phrase_boxes():
    regions = [{"phrase": "dogs", "bbox": [[0, 0, 5, 5]]}, {"phrase": "a red hat", "bbox": [[0, 0, 10, 5]]}]
    row = {
        "width": 10,
        "height": 10,
        "boxes": Boxes.from_xyxy([0, 0, 5, 5], name="dog"),
        "grounding": {"regions": regions},
    }
    boxes = get_phrase_boxes(row)
    assert boxes.name.tolist() == ["a red hat"] and boxes.xyxy.tolist() == [[0, 0, 1, 0.5]]
