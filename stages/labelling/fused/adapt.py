"""The `adapt` step: fit the references, probabilities and thresholds to a sample of the source, with no human box."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from ....models.encoders.zero_shot import compute_sigmoid
from ....schemas import rows
from ....schemas.io.atomic import write_json
from ....schemas.io.format_version import PUBLIC_FORMAT_VERSION
from ....schemas.records import read_job_statistics, read_rows
from ....schemas.settings import LabelSettings, Settings
from ...job import Job
from ..stored_images import iterate_stored_images
from .evidence import Evidence, EvidenceBuilder
from .postprocess import select_boxes
from .references import ReferenceSet, fit_references
from .scorer import FusedScorer
from .self_calibration import (
    OFFSET_WEIGHTS,
    SCORE_SCALE,
    ClassScores,
    choose_threshold,
    compute_class_statistics,
)


class AdaptStep:
    name = rows.ADAPT

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def run(self, job: Job) -> list[rows.AdaptationRow]:
        builder, limit = EvidenceBuilder(job, self.settings), self.settings.label.sample_images

        def iterate_sample() -> Iterator[Evidence]:
            """The sample is read twice, since its evidence for a large vocabulary would not fit in memory."""
            return map(builder.build_evidence, islice(iterate_stored_images(job), limit))

        image_count = min(sum(read_job_statistics(path).kept for path in job.inputs[rows.INGEST]), limit)
        references = fit_references(iterate_sample(), image_count)
        class_rows = calibrate_sample(iterate_sample(), references, len(job.classes), self.settings.label)
        classes = {name: {"threshold": row.get("threshold")} for name, row in zip(job.classes, class_rows, strict=True)}
        report = {"format": PUBLIC_FORMAT_VERSION, "images": image_count, "classes": classes}
        write_json(job.output_directory / "automatic-thresholds.json", report)
        return [*class_rows, rows.AdaptationRow(references=references.to_arrays() if references else [])]


def read_automatic_thresholds(path: Path) -> list[float]:
    return [row["threshold"] for row in read_rows(path, ["threshold"])[:-1]]


def calibrate_sample(
    images: Iterable[Evidence], references: ReferenceSet | None, class_count: int, settings: LabelSettings
) -> list[rows.AdaptationRow]:
    class_rows = []
    for boxes in collect_class_scores(images, references, class_count, settings):
        offset = float(compute_class_statistics(boxes) @ OFFSET_WEIGHTS)
        threshold = choose_threshold(compute_sigmoid(SCORE_SCALE * boxes.scores + offset))
        class_rows.append(rows.AdaptationRow(offset=offset, threshold=threshold))
    return class_rows


def collect_class_scores(
    images: Iterable[Evidence], references: ReferenceSet | None, class_count: int, settings: LabelSettings
) -> list[ClassScores]:
    scorer, parts = FusedScorer(references, np.zeros(class_count, np.float32)), [np.zeros((3, 0))]
    keys, thresholds = np.arange(class_count).astype(object), np.full(class_count, np.inf)
    settings = LabelSettings(min_score=0, nms_iou=settings.nms_iou)
    for evidence in images:
        if len(evidence.boxes):
            scored = scorer.score_boxes(evidence)
            _, indices, columns = select_boxes(scored, keys, thresholds, settings)
            classes, scores = scored.classes[columns], scored.logits[indices, columns] / SCORE_SCALE
            foreground = evidence.name_probabilities[indices].sum(1)
            parts.append(np.stack([classes, scores, np.log(foreground + 1e-12)]))
    table = np.hstack(parts)
    table = table[:, np.argsort(table[0], kind="stable")]
    return [
        ClassScores(*part) for part in np.split(table[1:], np.searchsorted(table[0], range(1, class_count)), axis=1)
    ]
