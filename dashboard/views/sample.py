"""The page of one image: its boxes, grounding phrases and caption, and the reason each box was kept or dropped."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from pydantic import BaseModel

from ...schemas import rows
from ...schemas.box_matching import match_boxes
from ...schemas.boxes import HUMAN, Boxes
from ...schemas.class_names import class_name_to_prompt
from ...schemas.errors import LexidetError
from ...schemas.quadruples import build_grounding
from ...schemas.records import Row
from ...schemas.samples import NO_BOXES
from ...schemas.verdicts import compute_decided_mask
from ..data.results import RunResults
from ..data.tables import XYXY_COLUMNS, TableRow
from ..data.watcher import Snapshot
from .common import TemplateContext

MAX_DROPPED_BOXES = 25


class SampleQuery(BaseModel):
    shard: str
    id: str


def build_context(snapshot: Snapshot, query: SampleQuery) -> TemplateContext:
    results, image_ids = snapshot.results, {query.id}
    if not (images := results.read_labeled_images(query.shard, image_ids)):
        raise LexidetError(f"Shard {query.shard} has no such image")
    image, step_name = images[0], results.find_labeling_step(query.shard)
    boxes: Boxes = image["boxes"]
    labels = boxes[boxes.confident]
    # The thresholds that stale boxes were computed with are unknown.
    thresholds = {} if results.is_stale(step_name, query.shard) else _collect_thresholds(results)
    grounding = build_grounding({**image, "boxes": image["human_boxes"]}, labels)
    box_phrases = {(*xyxy, region["phrase"]) for region in grounding["regions"] for xyxy in region["bbox"]}
    box_rows: list[dict[str, Any]] = [
        box | {"reason": _explain_decision(box, thresholds)} for box in boxes.to_records()
    ]
    if label_row := results.read_kept_rows(rows.LABEL, query.shard, image_ids).get(query.id):
        box_rows += _iterate_removed_labels(image, label_row["boxes"], step_name)
    box_rows.sort(key=lambda box: (not box["confident"], -box["score"]))
    for box in box_rows:
        box |= zip(XYXY_COLUMNS, np.divide(box["xyxy"], (image["width"], image["height"]) * 2), strict=True)
        box["phrases"] = sorted(phrase for *xyxy, phrase in box_phrases if xyxy == box["xyxy"] and box["confident"])
        box["phrase"] = next((phrase for phrase in box["phrases"] if phrase != class_name_to_prompt(box["name"])), None)
    return {
        "image": image,
        "boxes": box_rows[: len(labels) + MAX_DROPPED_BOXES],
        "kept_count": len(labels),
        "dropped_count": len(box_rows) - len(labels),
        "grounding_spans": list(_split_into_spans(grounding)),
    }


def _collect_thresholds(results: RunResults) -> dict[tuple[str, str], float]:
    """Return the current thresholds by origin and class."""
    thresholds = {("label", name): threshold for name, threshold in results.label_thresholds.items()}
    return thresholds | {("ground", name): results.job_graph.settings.ground.threshold for name in results.concepts}


def _explain_decision(box: Row, thresholds: dict[tuple[str, str], float]) -> str:
    is_kept, origin = box["confident"], box["origin"]
    if origin == HUMAN:
        return "Human crowd annotation" if box["crowd"] else "Human annotation"
    if origin == "mine":
        return f"The trained detector {'accepted' if is_kept else 'rejected'} it in mining"
    if box.get(f"{origin}_score", box["score"]) != box["score"]:  # fusion changed the score
        source_scores = (
            f"{source} scored it {box[field]:.2f}" if field in box else f"{source} did not detect it"
            for source, field in (("The encoder", "label_score"), ("the grounder", "ground_score"))
        )
        return f"{' and '.join(source_scores)}: {'a label' if is_kept else 'only a candidate'} after fusion"
    if (threshold := thresholds.get((origin, box["name"]))) is None:
        return "A label under the earlier settings" if is_kept else "Only a candidate under the earlier settings"
    if box["score"] >= threshold:
        return f"Reaches the threshold of {threshold:.2f}" if is_kept else "Another class scores higher on this box"
    return "The top box of a class that the image has" if is_kept else f"Below the threshold of {threshold:.2f}"


def _iterate_removed_labels(image: Row, label_boxes: Boxes, step_name: str | None) -> Iterator[TableRow]:
    """Yield the confident `label_boxes` that are not among the image's final boxes, even as candidates."""
    final_boxes: Boxes = image["boxes"]
    labels = label_boxes[label_boxes.confident]
    labels = labels[match_boxes(labels, final_boxes[final_boxes.origin != HUMAN]) < 0]
    decided_mask = compute_decided_mask(labels, image.get("decisions") or NO_BOXES, final_boxes.name.tolist())
    for box, is_decided in zip(labels.to_records(), decided_mask, strict=True):
        if box["name"] in image["complete"]:
            reason = "This class is exhaustively annotated in this image"
        elif is_decided:
            reason = "Rejected or replaced by a verdict"
        elif step_name == rows.MINE:
            reason = "Not a candidate in mining"
        else:
            reason = "Suppressed by a human box or a higher-ranked box"
        yield box | {"confident": False, "reason": reason}


def _split_into_spans(grounding: Row) -> Iterator[tuple[str, str | None]]:
    """Yield consecutive substrings of the grounding text, each with the phrase that it belongs to, if any."""
    phrase_by_offset: list[str | None] = [None] * len(grounding["caption"])
    for region in grounding["regions"]:
        for start, end in region["tokens_positive"]:
            phrase_by_offset[start:end] = [region["phrase"]] * (end - start)
    for phrase, pairs in groupby(zip(grounding["caption"], phrase_by_offset, strict=False), lambda pair: pair[1]):
        yield "".join(character for character, _ in pairs), phrase
