import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexidet.schemas.formats.shapes import enclose_ellipse, enclose_points


@given(st.floats(0.1, 50), st.floats(0.1, 50), st.floats(-360, 360))
def test_an_ellipse_has_the_box_of_its_outline(radius_x, radius_y, degrees):
    rotation = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    angles = map(math.radians, range(360))
    outline = [complex(radius_x * math.cos(angle), radius_y * math.sin(angle)) * rotation for angle in angles]
    expected = enclose_points((point.real, point.imag) for point in outline)
    assert enclose_ellipse((0, 0), (radius_x, radius_y), degrees) == pytest.approx(expected, abs=0.01)
