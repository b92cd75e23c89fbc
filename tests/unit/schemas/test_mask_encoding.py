"""Mask encoding and mask AP."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from lexidet.schemas import masks
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.scoring.mask_metrics import compute_mask_metrics


@given(st.integers(0, 2**32), st.integers(0, 19), st.integers(0, 9), st.integers(1, 20), st.integers(1, 10))
def test_encoded_logits_decode_as_in_pycocotools(seed, left, top, width, height):
    right, bottom = min(left + width, 20), min(top + height, 10)
    logits = np.random.default_rng(seed).normal(size=(bottom - top, right - left)).astype(np.float32)
    expected = np.zeros((10, 20), bool)
    expected[top:bottom, left:right] = logits > 0
    encoded_mask = masks.encode_logits(logits, np.array([left, top, right, bottom]), (20, 10))
    assert (coco_mask.decode(json.loads(encoded_mask)) == expected).all()
    assert (Boxes.from_xyxy([0, 0, 1, 1], mask=encoded_mask).masks()[0] == expected).all()


def test_polygons_round_trip_and_mask_ap_compares_shapes():
    xywh, triangle = [10, 20, 40, 60], [[10, 20, 50, 80, 10, 80]]
    mask = masks.encode_polygons(triangle, xywh)
    assert masks.to_coco_segmentation(mask, xywh) == triangle
    assert masks.rasterize_mask(mask, 8)[6, 1] == 1 == masks.rasterize_mask(masks.flip_mask(mask), 8)[6, 6]
    ground_truth = Boxes.from_xywh(xywh, name="sail", mask=mask)
    for predicted_mask, expected_ap in ((mask, 1), (masks.flip_mask(mask), 0)):
        detections = Boxes.from_xywh(xywh, name="sail", mask=predicted_mask, score=0.9)
        assert compute_mask_metrics([ground_truth], [detections], [(100, 100)], ["hull", "sail"]) == pytest.approx(
            {"AP": expected_ap, "AP50": expected_ap}
        )
