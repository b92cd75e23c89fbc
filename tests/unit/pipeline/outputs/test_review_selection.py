import numpy as np
import pytest

from lexidet.pipeline.outputs.review_selection import compute_uncertainty, select_uncertain_images, suggest_boxes
from lexidet.schemas.boxes import Boxes


def test_uncertain_images_come_first_and_no_class_fills_the_batch():
    def make_row(image_id, name, score):
        return {"id": image_id, "boxes": Boxes.from_xyxy([0, 0, 9, 9], name=name, score=score, origin="label")}

    images = [make_row("confident", "cat", 0.99), make_row("dog", "dog", 0.5)]
    images += [make_row(f"cat{index}", "cat", 0.4) for index in range(5)]
    assert [entry["id"] for entry in select_uncertain_images(images, 3)] == ["cat4", "dog", "cat3"]


def test_an_image_that_resembles_a_chosen_one_is_passed_over():
    boxes = Boxes.from_xyxy([0, 0, 9, 9], name="cat", score=0.5, origin="label")
    vectors = {"a": [0, 1.0], "b": [1.0, 0], "c": [1.0, 0]}
    images = [{"id": image_id, "boxes": boxes} for image_id in vectors]
    selected = select_uncertain_images(images, 2, lambda ids: np.array([vectors[image_id] for image_id in ids]))
    assert [image["id"] for image in selected] == ["c", "a"]


def test_disagreement_between_labellers_raises_the_uncertainty():
    agreed, disputed = (
        Boxes.from_xyxy([0, 0, 9, 9], score=0.5, origin="label", name_score=score, detector_scores='{"owl": 0.81}')
        for score in (0.9, 0.1)
    )
    assert compute_uncertainty(disputed) == pytest.approx(1.8 * compute_uncertainty(agreed))


def test_suggest_boxes_adds_deduplicated_top_candidates_below_the_minimum_label_count():
    xyxy = [[0, 0, 9, 9], [0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]]
    columns = {"name": ["cat", "dog", "cat", "cat"], "score": [0.1, 0.09, 0.06, 0.01], "origin": "label"}
    assert suggest_boxes(Boxes.from_xyxy(xyxy, confident=False, **columns)).score.tolist() == [0.1, 0.06]
    assert len(suggest_boxes(Boxes.from_xyxy(xyxy, confident=[True, True, False, True], **columns))) == 3
    assert len(suggest_boxes(Boxes.from_xyxy())) == 0
