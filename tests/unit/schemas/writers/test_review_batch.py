import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexidet.schemas.boxes import Boxes
from lexidet.schemas.writers import review_batch


def test_a_rotated_box_is_read_as_its_enclosing_box(tmp_path):
    coco = {
        "images": [{"id": 1, "file_name": "a", "width": 200, "height": 100}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [100, 40, 40, 20], "attributes": {"rotation": 90}}],
    }
    value = {"x": 50, "y": 40, "width": 20, "height": 20, "rotation": 90, "rectanglelabels": ["cat"]}
    region = {"type": "rectanglelabels", "original_width": 200, "original_height": 100, "value": value}
    tasks = [{"data": {"image": "a"}, "annotations": [{"result": [region]}]}]
    for contents, corners in ((coco, [110, 30, 130, 70]), (tasks, [80, 40, 100, 80])):
        (tmp_path / "export.json").write_text(json.dumps(contents))
        assert review_batch.read_reviewed_images(tmp_path / "export.json")[0].boxes.xyxy[0] == pytest.approx(corners)


@given(st.lists(st.tuples(*[st.floats(0, 4000)] * 4), max_size=5))
def test_unedited_boxes_are_detected_as_unchanged(tmp_path_factory, xywh):
    directory = tmp_path_factory.getbasetemp()
    image = {"id": "a" * 24, "name": "day 1/Café #7?.PNG", "width": 8000, "height": 8000}
    image["boxes"] = review_batch.round_coordinates(Boxes.from_xywh(xywh, name="cat"))
    image["name"] = review_batch.format_review_image_name(1, image, "jpg")
    assert image["name"].endswith("-Café__7_.jpg")
    (directory / image["name"]).touch()
    review_batch.write_cvat(directory / "cvat.zip", [image], ["cat"], directory)
    assert not review_batch.read_reviewed_images(directory / "cvat.zip")[0].is_changed
