from lexidet.schemas.boxes import Boxes
from lexidet.schemas.corrections import apply_correction


def test_an_unchanged_box_keeps_its_mask():
    source = Boxes.from_xyxy([[1.004, 1, 9, 9], [20, 20, 30, 30]], name="cat", mask=["first", "second"])
    corrected_boxes = [{"name": "cat", "xyxy": corners} for corners in ([1, 1, 9, 9], [20, 20, 30, 31])]
    boxes = apply_correction(source, {"complete": ["cat"], "boxes": corrected_boxes})
    assert (boxes.mask.tolist(), boxes.xyxy[:, 3].tolist()) == (["", "first"], [31, 9])
