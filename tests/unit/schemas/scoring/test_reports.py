"""Building and formatting evaluation reports."""

import pytest

from lexidet.schemas.boxes import Boxes
from lexidet.schemas.metrics import coco_metrics
from lexidet.schemas.scoring.protocols import COCO, LVIS, LVIS_FIXED
from lexidet.schemas.scoring.reports import format_markdown_report, format_summary_lines
from lexidet.schemas.settings import Settings
from lexidet.stages.evaluation.evaluate import EvaluateStep

from ....support.scoring_inputs import CLASSES, FIRST_BOX, SECOND_BOX


def test_report_on_lvis_images_uses_the_federated_protocols():
    images = [
        {
            "id": "a",
            "boxes": Boxes.from_xyxy([FIRST_BOX], name="cat"),
            "complete": ["dog"],
            "frequencies": [["cat", "r"]],
        },
        {
            "id": "b",
            "boxes": Boxes.from_xyxy([FIRST_BOX], name="dog"),
            "complete": ["dog"],
            "frequencies": [["dog", "f"]],
        },
    ]
    # The only false positive is the dog in "a": cats are not exhaustive in "a", and are unverified in "b".
    boxes = {
        "a": Boxes.from_xyxy([SECOND_BOX, FIRST_BOX, SECOND_BOX], name=["cat", "cat", "dog"], score=[0.9, 0.5, 0.9]),
        "b": Boxes.from_xyxy([SECOND_BOX, FIRST_BOX], name=["cat", "dog"], score=[0.9, 0.5]),
    }
    predictions = {"labels": boxes, "detector": {image["id"]: image["boxes"] for image in images}}
    report = EvaluateStep(Settings()).build_report(images, predictions, CLASSES, ["dog"])
    labels = report["results"]["labels"]
    assert [labels[name] for name in ("APr", "APc", "APf", "AP_novel")] == pytest.approx([1, None, 0.5, 0.5])
    assert report["differences"]["detector"]["fixed"]["AP"] == pytest.approx(0.25)
    for text in (format_markdown_report(report), "\n".join(format_summary_lines(report))):
        assert all(protocol.name in text for protocol in (LVIS, LVIS_FIXED, LVIS.to_conditioned(20)))


def test_results_without_a_protocol_take_that_of_the_report():
    cat = [Boxes.from_xyxy([FIRST_BOX], name="cat")]
    report = {"format": 1, "measure": "accuracy", "protocol": COCO.name, "images": 1, "boxes": 1}
    report["results"] = {"labels": coco_metrics(cat, cat, CLASSES)}
    assert list(format_summary_lines(report))[1:] == [
        f"{COCO.name}, in percent",
        "  labels, every candidate   AP50 100.0   AP 100.0",
    ]
