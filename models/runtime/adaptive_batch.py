"""Batches whose size halves when the GPU runs out of memory."""

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby

import torch

from ...schemas.errors import LexidetError

CPU_BATCH_SIZE, MIN_GPU_BATCH_SIZE, MAX_GPU_BATCH_SIZE = 1, 4, 64


def get_image_batch_size(device: torch.device) -> int:
    """Return the images per forward pass. A GPU is mostly idle at batch size 1; a CPU gains nothing from more."""
    if device.type != "cuda":
        return CPU_BATCH_SIZE
    memory_gb = torch.cuda.get_device_properties(device).total_memory / 1e9
    return min(max(2 ** int(math.log2(memory_gb)), MIN_GPU_BATCH_SIZE), MAX_GPU_BATCH_SIZE)  # about one for each GB


class AdaptiveBatchRunner:
    """Halves `batch_size` after each out-of-memory error, and never raises it again."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size

    def map_batches[Result](self, process_batch: Callable[[slice], Result], item_count: int) -> Iterator[Result]:
        """Yield the result of `process_batch` for consecutive slices of `item_count` items.

        A slice that runs out of memory is retried, so `process_batch` must have no side effect in that case.
        """
        start = 0
        while start < item_count:
            batch_slice = slice(start, min(start + self.batch_size, item_count))
            try:
                result = process_batch(batch_slice)
            except torch.OutOfMemoryError as error:
                if batch_slice.stop - start == 1:
                    raise LexidetError(
                        "CUDA out of memory at batch_size=1; lower the stage's `size` setting or raise `ray.gpus`"
                    ) from error
                self.batch_size = (batch_slice.stop - start) // 2
            else:
                yield result
                start = batch_slice.stop
                continue
            # The exception, and the tensors that its traceback references, are released only after the `except` block.
            logging.warning("CUDA out of memory; continuing with batch_size=%d", self.batch_size)
            torch.cuda.empty_cache()

    def map_batches_by_shape[Item, Result](
        self,
        process_batch: Callable[[list[Item]], Result],
        items: Sequence[Item],
        get_shape: Callable[[Item], Hashable],
    ) -> Iterator[Result]:
        """Yield the result of `process_batch` for batches of consecutive `items` that have the same shape."""
        for same_shape_items in (list(group) for _, group in groupby(items, get_shape)):
            yield from self.map_batches(
                lambda batch_slice, same_shape_items=same_shape_items: process_batch(same_shape_items[batch_slice]),
                len(same_shape_items),
            )
