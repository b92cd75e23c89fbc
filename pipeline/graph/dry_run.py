"""Explain what a command would do, by comparing its plan with the one that the run has saved."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from ...schemas import rows
from ..planning.requests import format_value
from .jobs import JobGraph
from .resolve import list_dependencies
from .step_settings import resolve_hashed_settings
from .steps import PIXELS, RUN_SCOPE, StepSpec


def summarize_pending_jobs(job_graph: JobGraph, steps: list[StepSpec]) -> dict[str, dict[str, Any]]:
    """Return each stage's number of `jobs`, how many of them are `to_do`, and the `reasons`."""

    @cache
    def load_previous_graph() -> JobGraph | None:
        saved_plan = job_graph.store.find_plan()
        return saved_plan and JobGraph(job_graph.store, saved_plan)

    stages = {}
    for step in steps:
        stage = stages.setdefault(step.stage, {"jobs": 0, "to_do": 0, "reasons": []})
        pending_shards = job_graph.fingerprints[step.name].keys() - job_graph.load_result_entries(step)
        stage["jobs"] += len(job_graph.fingerprints[step.name])
        stage["to_do"] += len(pending_shards)
        if pending_shards:
            reasons = _explain_pending_jobs(job_graph, load_previous_graph(), step, pending_shards)
            stage["reasons"] = list(dict.fromkeys([*stage["reasons"], *reasons]))
    return stages


def _explain_pending_jobs(
    current: JobGraph, previous: JobGraph | None, step: StepSpec, shards: set[str]
) -> Iterator[str]:
    if failure := current.read_failure(step):
        yield f"it failed ({failure})"
        return
    result_names = current.store.list_result_names(step.name)
    if not previous or not result_names:
        yield "it has not run yet"
        return
    if step.name not in previous.steps:
        yield "it was disabled"
        return
    fingerprints, previous_fingerprints = current.fingerprints[step.name], previous.fingerprints[step.name]
    new_shards = shards - previous_fingerprints.keys()
    changed_shards = {shard for shard in shards - new_shards if previous_fingerprints[shard] != fingerprints[shard]}
    if new_shards:
        yield f"new shards: {len(new_shards)}"
    if corrupt_shards := shards.difference(current.list_missing_shards(step)):
        yield f"damaged results: {len(corrupt_shards)}"
    if changed_shards:
        yield from list(_explain_changes(current, previous, step, changed_shards)) or ["its inputs have changed"]
    if other_shards := shards - changed_shards - new_shards - corrupt_shards:
        stored_shards = {name.partition("-")[0] for name in result_names}
        yield "its results are for earlier settings or inputs" if other_shards <= stored_shards else "it is unfinished"


def _explain_changes(current: JobGraph, previous: JobGraph, step: StepSpec, shards: set[str]) -> Iterator[str]:
    if current.settings_fingerprints[step.name].version != previous.settings_fingerprints[step.name].version:
        yield "this version of Lexidet computes it differently"
    yield from _explain_setting_changes(current, previous, step)
    if step.uses_concepts and current.plan.vocabulary_fingerprint != previous.plan.vocabulary_fingerprint:
        yield "the classes or vocabularies have changed"
    names = shards & current.shards.keys()
    count = sum(current.shards[name].pixel_fingerprint != previous.shards[name].pixel_fingerprint for name in names)
    if count and {rows.LISTING, PIXELS} & set(step.dependencies):
        yield f"shards whose images have changed: {count}"
    if count < len(names) and rows.LISTING in step.dependencies:
        yield f"shards whose annotations, names or split have changed: {len(names) - count}"
    for dependency in list_dependencies(step, current.steps):
        after, before = (
            (graph.fingerprints if step.stores_paths else graph.content_fingerprints).get(dependency.name, {})
            for graph in (current, previous)
        )
        is_per_shard = RUN_SCOPE not in (step.scope, dependency.scope)
        if not (any(after[name] != before.get(name) for name in shards) if is_per_shard else after != before):
            continue
        if dependency.stage != step.stage:
            if not (dependency.name == rows.INGEST and PIXELS in step.dependencies):
                yield f"it reads {dependency.stage}, which has changed"
        elif dependency.name in previous.steps:
            changed_shards = {name for name in before.keys() & after if after[name] != before[name]}
            yield from _explain_changes(current, previous, dependency, changed_shards)


def _explain_setting_changes(current: JobGraph, previous: JobGraph, step: StepSpec) -> Iterator[str]:
    settings, previous_settings = resolve_hashed_settings(current.plan), resolve_hashed_settings(previous.plan)
    for path in step.settings + step.models:
        for key in [path] if "." in path else [f"{path}.{name}" for name in sorted(settings.get_value(path))]:
            if (value := settings.get_value(key)) != (previous_value := previous_settings.get_value(key)):
                yield f"{key} was {format_value(previous_value)} and is {format_value(value)}"
