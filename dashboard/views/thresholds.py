"""The Thresholds page: box counts, precision and recall at each threshold, and saving one to the run's settings."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from ...pipeline.storage.run_store import RunStore
from ...schemas import rows
from ...schemas.settings import DEFAULT_THRESHOLD
from ..data.index import RunIndex
from ..data.tables import TableRow
from ..data.threshold_sweep import MIN_THRESHOLD, THRESHOLD_INDICES, THRESHOLD_STEPS
from ..data.watcher import Snapshot
from ..geometry import format_polyline
from .common import TemplateContext

PREVIEW_IMAGE_COUNT = 8
BOXES_SQL = "matched_boxes JOIN matched_images USING (image_key) WHERE predictor = $1 AND coalesce(name = $2, true)"
ThresholdStage = Literal["label", "ground"]


class ThresholdsQuery(BaseModel):
    stage: ThresholdStage = "label"
    split: Literal["val", "train"] | None = None  # the split whose human boxes are the ground truth
    concept: str | None = None
    saved: bool = False


class ThresholdUpdate(BaseModel):
    stage: ThresholdStage
    threshold: Annotated[float, Field(ge=0, le=1)] | None  # with None, `label` fits a threshold to each class


def save_threshold(store: RunStore, body: bytes) -> None:
    update = ThresholdUpdate.model_validate_json(body)
    with store.acquire_command_lock():
        plan = store.load_plan()
        settings = plan.request.settings.apply_overrides({f"{update.stage}.threshold": update.threshold})
        store.save_plan(plan.model_copy(update={"request": plan.request.model_copy(update={"settings": settings})}))


def build_context(snapshot: Snapshot, query: ThresholdsQuery) -> TemplateContext:
    index, job_graph = snapshot.index, snapshot.results.job_graph
    current_threshold = job_graph.settings.get_value(f"{query.stage}.threshold")
    subset_sizes = index.query_rows(
        "SELECT count(*) FILTER (in_source_sample) AS source, count(*) FILTER (is_annotated AND split = 'val') AS val, "
        "count(*) FILTER (is_annotated AND split = 'train') AS train FROM matched_images WHERE predictor = ?",
        query.stage,
    )[0]
    split, sample_size = query.split or ("val" if subset_sizes["val"] else "train"), subset_sizes["source"]
    counts = _query_box_counts(index, query, split)
    ground_truth_count = counts[..., -1].sum()
    image_count = index.query_value("SELECT coalesce(sum(image_count), 0) FROM shards")

    def compute_metrics(threshold: float | None, kept_counts: np.ndarray) -> dict[str, Any]:
        box_count, evaluated_count, true_positive_count, _ = kept_counts
        return {
            "threshold": threshold,
            "box_count": box_count * image_count / sample_size if sample_size else None,
            "boxes_per_image": box_count / sample_size if sample_size else None,
            "precision": true_positive_count / evaluated_count if evaluated_count else None,
            "recall": true_positive_count / ground_truth_count if ground_truth_count else None,
            "f1": 2 * true_positive_count / (evaluated_count + ground_truth_count) if ground_truth_count else None,
        }

    points = [compute_metrics(step / THRESHOLD_STEPS, counts[step:].sum((0, 1))) for step in THRESHOLD_INDICES]

    def format_curve(metric_name: str, max_value: float | None = None) -> str:
        curve = [(point["threshold"], point[metric_name]) for point in points]
        return format_polyline(curve, (MIN_THRESHOLD, 1), (0, max_value or 1))

    return {
        "points": points,
        "polylines": {  # by CSS class, in drawing order
            "series-3": format_curve("boxes_per_image", points[0]["boxes_per_image"]),
            "series-2": format_curve("recall"),
            "series-1": format_curve("precision"),
        },
        "current_point": compute_metrics(current_threshold, counts[:, 1].sum(0)),
        "initial_threshold": DEFAULT_THRESHOLD if current_threshold is None else current_threshold,
        "best_point": max(points, key=lambda point: point["f1"]) if ground_truth_count else None,
        "subset_sizes": subset_sizes,
        "split": split,
        "ground_truth_count": ground_truth_count,
        "is_estimate": sample_size < image_count,
        "preview_images": _query_preview_images(index, query, split),
        "can_calibrate": query.stage == "label" and bool(job_graph.steps.keys() & {rows.ADAPT, rows.CALIBRATE}),
    }


def _query_box_counts(index: RunIndex, query: ThresholdsQuery, split: str) -> np.ndarray:
    """Return counts of shape (`max_threshold` bin, `confident`, 4).

    The last axis counts predictions in the source sample, evaluated predictions, true positives and ground-truth boxes.
    """
    sql = f"""
        SELECT least(floor(max_threshold * {THRESHOLD_STEPS} + 1e-9), {THRESHOLD_STEPS})::INT AS bin_index,
            confident::INT AS confident_index,
            [
                count(*) FILTER (in_source_sample AND NOT is_ground_truth),
                count(is_true_positive) FILTER (split = $3),
                count(*) FILTER (is_true_positive AND split = $3),
                count(*) FILTER (is_ground_truth AND split = $3)
            ] AS counts
        FROM {BOXES_SQL} GROUP BY 1, 2"""
    counts = np.zeros((THRESHOLD_STEPS + 1, 2, 4))
    for row in index.query_rows(sql, query.stage, query.concept, split):
        counts[row["bin_index"], row["confident_index"]] = row["counts"]
    return counts


def _query_preview_images(index: RunIndex, query: ThresholdsQuery, split: str) -> list[TableRow]:
    """Return up to `PREVIEW_IMAGE_COUNT` images with their `boxes`, preferring the annotated images of `split`."""
    keys_sql = (
        f"SELECT DISTINCT image_key, is_annotated AND split = $3 FROM {BOXES_SQL} "
        f"ORDER BY 2 DESC, image_key LIMIT {PREVIEW_IMAGE_COUNT}"
    )
    image_keys = [row["image_key"] for row in index.query_rows(keys_sql, query.stage, query.concept, split)] or [""]
    boxes_sql = f"FROM {BOXES_SQL} AND image_key IN $3 ORDER BY score DESC"
    boxes = index.query_rows(boxes_sql, query.stage, query.concept, image_keys)
    boxes_by_image = ([box for box in boxes if box["image_key"] == image_key] for image_key in image_keys)
    return [image_boxes[0] | {"boxes": image_boxes} for image_boxes in boxes_by_image if image_boxes]
