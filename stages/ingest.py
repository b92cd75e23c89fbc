"""The `ingest` step: validate each image by decoding it, and transform its human boxes to the upright image."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..schemas import rows
from ..schemas.boxes import Boxes
from ..schemas.corrections import apply_correction
from ..schemas.images.decoding import BadImageError, decode_image
from ..schemas.images.orientation import orient_normalized_xyxy
from ..schemas.records import DROPPED, FAILED, CorruptFileError, Row, read_column_names, read_rows
from ..schemas.samples import reindex_phrases
from ..schemas.settings import Settings
from ..schemas.verdicts import apply_decisions
from .job import Job

CLIP_TOLERANCE_PIXELS = 0.05  # a box that exceeds the image by no more than this is not counted as clipped
ASPECT_RATIO_TOLERANCE = 0.02
PIXEL_COLUMNS = ("width", "height", "format", "orientation", "is_upright_rgb")  # those that need a decode


class ExcludedRow(rows.ImageRow):
    """A file that was dropped or failed."""

    name: str


class IngestStep:
    name = rows.INGEST

    def __init__(self, settings: Settings) -> None:
        pass

    def run(self, job: Job) -> list[rows.IngestRow | ExcludedRow]:
        listing_rows: list[rows.ListingRow] = read_rows(job.inputs[rows.LISTING][0])
        ingest_rows, known_properties = [], read_known_properties(job)
        for listing_row in listing_rows:
            ingest_rows.append(ingest_image(job, listing_row, known_properties.get(listing_row["id"])))
            reason = f"exact copy of {listing_row['name']}"
            ingest_rows += [
                ExcludedRow(id=listing_row["id"], name=name, status=DROPPED, reason=reason)
                for name in listing_row["copies"]
            ]
            job.report_progress(1)
        return ingest_rows


def read_known_properties(job: Job) -> dict[str, Row]:
    """Return the `PIXEL_COLUMNS` of the shard's latest earlier result by id, so that new boxes decode no image."""
    with suppress(CorruptFileError, FileNotFoundError):
        path = max(job.previous_results, key=lambda path: path.stat().st_mtime_ns, default=None)
        if path and set(PIXEL_COLUMNS) <= set(read_column_names(path)):
            return {row["id"]: row for row in read_rows(path, ["id", *PIXEL_COLUMNS]) if row["orientation"]}
    return {}


def ingest_image(job: Job, listing_row: rows.ListingRow, properties: Row | None) -> rows.IngestRow | ExcludedRow:
    image_id, name = listing_row["id"], listing_row["name"]
    if listing_row["unreadable"]:
        return ExcludedRow(id=image_id, name=name, status=FAILED, reason=listing_row["unreadable"])
    if reason := listing_row.get("excluded"):
        return ExcludedRow(id=image_id, name=name, status=DROPPED, reason=reason)
    if properties is None:
        try:
            image = decode_image(job.read_image_bytes(listing_row), 1)  # a JPEG is read whole, at an eighth of its size
        except BadImageError as error:
            return ExcludedRow(id=image_id, name=name, status=FAILED, reason=str(error))
        values = *image.size, image.format, image.orientation, image.is_upright_rgb
        properties = dict(zip(PIXEL_COLUMNS, values, strict=True))
    return build_ingest_row(listing_row, properties)


def build_ingest_row(listing_row: rows.ListingRow, properties: Row) -> rows.IngestRow:
    """Return the row of a readable image, given its `PIXEL_COLUMNS` in `properties`."""
    size, boxes = (properties["width"], properties["height"]), listing_row["boxes"]
    if listing_row["has_normalized_boxes"]:
        boxes = replace(boxes, xyxy=boxes.xyxy * [*size, *size])
    upright_boxes = transform_boxes_to_upright(boxes, listing_row["size"] or size, size, properties["orientation"])
    clipped_boxes, is_clipped = clip_boxes(upright_boxes or Boxes.from_xyxy(), size)
    is_valid = clipped_boxes.has_area()
    row: rows.IngestRow = {
        "id": listing_row["id"],
        "name": listing_row["name"],
        "width": size[0],
        "height": size[1],
        "format": properties["format"],
        "orientation": properties["orientation"],
        "is_upright_rgb": properties["is_upright_rgb"],
        "split": listing_row["split"],
        "texts": listing_row["texts"],
        "boxes": clipped_boxes[is_valid],
        "complete": [] if upright_boxes is None else listing_row["complete"],
        "unusable_boxes": len(boxes) - int(is_valid.sum()),
        "clipped_boxes": int((is_clipped & is_valid).sum()),
    }
    if correction := listing_row.get("correction"):
        row["boxes"] = apply_correction(row["boxes"], correction)
        row["complete"] = list(dict.fromkeys(row["complete"] + correction["complete"]))
        if records := correction.get("decisions"):
            row["decisions"] = Boxes.from_records(records)
            row["boxes"] = apply_decisions(row["boxes"], row["decisions"])
    if upright_boxes and (phrases := reindex_phrases(listing_row.get("phrases") or (), clipped_boxes, row["boxes"])):
        row["phrases"] = phrases
    if member := listing_row.get("member"):
        row["member"] = member
    if frequencies := listing_row.get("frequencies"):
        row["frequencies"] = frequencies
    return row


def clip_boxes(boxes: Boxes, image_size: tuple[int, int]) -> tuple[Boxes, np.ndarray]:
    """Return `boxes` clipped to the image, and an (N,) mask of those that changed.

    These lose their instance masks, which are stored relative to the unclipped box.
    """
    clipped_boxes = boxes.clip_to_image(*image_size)
    is_clipped = np.abs(clipped_boxes.xyxy - boxes.xyxy).max(axis=1) > CLIP_TOLERANCE_PIXELS
    return replace(clipped_boxes, mask=np.where(is_clipped, "", boxes.mask)), is_clipped


def transform_boxes_to_upright(
    boxes: Boxes, annotation_size: tuple[int, int], upright_size: tuple[int, int], orientation: int
) -> Boxes | None:
    """Return `boxes` in pixels of the upright image, or None if `annotation_size` has another aspect ratio."""
    if tuple(annotation_size) != upright_size:
        normalized_xyxy = boxes.xyxy / [*annotation_size, *annotation_size]
        aspect_ratio, (width, height) = annotation_size[0] / annotation_size[1], upright_size
        if not math.isclose(aspect_ratio, width / height, rel_tol=ASPECT_RATIO_TOLERANCE):
            is_transposed = orientation >= 5
            if not is_transposed or not math.isclose(aspect_ratio, height / width, rel_tol=ASPECT_RATIO_TOLERANCE):
                return None
            normalized_xyxy = orient_normalized_xyxy(normalized_xyxy, orientation)  # the annotation tool ignored EXIF
            boxes = replace(boxes, mask=np.full(len(boxes), "", dtype=object))
        area = boxes.area * math.prod(upright_size) / math.prod(annotation_size)
        boxes = replace(boxes, xyxy=normalized_xyxy * [*upright_size, *upright_size], area=area)
    return boxes
