"""The `label` step with detectors: apply what human input has taught, the thresholds and NMS to the fused scores."""

from collections import Counter
from pathlib import PurePath

import numpy as np

from ....models.hub import strip_revision
from ....schemas import rows
from ....schemas.settings import Settings
from ...job import Job
from ..classifier_inputs import read_calibration_rows
from ..label import read_thresholds
from .adapt import read_automatic_thresholds
from .learning.human_fit import HumanCorrection
from .postprocess import add_detector_scores, select_boxes
from .scored_boxes import parse_fusion_row


class FusedLabelStep:
    name = rows.LABEL

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.detector_names = shorten_names([*settings.propose.detectors, *settings.propose.grounders])

    def run(self, job: Job) -> list[rows.LabelRow]:
        correction, class_names = load_correction(job), np.array(job.classes, dtype=object)
        thresholds = read_thresholds(job, self.settings.label, read_automatic_thresholds(job.inputs[rows.ADAPT][0]))
        label_rows = []
        for fusion_row in job.read_rows(rows.FUSE):
            row = rows.LabelRow(id=fusion_row["id"], boxes=fusion_row["boxes"])
            if len(row["boxes"]):
                scored, features = parse_fusion_row(fusion_row)
                scored = correction.apply(scored, features) if correction else scored
                selection = select_boxes(scored, class_names, thresholds, self.settings.label)
                row["boxes"] = add_detector_scores(selection, scored, self.detector_names)
            if (caption_score := fusion_row.get("caption_score")) is not None:
                row["caption_score"] = caption_score
            label_rows.append(row)
        job.report_progress(len(label_rows))
        return label_rows


def load_correction(job: Job) -> HumanCorrection | None:
    fitted = {index: row for index, row in enumerate(read_calibration_rows(job)) if row.get("correction")}
    if not fitted:
        return None
    weights, edges = ([row.get(key) for row in fitted.values()] for key in ("correction", "edges"))
    return HumanCorrection(np.array(list(fitted)), np.array(weights, np.float32), np.reshape(edges, (-1, 2, 2)))  # type: ignore[arg-type]


def shorten_names(models: list[str]) -> list[str]:
    """Return a distinct name for each of `models`, without its owner, revision or local path."""
    names, counts = [], Counter[str]()
    for name in (PurePath(strip_revision(model)).name for model in models):
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return names
