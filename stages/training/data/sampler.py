"""The order in which training visits a dataset."""

import math
from functools import lru_cache

import numpy as np


class DeterministicSampler:
    """Maps a position in the sample stream to an image and a view. It is stateless, so a resume sees the same data."""

    def __init__(self, is_annotated: np.ndarray, annotated_fraction: float | None, view_count: int, seed: int) -> None:
        """Draw `annotated_fraction` of the samples from the images with `is_annotated`, or uniformly if it is None."""
        self.view_count, self.seed = view_count, seed
        self.index_pools, self.first_pool_fraction = [np.arange(len(is_annotated))], 1.0
        if annotated_fraction is not None and is_annotated.any() and not is_annotated.all():
            self.index_pools = [np.flatnonzero(is_annotated), np.flatnonzero(~is_annotated)]
            self.first_pool_fraction = annotated_fraction

    def __getitem__(self, position: int) -> tuple[int, int]:
        """Return the row index and the view index of the sample at `position`."""
        first_pool_count = math.floor(position * self.first_pool_fraction)  # of the samples before `position`
        is_first_pool = math.floor((position + 1) * self.first_pool_fraction) > first_pool_count
        pool = self.index_pools[0 if is_first_pool else 1]
        epoch, offset = divmod(first_pool_count if is_first_pool else position - first_pool_count, len(pool))
        row_index = int(pool[_get_epoch_permutation(len(pool), self.seed, epoch)[offset]])
        return row_index, (row_index + epoch) % self.view_count


@lru_cache(maxsize=4)
def _get_epoch_permutation(image_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(image_count)
