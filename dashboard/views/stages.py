"""The Stages page: each stage's state, throughput and remaining time, and the images that it excluded."""

from typing import Any

from ...pipeline.graph.resolve import get_primary_step
from ...pipeline.graph.steps import RUN_SCOPE, StepSpec
from ...pipeline.storage.events import StepProgress
from ..data.results import RunResults
from ..data.watcher import Snapshot
from .common import PagedQuery, TemplateContext


def build_context(snapshot: Snapshot, _: PagedQuery) -> TemplateContext:
    results, running_steps, stage_rows = snapshot.results, snapshot.progress.read_running_steps(), []
    exclusions = snapshot.index.query_rows(
        "SELECT stage, status, category, count(*) AS image_count FROM exclusions GROUP BY ALL "
        "ORDER BY image_count DESC, category"
    )
    for stage, status in results.stage_statuses.items():
        steps = [step for step in results.job_graph.steps.values() if step.stage == stage]
        stage_exclusions = [exclusion for exclusion in exclusions if exclusion["stage"] == stage]
        throughput = _compute_throughput(results, steps, status, running_steps)
        stage_rows.append({"name": stage, "exclusions": stage_exclusions, **status, **throughput})
    totals = snapshot.index.query_rows(
        "SELECT sum(label_count) AS box_count, sum(human_count) AS human_box_count, "
        "count(DISTINCT name) FILTER (label_count > 0) AS detected_concept_count FROM concepts"
    )[0]
    image_stage_rows = (row for row in stage_rows if row["name"] != "dictionary")  # which counts concepts
    return {
        "stages": stage_rows,
        "image_count": snapshot.index.query_value("SELECT sum(image_count) FROM shards"),
        "max_stage_size": max(1, *(row["kept"] + row["dropped"] + row["failed"] for row in image_stage_rows)),
        "is_live": True,
        **totals,
    }


def _compute_throughput(
    results: RunResults, steps: list[StepSpec], status: dict[str, Any], running_steps: dict[str, StepProgress]
) -> dict[str, Any]:
    """Return a stage's rate and remaining time: over the last minute if it is running, else over finished jobs."""
    fingerprints, shards = results.job_graph.fingerprints, results.job_graph.shards
    for step in steps:
        is_unfinished = len(results.current_paths[step.name]) < len(fingerprints[step.name])
        if is_unfinished and (progress := running_steps.get(step.name)) and status["state"] != "failed":
            return {
                "state": "running",
                "completed": progress.completed,
                "total": progress.total,
                "rate": progress.rate or None,
                "unit": "steps" if step.is_training else "images",
                "remaining_seconds": progress.remaining_seconds,
            }
    primary_step, rate, remaining_seconds = get_primary_step(steps), None, None
    if primary_step.scope != RUN_SCOPE and status["seconds"]:
        finished_shards = results.current_paths[primary_step.name]
        rate = sum(shards[shard].image_count for shard in finished_shards) / status["seconds"]
        if rate and (pending_shards := fingerprints[primary_step.name].keys() - finished_shards):
            remaining_seconds = sum(shards[shard].image_count for shard in pending_shards) / rate
    return {"rate": rate, "unit": "images", "remaining_seconds": remaining_seconds}
