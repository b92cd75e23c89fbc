"""Calibrated class logits of an image's boxes, from the class names alone."""

from dataclasses import dataclass

import numpy as np

from ....schemas import rows
from ...job import Job
from .evidence import Evidence
from .postprocess import vote_boxes
from .ranking import compute_ranking_scores, select_classes
from .references import ReferenceSet
from .scored_boxes import ScoredBoxes
from .self_calibration import SCORE_SCALE


@dataclass(frozen=True)
class FusedScorer:
    references: ReferenceSet | None  # None if the sample has no box
    offsets: np.ndarray  # (C,)

    @classmethod
    def load(cls, job: Job) -> FusedScorer:
        *class_rows, last_row = job.read_rows(rows.ADAPT)
        references = ReferenceSet.from_arrays(arrays) if (arrays := last_row.get("references")) else None
        return cls(references, np.array([row.get("offset") for row in class_rows], np.float32))

    def score_boxes(self, evidence: Evidence) -> ScoredBoxes:
        """Score an image that has boxes, for its most probable classes."""
        classes = select_classes(evidence)
        logits = SCORE_SCALE * compute_ranking_scores(evidence, self.references, classes) + self.offsets[classes]
        return ScoredBoxes.from_evidence(evidence, classes, logits, vote_boxes(evidence, logits))
