"""The Errors page: the highest-scoring false positives and the largest false negatives on validation images."""

from typing import Literal

from pydantic import BaseModel

from ..data.tables import TableRow
from ..data.watcher import Snapshot
from .common import TemplateContext

MAX_BOXES = 12  # of each kind
DETECTION_MIN_SCORE = 0.25  # the default of `predict --min-score`
PREDICTOR_TITLES = {"detect": "the detector", "label": "the labeller"}


class ErrorsQuery(BaseModel):
    predictor: Literal["detect", "label"] | None = None
    concept: str | None = None


def build_context(snapshot: Snapshot, query: ErrorsQuery) -> TemplateContext:
    predictor_rows = snapshot.index.query_rows(
        "SELECT predictor, bool_or(is_annotated) AS is_annotated FROM matched_images WHERE split = 'val' GROUP BY 1"
    )
    # Without human boxes, only the detector can be evaluated: against the labeller.
    is_annotated_by_predictor = {
        row["predictor"]: row["is_annotated"]
        for row in predictor_rows
        if row["is_annotated"] or row["predictor"] == "detect"
    }
    predictor = query.predictor or ("detect" if "detect" in is_annotated_by_predictor else "label")
    is_annotated = is_annotated_by_predictor.get(predictor, True)
    reported_condition = f"score >= {DETECTION_MIN_SCORE}" if predictor == "detect" else "confident"

    def query_top_boxes(condition: str, order_column: str) -> list[TableRow]:
        return snapshot.index.query_rows(
            "FROM matched_boxes JOIN matched_images USING (image_key) "
            "WHERE predictor = ? AND split = 'val' AND is_annotated = ? AND coalesce(name = ?, true) "
            f"AND {condition} ORDER BY {order_column} DESC, image_key LIMIT {MAX_BOXES}",
            predictor,
            is_annotated,
            query.concept,
        )

    false_positives = query_top_boxes(f"NOT is_true_positive AND {reported_condition}", "score")
    ground_truth = snapshot.index.query_rows(
        "FROM matched_boxes WHERE is_ground_truth AND image_key IN ?",
        [box["image_key"] for box in false_positives] or [""],
    )
    for box in false_positives:
        box["ground_truth"] = [
            target
            for target in ground_truth
            if (target["image_key"], target["name"]) == (box["image_key"], box["name"])
        ]
    return {
        "predictor": predictor,
        "predictor_titles": {
            name: title for name, title in PREDICTOR_TITLES.items() if name in is_annotated_by_predictor
        },
        "is_annotated": is_annotated,
        "false_positives": false_positives,
        "false_negatives": query_top_boxes(f"is_ground_truth AND NOT {reported_condition}", "size"),
    }
