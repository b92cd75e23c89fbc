"""Zero-shot AP on the LVIS images with all of its classes, nearly all of which are unseen in training."""

import argparse
import json
import tempfile
from pathlib import Path

from common import COCO_ROOT, DATA_ROOT, describe_machine

from lexidet.models.detectors.native import Detector
from lexidet.schemas.formats.coco import get_file_name
from lexidet.schemas.metrics import score_files
from lexidet.schemas.scoring.reports import format_metric_lines
from lexidet.tests.support.coco_documents import to_coco

ANNOTATION_PATH = DATA_ROOT / "lvis/lvis_v0.5_val.json"


def evaluate_zero_shot(detector: Detector) -> str:
    lvis = json.loads(ANNOTATION_PATH.read_text())
    names, rows = [category["name"] for category in lvis["categories"]], []
    for image in lvis["images"]:
        # The last 16 characters are COCO's image id and ".jpg".
        predictions = detector.predict(COCO_ROOT / "val" / get_file_name(image)[-16:], names, 0.0001)
        rows.append(
            {"name": get_file_name(image), "width": image["width"], "height": image["height"], "boxes": predictions}
        )
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(to_coco(rows, names), file)
        file.flush()
        return "\n  ".join(format_metric_lines(score_files(ANNOTATION_PATH, Path(file.name), draws=200)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="RUN|MODEL")
    print(describe_machine())
    for model in parser.parse_args().models:
        print(f"{model}\n  {evaluate_zero_shot(Detector.load(model))}", flush=True)
