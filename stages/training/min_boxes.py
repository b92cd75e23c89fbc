"""The minimum number of boxes that a training step requires."""

import math

MIN_BOXES = 3  # also the number of human boxes that suffices for any number of images
MAX_REQUIRED_BOXES = 100


def count_required_boxes(image_count: int, human_box_count: int) -> int:
    """Return the square root of `image_count`, clamped to [`MIN_BOXES`, `MAX_REQUIRED_BOXES`].

    The minimum grows with `image_count` because the number of a model's false positives does.
    """
    if human_box_count >= MIN_BOXES:
        return MIN_BOXES
    return min(max(math.ceil(math.sqrt(image_count)), MIN_BOXES), MAX_REQUIRED_BOXES)
