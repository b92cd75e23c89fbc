"""Halving the batch size after an out-of-memory error. The test marked `cuda` needs a GPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lexidet
from lexidet.models.encoders.region_encoder import ImageTextEncoder
from lexidet.models.runtime.adaptive_batch import AdaptiveBatchRunner
from lexidet.schemas.images.decoding import open_image
from lexidet.schemas.settings import Settings

from ....support.model_inputs import embed_boxes, limit_batch_size


@given(st.integers(0, 40), st.integers(1, 32), st.integers(1, 32))
def test_halving_processes_each_item_once(count, batch_size, capacity):
    def process_batch(batch_slice):
        if len(items := range(count)[batch_slice]) > capacity:
            raise torch.OutOfMemoryError
        return items

    batch_runner = AdaptiveBatchRunner(batch_size)
    assert [item for items in batch_runner.map_batches(process_batch, count) for item in items] == list(range(count))
    assert batch_runner.batch_size >= min(batch_size, capacity // 2)


def test_an_encoder_gives_the_same_embeddings_after_running_out_of_memory(tiny_model_settings, sample_image_directory):
    encoder = ImageTextEncoder(
        Settings().apply_overrides({**tiny_model_settings, "embed.view_gain": 0.001, "embed.precision": "fp32"}).embed
    )
    corners = torch.rand(12, 2, generator=torch.Generator().manual_seed(0)) * 0.8
    image = open_image(sample_image_directory / "astronaut.png").pixels
    boxes, prepare_pixels = torch.cat([corners, corners + 0.1], 1), encoder._prepare_pixels
    expected = embed_boxes(encoder, image, boxes)
    encoder._prepare_pixels = limit_batch_size(prepare_pixels, 2, lambda views, _: len(views))
    assert torch.allclose(embed_boxes(encoder, image, boxes), expected, atol=1e-3)
    assert encoder.view_batch_runner.batch_size <= 2
    encoder._prepare_pixels = limit_batch_size(prepare_pixels, 0, lambda views, _: len(views))
    with pytest.raises(lexidet.LexidetError, match="batch_size=1"):
        embed_boxes(encoder, image, boxes)


@pytest.mark.cuda
def test_real_out_of_memory_halves_the_batch():
    total_bytes, batch_runner = torch.cuda.get_device_properties(0).total_memory, AdaptiveBatchRunner(16)
    results = batch_runner.map_batches(
        lambda batch_slice: len(
            torch.empty(batch_slice.stop - batch_slice.start, total_bytes // 7, dtype=torch.uint8, device="cuda")
        ),
        16,
    )
    assert sum(results) == 16 and batch_runner.batch_size <= 4
