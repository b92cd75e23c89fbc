"""The rule of `ground.one_box`."""

from lexidet.schemas.boxes import Boxes
from lexidet.stages.labelling.ground_queries import keep_top_box_per_class


def test_the_top_box_of_each_class_is_confident_at_any_score():
    boxes = Boxes.from_xyxy([[0, 0, 9, 9]] * 3, name=["cup", "cup", "cat"], score=[0.9, 0.8, 0.01], confident=False)
    top_boxes = keep_top_box_per_class(boxes)
    assert top_boxes.score.tolist() == [0.9, 0.01] and top_boxes.confident.all()
