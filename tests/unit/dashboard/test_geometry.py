import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lexidet.dashboard.geometry import compute_crop_region


@given(st.lists(st.floats(0, 1), min_size=4, max_size=4), st.integers(1, 9000), st.integers(1, 9000))
def test_crop_region_contains_its_box_and_lies_in_the_image(coordinates, width, height):
    (x1, x2), (y1, y2) = sorted(coordinates[:2]), sorted(coordinates[2:])
    region = np.array(compute_crop_region({"x1": x1, "y1": y1, "x2": x2, "y2": y2, "width": width, "height": height}))
    assert (region[:2] >= 0).all() and (region[2:] <= 1).all() and (region[2:] > region[:2]).all()
    assert (region[:2] <= np.add([x1, y1], 1e-4)).all() and (region[2:] >= np.subtract([x2, y2], 1e-4)).all()
