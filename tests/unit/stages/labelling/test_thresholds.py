"""Per-class score thresholds."""

from lexidet.schemas.boxes import Boxes
from lexidet.schemas.settings import DEFAULT_THRESHOLD
from lexidet.stages.labelling.thresholds import fit_thresholds


def test_the_threshold_maximizes_f1():
    xyxy = [[10 * index, 0, 10 * index + 8, 8] for index in range(9)]
    image = {"boxes": Boxes.from_xyxy(xyxy[:5], name="cat"), "complete": ["cat"]}
    predictions = Boxes.from_xyxy(
        [xyxy[index] for index in (0, 1, 0, 2, 3, 7, 8)], name="cat", score=[0.9, 0.8, 0.7, 0.6, 0.5, 0.3, 0.2]
    )
    unannotated_image = {"boxes": Boxes.from_xyxy(), "complete": ["dog"]}
    result = fit_thresholds(["cat"], [(image, predictions), (unannotated_image, predictions)])["cat"]
    assert result == {"threshold": 0.4, "fitted": True, "precision": 0.8, "recall": 0.8, "boxes": 5, "images": 1}
    result = fit_thresholds(["cat"], [({**image, "boxes": image["boxes"][:2]}, predictions)])["cat"]
    assert result["threshold"] == DEFAULT_THRESHOLD
