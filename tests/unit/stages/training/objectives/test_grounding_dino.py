"""The token loss and the training interface that `QuadrupleCriterion` uses, on tiny Grounding DINO models."""

import pytest
import torch
from PIL import Image
from transformers.image_transforms import center_to_corners_format

from lexidet.models.detectors.grounding_dino import FineTunedDetector
from lexidet.models.losses.query_losses import compute_token_loss


def test_the_token_loss_is_minimal_when_each_box_predicts_its_own_phrase():
    boxes = torch.tensor([[0, 0, 0.3, 0.3], [0.2, 0.1, 1, 1], [0.6, 0.6, 1, 1]])
    predicted_xyxy, target_xyxy = boxes[[1, 0, 2]], boxes[:2]
    positive_map = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 1]]).bool()
    logits = 20 * torch.cat([positive_map.flip(0), torch.zeros(1, 4)]) - 10
    losses, query_indices, target_indices = compute_token_loss(predicted_xyxy, logits, target_xyxy, positive_map)
    assert losses.max() < 1e-4 and (query_indices.tolist(), target_indices.tolist()) == ([0, 1], [1, 0])
    assert compute_token_loss(predicted_xyxy, logits.roll(1, 1), target_xyxy, positive_map)[0].sum() > 1


def test_the_training_forward_pass_matches_the_transformers_model(tiny_grounding_dino):
    detector, text = FineTunedDetector(f"{tiny_grounding_dino}@", "fp32", []), "Word1 word2. word3. " + "word4 " * 30
    input_ids, positive_map = detector.tokenize_phrases(text, [[[6, 11]], [[0, 5], [13, 18]], [[188, 193]]])
    assert [row.nonzero().flatten().tolist() for row in positive_map] == [[2], [1, 4], []] and len(input_ids) == 24
    pixels = torch.randn(1, 3, 128, 192).to(detector.device)
    actual = detector.run_forward(pixels, input_ids)
    expected = detector.model(pixel_values=pixels, input_ids=torch.tensor([input_ids]).to(detector.device))
    assert actual.logits[-1].allclose(expected.logits[0], atol=1e-5) and len(actual.boxes) == 3
    assert actual.boxes[-1].allclose(center_to_corners_format(expected.pred_boxes[0]), atol=1e-5)


@pytest.mark.parametrize("size", [(600, 10), (1000, 4), (1, 1), (3, 5000)])
def test_extreme_aspect_ratios_are_accepted(tiny_grounding_dino, size):
    detector = FineTunedDetector(f"{tiny_grounding_dino}@", "fp32", [])
    pixels, original_size = detector.preprocess_image(Image.new("RGB", size, "gray"))
    assert original_size == size and len(detector.detect_batch([(pixels, size)], ["word1"], 0)[0])
    assert detector.run_forward(pixels, detector.tokenize_phrases("word1.", [])[0]).boxes[-1].isfinite().all()
