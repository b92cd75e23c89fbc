"""A run's final labels: the boxes of the latest finished labelling step, merged with the human boxes."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...schemas import rows
from ...schemas.boxes import Boxes
from ...schemas.errors import LexidetError
from ...schemas.records import KEPT
from ...stages.job import ignore_progress
from ...stages.labelling.select import SelectStep
from ..graph.jobs import JobGraph
from ..graph.resolve import trains_supervised_grounder

LABELING_STEPS = (rows.MINE, rows.SELECT, rows.GROUND, rows.LABEL)  # in reverse pipeline order


class LabeledImage(rows.IngestRow):
    """An `ingest` row whose `boxes` are the final ones."""

    human_boxes: Boxes  # the `boxes` of the `ingest` row
    caption: str  # the generated caption, or else the longest source text


def find_labeling_step(job_graph: JobGraph) -> str | None:
    """Return the latest finished labelling step, or None if there is none or any has stale or partial results.

    `select` is exempt, since `compute_selection` computes its result on demand, unless it draws masks.
    """
    stale_steps = {
        step
        for step in (rows.MINE, rows.GROUND, rows.LABEL)
        if step in job_graph.steps and not job_graph.is_done(step) and job_graph.store.list_result_names(step)
    }
    # The instant labels stand on their own until a retrained detector has reached its first shard.
    if trains_supervised_grounder(job_graph.plan.request.settings, job_graph.plan.contents) and not any(
        job_graph.get_result_path(rows.GROUND, shard).exists() for shard in job_graph.shards
    ):
        stale_steps.discard(rows.GROUND)
    if job_graph.settings.select.masks and not job_graph.is_done(rows.SELECT):
        return None
    return None if stale_steps else next(filter(job_graph.is_done, LABELING_STEPS), None)


def make_stale_labels_error(job_graph: JobGraph) -> LexidetError:
    directory = job_graph.store.directory
    return LexidetError(f"the labels of {directory} are unfinished or stale; run `lexidet resume` first")


def compute_selection(job_graph: JobGraph, shard: str) -> list[rows.BoxesRow]:
    """Return the rows that `select` would store for `shard`, from the existing results of `label` and `ground`."""
    job = job_graph.create_job(job_graph.steps[rows.SELECT], shard)
    inputs = {step: paths for step, paths in job.inputs.items() if all(map(Path.exists, paths))}
    if rows.LABEL not in inputs:  # a pretrained grounder runs without it, and then there is nothing to fuse
        inputs[rows.LABEL] = inputs.pop(rows.GROUND)
    return SelectStep(job_graph.settings).run(replace(job, inputs=inputs, report_progress=ignore_progress))


def iterate_labeled_images(job_graph: JobGraph, min_score: float | None = None) -> Iterator[LabeledImage]:
    """Yield the source's images with their final boxes: only the human ones if `find_labeling_step` returns None.

    The boxes are those that score at least `min_score`, or the confident ones if it is None.
    """
    step, classes = find_labeling_step(job_graph), job_graph.classes
    for shard in job_graph.list_shards("source"):
        images, captions = job_graph.read_rows(rows.INGEST, shard.name), _read_captions(job_graph, shard.name)
        if step:
            boxes_by_id = {row["id"]: row["boxes"] for row in _read_final_rows(job_graph, step, shard.name)}
        else:
            boxes_by_id = {image["id"]: image["boxes"][image["boxes"].match_names(classes)] for image in images}
        for image in images:
            if (boxes := boxes_by_id.get(image["id"])) is not None:
                yield {
                    **image,
                    "boxes": boxes[boxes.confident if min_score is None else boxes.score >= min_score],
                    "human_boxes": image["boxes"],
                    "caption": captions.get(image["id"]) or max(image["texts"], key=len, default=""),
                }


def _read_final_rows(job_graph: JobGraph, step: str, shard: str) -> list[rows.BoxesRow]:
    if step in (rows.MINE, rows.SELECT):
        return job_graph.read_rows(rows.StepName[rows.BoxesRow](step), shard)
    return [row for row in compute_selection(job_graph, shard) if row.get("status", KEPT) == KEPT]


def _read_captions(job_graph: JobGraph, shard: str) -> dict[str, str]:
    step = rows.POSTPROCESS_CAPTIONS
    if step not in job_graph.steps or not job_graph.get_result_path(step, shard).exists():
        return {}
    return {row["id"]: row["caption"] for row in job_graph.read_rows(step, shard)}
