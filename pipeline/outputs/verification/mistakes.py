"""Rank the likely mistakes in a run's human boxes."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ....schemas import rows
from ....schemas.errors import LexidetError
from ....stages.labelling.fused.learning.calibrate import make_image_filter
from ....stages.labelling.fused.learning.cross_validation import fit_folds, list_annotated_classes
from ....stages.labelling.fused.learning.mistakes import BoxMistake, MistakeKind, find_image_mistakes
from ....stages.labelling.fused.learning.targets import AnnotatedImage, read_annotated_images
from ...graph.jobs import JobGraph
from ...planning.correction_matching import require_applied_corrections
from ...planning.plan import SourceOrigin
from ...storage.run_store import RunStore
from ..review_loop import read_ingested_images, resolve_batch_directory, write_review_batch
from .crops import Crop
from .pool import require_fused_scores

FOLD_COUNT = 8
REASONS = {
    "missing": "looks like an unannotated {predicted_name!r}",
    "swapped": "is annotated as {name!r}, but looks like {predicted_name!r}",
    "loose": "fits its {name!r} poorly",
}


@dataclass(frozen=True)
class Mistake:
    kind: MistakeKind
    score: float  # in [0, 1]
    reason: str
    crop: Crop  # the human box, or the predicted one if it is missing
    prediction: Crop


def find_mistakes(run: str | Path, count: int = 100) -> list[Mistake]:
    """Return the `count` likeliest mistakes in the annotated images, each from a fit that did not see its image."""
    job_graph = JobGraph(RunStore(run))
    require_applied_corrections(job_graph.store, job_graph.plan)
    return heapq.nlargest(count, _iterate_mistakes(job_graph), lambda mistake: mistake.score)


def export_mistakes(run: str | Path, output_directory: str | Path, count: int) -> int:
    """Write a review batch of the images with the `count` likeliest mistakes, and return its image count."""
    job_graph = JobGraph(RunStore(run))
    output_directory = resolve_batch_directory(job_graph, output_directory)
    if not (shard_by_id := {mistake.crop.image_id: mistake.crop.shard for mistake in find_mistakes(run, count)}):
        raise LexidetError(f"no likely mistake was found in the human boxes of {job_graph.store.directory}")
    images = read_ingested_images(job_graph, set(shard_by_id))
    # An import makes an image complete for every class of the batch, so the batch has only the annotated ones.
    complete_names = {name for image in images.values() for name in image["complete"]}
    entries: list[tuple[rows.IngestRow, SourceOrigin]] = [
        (images[image_id], job_graph.shards[shard].origin) for image_id, shard in shard_by_id.items()
    ]
    classes = [name for name in job_graph.classes if name in complete_names]
    write_review_batch(job_graph, entries, classes, output_directory)
    return len(entries)


def _iterate_mistakes(job_graph: JobGraph) -> Iterator[Mistake]:
    require_fused_scores(job_graph)

    def read_images(shard: str, is_selected: Callable[[rows.IngestRow], bool]) -> list[AnnotatedImage]:
        images = filter(is_selected, job_graph.read_rows(rows.INGEST, shard))
        return read_annotated_images(job_graph.get_result_path(rows.FUSE, shard), images)

    names, is_fitted = job_graph.classes, make_image_filter(job_graph.settings.label.fit_images)
    images = [image for shard in job_graph.list_shards("annotated") for image in read_images(shard.name, is_fitted)]
    classes = list_annotated_classes((image.row for image in images), names)
    if sum(bool(image.row["complete"]) for image in images) < 2 or not len(classes):
        raise LexidetError(f"{job_graph.store.directory} has fewer than 2 annotated training images to learn from")
    _, folds = fit_folds(images, classes, [names[index] for index in classes], FOLD_COUNT)
    fold_by_id = {image.row["id"]: folds[index % len(folds)] for index, image in enumerate(images)}
    del images
    for shard in job_graph.shards:
        for image, scored, features in read_images(shard, lambda image: bool(image["complete"])):
            scored = fold_by_id.get(image["id"], folds[0]).apply(scored, features)
            yield from (_describe_mistake(image, shard, entry) for entry in find_image_mistakes(image, scored, names))


def _describe_mistake(image: rows.IngestRow, shard: str, mistake: BoxMistake) -> Mistake:
    kind, score, name, xyxy, predicted_name, predicted_xyxy = mistake
    return Mistake(
        kind,
        float(score),
        REASONS[kind].format(name=name, predicted_name=predicted_name),
        Crop.from_image(image, shard, name, xyxy, score),
        Crop.from_image(image, shard, predicted_name, predicted_xyxy, score),
    )
