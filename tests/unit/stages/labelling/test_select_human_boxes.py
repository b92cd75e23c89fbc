from lexidet.schemas.boxes import Boxes
from lexidet.stages.labelling.select import merge_human_boxes


def test_models_complete_a_partly_annotated_class_without_duplicates():
    image = {"boxes": Boxes.from_xyxy([[0, 0, 10, 10]], name="cat"), "complete": []}
    predictions = Boxes.from_xyxy(
        [[1, 0, 10, 10], [1, 0, 10, 10], [20, 0, 30, 10]], name=["cat", "dog", "cat"], origin="label"
    )
    boxes = merge_human_boxes(image, predictions, ["cat", "dog"])
    assert list(zip(boxes.name, boxes.xyxy[:, 0], strict=True)) == [("cat", 0), ("dog", 1), ("cat", 20)]
