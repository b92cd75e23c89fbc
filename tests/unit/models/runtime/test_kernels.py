"""The operations that replace a library's: NMS with fixed shapes, resizing, and linear layers in int8."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_iou, nms

from lexidet.models.ops import compute_nms_mask, compute_pairwise_iou
from lexidet.models.runtime.inference import compute_resize_shape, select_device
from lexidet.models.runtime.packed_linear import QuantizedLinear
from lexidet.models.runtime.views import crop_view, resize_views, to_view
from lexidet.stages.job import MAX_BATCH_PIXELS, split_batches


@given(st.integers(0, 10**6), st.sampled_from([0.5, 0.75]))
def test_nms_agrees_with_torchvision(seed, threshold):
    corners = torch.rand(2, 80, 4, generator=torch.Generator().manual_seed(seed))
    boxes, is_present = torch.cat([corners[..., :2], corners[..., :2] + corners[..., 2:]], -1), corners[..., 0] > 0.1
    iou = compute_pairwise_iou(boxes, boxes)
    assert torch.allclose(iou[1], box_iou(boxes[1], boxes[1]), atol=1e-5)
    indices = is_present[1].nonzero()[:, 0]
    expected = indices[nms(boxes[1, indices], -indices.float(), threshold)]
    assert compute_nms_mask(iou, is_present, threshold)[1].nonzero()[:, 0].equal(expected)


@pytest.mark.parametrize("size", [(64, 48), (900, 700)])
def test_resizing_agrees_with_pillow(coffee_image, size):
    window = (100, 50, 400, 300)
    pixels = resize_views([crop_view(to_view(coffee_image, select_device()), window)], size)[0].cpu().numpy()
    expected = np.asarray(coffee_image.crop(window).resize(size, Image.Resampling.BICUBIC), dtype=int)
    assert np.abs(pixels - expected).mean() < 0.5


def test_photos_have_few_input_shapes():
    sizes = [(640, height) for height in range(320, 641)]
    assert len({compute_resize_shape(size, 736, 32) for size in sizes}) == 3


@torch.inference_mode()
def test_int8_tolerates_outlier_channels_and_is_independent_of_the_batch():
    torch.manual_seed(0)
    linear, inputs = torch.nn.Linear(256, 64), torch.randn(2, 10, 256)
    inputs[..., 3] *= 50
    inputs[1] *= 1000
    inputs[0, 0] = 0
    quantized = QuantizedLinear(linear.weight, linear.bias)
    outputs, expected = quantized(inputs), linear(inputs)
    assert ((outputs - expected).norm(dim=-1) < 0.03 * expected.norm(dim=-1)).all()
    assert torch.allclose(quantized(inputs[:1]), outputs[:1], atol=1e-5)


@given(st.lists(st.integers(1, 12_000), max_size=20), st.integers(1, 8))
def test_batches_are_bounded_in_images_and_pixels(sides, batch_size):
    images = [{"width": side, "height": side} for side in sides]
    batches = list(split_batches(images, batch_size))
    assert sum(batches, []) == images and all(0 < len(batch) <= batch_size for batch in batches)
    assert all(len(batch) == 1 or sum(image["width"] ** 2 for image in batch) <= MAX_BATCH_PIXELS for batch in batches)
