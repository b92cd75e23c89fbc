import pytest

from lexidet.stages.training.min_boxes import count_required_boxes


@pytest.mark.parametrize(
    "model_boxes, human_boxes, image_count, expected",
    [
        (1, 0, 6, False),
        (0, 1, 6, False),
        (1, 0, 22, False),
        (5, 0, 5000, False),
        (0, 3, 5000, True),
        (8, 0, 9, True),
        (500, 0, 200_000, True),
    ],
)
def test_the_required_boxes_grow_with_the_images(model_boxes, human_boxes, image_count, expected):
    assert (model_boxes + human_boxes >= count_required_boxes(image_count, human_boxes)) == expected
