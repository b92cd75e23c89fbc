"""`set-aside.json`: the files and human boxes that a run excluded or altered, and the notes that summarize it."""

from collections import Counter
from typing import Any

from ...schemas import rows
from ...schemas.io.atomic import write_json
from ...schemas.io.fingerprints import compute_fingerprint
from ...schemas.io.text import read_json
from ...schemas.records import KEPT, read_rows
from ..graph.jobs import JobGraph
from ..storage.publishing import publish_files

EXCLUSIONS_FILE = "set-aside.json"
MAX_LISTED_FILES = 3


def collect_run_notes(job_graph: JobGraph) -> list[str]:
    """Publish `set-aside.json`, and return a line for each of its nonzero counts, followed by the plan's notes."""
    if not job_graph.is_done(rows.INGEST):
        return []
    store = job_graph.store
    proposal_fingerprints = job_graph.is_done(rows.PROPOSE) and job_graph.fingerprints[rows.PROPOSE]
    cache_key = compute_fingerprint(job_graph.fingerprints[rows.INGEST], proposal_fingerprints, job_graph.classes)
    cached_path = store.cache_directory / "notes" / cache_key / EXCLUSIONS_FILE
    if not cached_path.exists():
        write_json(cached_path, _collect_exclusions(job_graph, bool(proposal_fingerprints)))
    publishing_notes = publish_files(store, "set-aside", {EXCLUSIONS_FILE: cached_path})
    if lines := _format_exclusions(read_json(cached_path)):
        lines.append(f"All are listed in {store.directory / EXCLUSIONS_FILE}")
    return [*lines, *publishing_notes, *job_graph.plan.notes]


def _format_exclusions(exclusions: dict[str, Any]) -> list[str]:
    def count_boxes(key: str) -> int:
        return sum(exclusions[key].values())

    counts = {
        "Files excluded": len(exclusions["files"]),
        "Human boxes excluded (zero area, or annotated at another aspect ratio)": count_boxes("unusable_boxes"),
        "Human boxes excluded (not of the run's classes)": count_boxes("other_classes"),
        "Human boxes clipped to the image": count_boxes("clipped_boxes"),
        "Human boxes marked as crowds": count_boxes("crowd_boxes"),
        "Annotated images with no box": len(exclusions["empty_images"]),
        "Images with more objects than the proposer could box": len(exclusions["capped"]),
    }
    lines = [f"{description}: {count}" for description, count in counts.items() if count]
    lines[1:1] = [f"  {file['name']!r}: {file['reason']}" for file in exclusions["files"][:MAX_LISTED_FILES]]
    return lines


def _read_saturated_ids(job_graph: JobGraph, shard: str) -> set[str]:
    path = job_graph.get_result_path(rows.PROPOSE, shard)
    return {row["id"] for row in read_rows(path, ["id", "is_saturated"]) if row["is_saturated"]}


def _collect_exclusions(job_graph: JobGraph, has_proposals: bool) -> dict[str, Any]:
    files, class_counts, saturated_images, empty_images = [], Counter[str](), [], []
    box_counts: dict[str, dict[str, int]] = {"unusable_boxes": {}, "clipped_boxes": {}, "crowd_boxes": {}}
    for shard in job_graph.plan.shards:
        saturated_ids = _read_saturated_ids(job_graph, shard.name) if has_proposals else ()
        images: list[rows.IngestRow] = read_rows(job_graph.get_result_path(rows.INGEST, shard.name))
        for image in images:
            name, boxes = image["name"], image.get("boxes")
            if (status := image.get("status")) != KEPT:
                files.append({"from": shard.origin, "name": name, "status": status, "reason": image.get("reason")})
                continue
            class_counts.update(boxes.name if shard.origin == "source" else ())
            image_counts = image["unusable_boxes"], image["clipped_boxes"], int(boxes.crowd.sum())
            for counts_by_image, count in zip(box_counts.values(), image_counts, strict=True):
                if count:
                    counts_by_image[name] = count
            if image["complete"] and not len(boxes):
                empty_images.append(name)
            if image["id"] in saturated_ids:
                saturated_images.append(name)
    other_classes = {name: class_counts[name] for name in sorted(class_counts.keys() - set(job_graph.classes))}
    return {
        "files": files,
        **box_counts,
        "empty_images": empty_images,
        "other_classes": other_classes,
        "capped": saturated_images,
    }
