"""The review loop: export the most uncertain images to an annotation tool, and import its corrections."""

import heapq
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ...schemas import rows
from ...schemas.class_names import get_name_key
from ...schemas.corrections import Correction, CorrectionBox, add_corrections, read_corrections
from ...schemas.errors import LexidetError
from ...schemas.images.decoding import encode_portable_image, read_verified_bytes
from ...schemas.io import overwrite_guard
from ...schemas.io.object_store import require_supported_scheme
from ...schemas.records import KEPT, Row, read_rows
from ...schemas.writers import review_batch
from ...stages.ingest import transform_boxes_to_upright
from ..graph.jobs import JobGraph
from ..planning.correction_matching import compute_pixel_hash, require_applied_corrections
from ..planning.plan import SourceOrigin
from ..storage.run_store import RunStore
from .exporting import require_outside_sources
from .labels import LabeledImage, find_labeling_step, iterate_labeled_images, make_stale_labels_error
from .review_selection import select_uncertain_images, suggest_boxes


def export_for_review(run: str | Path, output_directory: str | Path, count: int, held_out: bool = False) -> int:
    """Write a review batch for CVAT and Label Studio to `output_directory`, and return its image count.

    With `held_out`, images are sampled at random, since accuracy on uncertain images would be a biased estimate.
    """
    job_graph = JobGraph(RunStore(run))
    output_directory = resolve_batch_directory(job_graph, output_directory)
    if not job_graph.is_done(rows.INGEST) or not find_labeling_step(job_graph):
        raise make_stale_labels_error(job_graph)
    classes = job_graph.classes
    corrections = read_corrections(job_graph.store.directory, job_graph.plan.correction_aliases)
    if any(correction.verdicts for correction in corrections.values()):  # a batch without them would overrule them
        require_applied_corrections(job_graph.store, job_graph.plan)

    def is_fully_annotated(image: LabeledImage) -> bool:
        corrected_classes = corrections[image["id"]].complete if image["id"] in corrections else ()
        return set(classes) <= {*image["complete"], *corrected_classes}

    candidates = (
        image
        for image in iterate_labeled_images(job_graph, min_score=0)
        if image["split"] == ("val" if held_out else "train") and not is_fully_annotated(image)
    )
    if held_out:
        sampled_images = heapq.nsmallest(count, candidates, lambda image: image["id"])
        selected: list[LabeledImage] = [{**image, "boxes": suggest_boxes(image["boxes"])} for image in sampled_images]
    else:
        read_vectors = partial(read_image_vectors, job_graph) if job_graph.is_done(rows.EMBED) else None
        selected = select_uncertain_images(candidates, count, read_vectors)
    if not selected:
        split_name = "held-out" if held_out else "training"
        raise LexidetError(
            f"the source of {job_graph.store.directory} has no {split_name} image that is not fully annotated"
        )
    write_review_batch(job_graph, [(image, "source") for image in selected], classes, output_directory)
    return len(selected)


def read_image_vectors(job_graph: JobGraph, ids: list[str]) -> np.ndarray:
    paths, id_set = (job_graph.get_result_path(rows.EMBED, shard) for shard in job_graph.shards), set(ids)
    vectors = {
        row["id"]: row["image_vector"] for path in paths for row in read_rows(path, ["id", "image_vector"], id_set)
    }
    return np.stack([vectors[image_id] for image_id in ids], dtype=np.float32)


def resolve_batch_directory(job_graph: JobGraph, output_directory: str | Path) -> Path:
    output_directory = overwrite_guard.resolve_output_path(output_directory)
    require_outside_sources(job_graph, output_directory)
    overwrite_guard.require_replaceable_directory(output_directory)
    return output_directory


def write_review_batch(
    job_graph: JobGraph, images: Sequence[tuple[Row, SourceOrigin]], classes: list[str], output_directory: Path
) -> None:
    """Write `images` in order, each with its `boxes`, for a reviewer who annotates `classes`."""
    with overwrite_guard.replace_directory(output_directory) as staging:
        (image_directory := staging / "images").mkdir()
        entries = []
        for rank, (image, origin) in enumerate(images, 1):
            suffix, data = encode_portable_image(
                read_verified_bytes(job_graph.plan.roots[origin], image), image["format"], image["is_upright_rgb"]
            )
            boxes = image["boxes"][image["boxes"].match_names(classes) & ~image["boxes"].crowd]
            entries.append(entry := {**image, "boxes": review_batch.round_coordinates(boxes)})
            entry["name"] = review_batch.format_review_image_name(rank, entry, suffix)
            (image_directory / entry["name"]).write_bytes(data)
        review_batch.write_cvat(staging / "cvat.zip", entries, classes, image_directory)
        review_batch.write_label_studio(staging / "label-studio.json", entries, classes, image_directory)


@dataclass(frozen=True)
class CorrectionImportResult:
    image_count: int
    box_count: int
    file: Path | None
    notes: list[str]  # on skipped images and unknown classes


def import_corrections(run: str | Path, path: str | Path, all_checked: bool = False) -> CorrectionImportResult:
    """Store the corrections that an annotation tool exported to `path`, for the next `resume`.

    Model boxes become human boxes only in images that were submitted or changed, or in all if `all_checked` is set.
    """
    require_supported_scheme(path)
    store, path = RunStore(run), Path(path).expanduser()
    job_graph, reviewed_images = JobGraph(store), review_batch.read_reviewed_images(path)
    images = read_ingested_images(job_graph, {record.id for record in reviewed_images if record.id})
    if not images:
        raise LexidetError(f"{path} has no image that `lexidet review --to` wrote for {store.directory}")
    existing = read_corrections(store.directory, job_graph.plan.correction_aliases)
    imported = {}
    skip_counts = Counter()
    unknown_classes = set()
    classes = set(map(get_name_key, job_graph.classes))
    for record in reviewed_images:
        if record.id not in images:
            skip_counts["not of this run"] += 1
        elif record.is_reviewed is False:
            skip_counts["skipped or not submitted"] += 1
        elif not (record.is_reviewed or record.is_changed or all_checked):
            skip_counts["unchanged; if all were reviewed, add --all-checked"] += 1
        else:
            correction = _build_correction(record, images[record.id], path)
            if record.id in existing and not _has_new_annotations(
                existing[record.id], correction, bool(record.is_reviewed or record.is_changed)
            ):
                skip_counts["already imported"] += 1
            else:
                imported[record.id] = correction.model_copy(
                    update={"pixel_hash": read_pixel_hash(job_graph, images[record.id])}
                )
                unknown_classes |= {box.name for box in correction.boxes if get_name_key(box.name) not in classes}
    notes = [f"Ignored {count} images: {reason}" for reason, count in skip_counts.items()]
    if unknown_classes:
        notes.append(
            f"Kept, but unused until they are classes of the run: {', '.join(map(repr, sorted(unknown_classes)))}"
        )
    file = add_corrections(store.directory, imported) if imported else None
    return CorrectionImportResult(len(imported), sum(len(record.boxes) for record in imported.values()), file, notes)


def read_pixel_hash(job_graph: JobGraph, image: rows.IngestRow) -> str | None:
    """Return the image's pixel hash, or None if its file is unreadable, which must not prevent an import."""
    for root in job_graph.plan.roots.values():
        with suppress(LexidetError):
            return compute_pixel_hash(read_verified_bytes(root, image))
    return None


def _has_new_annotations(existing: Correction, correction: Correction, is_reviewed: bool) -> bool:
    """Return whether `correction` adds classes, or reviewed changes. Unreviewed boxes never replace `existing`."""
    added_classes = set(map(get_name_key, correction.complete)) - set(map(get_name_key, existing.complete))
    return bool(added_classes) or (is_reviewed and correction.merge_earlier(existing).boxes != existing.boxes)


def read_ingested_images(job_graph: JobGraph, ids: set[str]) -> dict[str, rows.IngestRow]:
    if not job_graph.is_done(rows.INGEST):
        raise LexidetError(f"ingest is unfinished in {job_graph.store.directory}; run `lexidet resume` first")
    paths = (job_graph.get_result_path(rows.INGEST, shard) for shard in job_graph.shards)
    return {row["id"]: row for path in paths for row in read_rows(path, ids=ids) if row["status"] == KEPT}


def _build_correction(reviewed: review_batch.ReviewedImage, image: rows.IngestRow, path: Path) -> Correction:
    size = image["width"], image["height"]
    transformed = transform_boxes_to_upright(reviewed.boxes, reviewed.size or size, size, orientation=1)
    if transformed is None:
        raise LexidetError(f"{path}: {reviewed.file_name} has the size {reviewed.size}, but {image['name']} has {size}")
    boxes = review_batch.round_coordinates(transformed.clip_to_image(*size))
    return Correction(
        name=image["name"],
        complete=list(dict.fromkeys([*reviewed.complete, *boxes.name])),
        boxes=[CorrectionBox.model_validate(box) for box in boxes[boxes.has_area()].to_records()],
    )
