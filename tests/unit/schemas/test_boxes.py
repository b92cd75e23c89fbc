"""Storing boxes in Arrow columns."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lexidet.schemas.boxes import Boxes
from lexidet.schemas.records import read_rows, write_rows

box_lists = st.lists(st.tuples(st.tuples(*[st.floats(0, 1e4)] * 4), st.text(max_size=5), st.floats(0, 1)), max_size=4)


@given(st.lists(box_lists, min_size=1, max_size=4))
def test_boxes_and_vectors_round_trip_through_parquet(tmp_path_factory, boxes_per_image):
    path = tmp_path_factory.getbasetemp() / "rows.parquet"
    rows = [
        {
            "boxes": Boxes.from_records([dict(zip(("xyxy", "name", "score"), box, strict=True)) for box in boxes]),
            "vectors": np.ones((len(boxes), 3)),
        }
        for boxes in boxes_per_image
    ]
    write_rows(path, rows)
    for expected, actual in zip(rows, read_rows(path), strict=True):
        assert expected["boxes"].to_records() == actual["boxes"].to_records()
        assert np.array_equal(expected["vectors"], actual["vectors"])
