import numpy as np

from lexidet.dashboard.views.shards import detect_outliers


def test_only_values_far_from_the_median_are_outliers():
    values = np.random.default_rng(0).normal(6, 0.4, 2000)
    values[:3] = 0.5, 12, np.nan
    assert detect_outliers(values).tolist() == [-1, 1] + [0] * 1998
    assert not detect_outliers(np.array([512.0] * 20 + [511])).any()
