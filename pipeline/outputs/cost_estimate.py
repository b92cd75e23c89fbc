"""Extrapolate the time and disk space of a trial to the whole source."""

from collections import Counter
from itertools import pairwise

from ...schemas.settings import TrainingSettings
from ..graph.jobs import JobGraph
from ..graph.steps import RUN_SCOPE, STEPS, StepSpec
from ..storage.result_index import ResultEntry


def estimate_full_cost(job_graph: JobGraph) -> dict[str, dict[str, float]] | None:
    """After a trial, return each finished stage's `seconds` and `bytes` for the whole source, on the same hardware."""
    if not job_graph.plan.trial:
        return None
    stages: dict[str, dict[str, float]] = {}
    entries_by_step = {
        name: list(job_graph.load_result_entries(step).values()) for name, step in job_graph.steps.items()
    }
    seconds_by_step = apportion_wall_seconds(entries_by_step)
    for step in job_graph.steps.values():
        if entries := entries_by_step[step.name]:
            cost = stages.setdefault(step.stage, {"seconds": 0, "bytes": 0})
            scale_factor, copy_count = _compute_scale_factor(job_graph, step), 2 if step.publish_directory else 1
            cost["seconds"] += seconds_by_step[step.name] * scale_factor
            cost["bytes"] += (
                sum(entry.size for entry in entries) * copy_count * (1 if step.scope == RUN_SCOPE else scale_factor)
            )
    if cached_bytes := job_graph.store.compute_size([job_graph.store.cache_directory / "features"]):
        budget_gb = max(
            job_graph.settings.get_value(f"{step.settings_section}.cache_gb") for step in STEPS if step.is_training
        )  # already scaled down for the trial
        stages["feature cache"] = {
            "seconds": 0,
            "bytes": min(cached_bytes, budget_gb * 1e9) * job_graph.plan.trial.scale_factor,
        }
    return stages


def apportion_wall_seconds(entries_by_step: dict[str, list[ResultEntry]]) -> dict[str, float]:
    """Divide the wall time among the steps. Steps overlap, so each moment is shared equally by the jobs that ran."""
    events = sorted(
        (time, name, change)
        for name, entries in entries_by_step.items()
        for entry in entries
        for time, change in ((entry.started, 1), (entry.started + entry.seconds, -1))
    )
    seconds, job_counts = dict.fromkeys(entries_by_step, 0.0), Counter[str]()
    for (time, step_name, change), (next_time, _, _) in pairwise(events):
        job_counts[step_name] += change
        for name, count in (running := +job_counts).items():
            seconds[name] += (next_time - time) * count / running.total()
    return seconds


def _compute_scale_factor(job_graph: JobGraph, step: StepSpec) -> float:
    """Return the ratio of the step's work on the whole source to its work in the trial."""
    assert job_graph.plan.trial
    scale_factor, settings = job_graph.plan.trial.scale_factor, job_graph.settings
    if step.is_training:
        training: TrainingSettings = getattr(settings, step.settings_section)
        image_count = sum(entry.kept for entry in job_graph.load_result_entries(step).values())
        full_image_count = min(image_count * scale_factor, getattr(training, "max_images", float("inf")))
        return training.compute_step_count(round(full_image_count)) / training.compute_step_count(image_count)
    if "validation" in (step.scope, step.input_scope):
        validation_count = sum(shard.val_image_count for shard in job_graph.list_shards("validation"))
        return min(scale_factor, max(settings.ingest.max_holdout / max(validation_count, 1), 1))
    return 1 if step.scope == RUN_SCOPE else scale_factor
