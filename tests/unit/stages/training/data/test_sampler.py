import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lexidet.stages.training.data.sampler import DeterministicSampler


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([0, 0.2, 0.25, 0.5, 1]))
def test_pools_mix_in_the_requested_ratio_and_each_is_sampled_evenly(annotated_count, unannotated_count, fraction):
    image_count = annotated_count + unannotated_count
    sampler = DeterministicSampler(np.arange(image_count) < annotated_count, fraction, 2, 0)
    sample_counts = np.bincount([sampler[position][0] for position in range(100)], minlength=image_count)
    assert sample_counts[:annotated_count].sum() == round(100 * fraction)
    assert np.ptp(sample_counts[:annotated_count]) <= 1 and np.ptp(sample_counts[annotated_count:]) <= 1
