"""The Python API's `run` and `resume`: plan the run, then execute the jobs that have no result."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..pipeline.execution.row_reuse import add_input_hashes
from ..pipeline.graph.dry_run import summarize_pending_jobs
from ..pipeline.graph.jobs import JobGraph
from ..pipeline.graph.resolve import (
    expand_dependencies,
    list_required_steps,
    resolve_enabled_steps,
    validate_step_settings,
)
from ..pipeline.graph.steps import RUN_SCOPE, StepSpec
from ..pipeline.outputs.cost_estimate import estimate_full_cost
from ..pipeline.outputs.exclusions import collect_run_notes
from ..pipeline.outputs.publish import publish_results
from ..pipeline.outputs.sample_grid import draw_samples
from ..pipeline.outputs.summary import RunSummary, summarize_run
from ..pipeline.planning.earlier_runs import find_earlier_runs, inherit_corrections, reuse_results
from ..pipeline.planning.plan import Plan, RunRequest
from ..pipeline.planning.planner import make_plan, read_inputs
from ..pipeline.planning.requests import describe_changes, merge_settings
from ..pipeline.storage.cleanup import discard_corrupt_results, invalidate_shards, parse_shard_range
from ..pipeline.storage.publishing import DETECTOR_ARCHIVE_DIRECTORY, record_existing_files
from ..pipeline.storage.run_store import RunStore
from ..schemas.concepts import ClassListSpec, find_class_file, read_classes
from ..schemas.errors import LexidetError
from ..schemas.io.object_store import replace_mirror_paths, resolve_location
from ..schemas.io.text import read_json
from .driver.launch import launch_steps


@dataclass(frozen=True)
class Result:
    folder: Path
    stages: dict[str, dict[str, Any]]  # as `lexidet status --json` gives them
    notes: list[str]  # what was excluded or skipped, and why
    report: dict[str, Any] | None  # the metrics, once `evaluate` is done
    samples: Path | None  # an image of sample boxes, once there are labels
    estimate: dict[str, dict[str, float]] | None = None  # after a trial: `seconds` and `bytes` for the whole source
    forecast: dict[str, dict[str, Any]] | None = None  # of a dry run: each stage's `jobs`, `to_do` and `reasons`
    changes: list[str] = field(default_factory=list)  # how the request differs from the one that the run had saved
    summary: RunSummary | None = None  # boxes, images and classes with none, and devices, once `ingest` is done


@dataclass(frozen=True)
class CommandScope:
    """The part of the graph and of the source that a command executes."""

    stage: str | None  # None for the whole graph
    skip_dependencies: bool = False
    shards: str | None = None  # the range to recompute
    limit: int | None = None
    allow_missing: bool = False

    def __post_init__(self) -> None:
        if self.shards is not None and not self.skip_dependencies:
            raise LexidetError("--shards needs --stage")
        if self.limit is not None and self.limit < 1:
            raise LexidetError(f"--limit must be 1 or more, not {self.limit}")


def run(
    source: str | Path | Sequence[str | Path],
    out: str | Path,
    classes: ClassListSpec | None = None,
    val: str | Path | None = None,
    recipe: str | Path | None = None,
    until: str | None = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
    limit: int | None = None,
    dry_run: bool = False,
    allow_missing: bool = False,
    reset: bool = False,
) -> Result:
    """Run the graph on `source`, or only up to the stage `until`, skipping the jobs that are finished in `out`.

    `source` may be a list, to which the recipe's `ingest.sources` are added.
    `settings` overrides the recipe, as in `{"caption.enabled": False}`. Bad input raises `LexidetError`.
    `limit` makes it a trial on that many files. A `dry_run` changes nothing, and returns a `forecast`.
    An existing run keeps the classes, `val` and settings that this call does not give, unless `reset`. Images that
    have gone missing from it are an error, unless `allow_missing`.
    """
    store = RunStore(out, dry_run)
    saved_request = plan.request if not reset and (plan := store.find_plan()) else None
    fields: dict[str, Any] = dict(saved_request or {}) | merge_settings(saved_request, recipe, settings)
    sources = [source] if isinstance(source, str | os.PathLike) else source
    if paths := [resolve_location(path) for path in sources or fields["settings"].ingest.sources[:1]]:
        fields |= {"source": paths[0], "additional_sources": paths[1:]}
    elif not saved_request:
        raise LexidetError("name a SOURCE, or a recipe that has ingest.sources")
    if val:
        fields["val"] = resolve_location(val)
    if classes is not None:
        class_path = find_class_file(classes)
        if class_path and not class_path.is_fifo():  # a shell's pipe can be read only once
            fields |= {"class_file": class_path.expanduser().resolve(), "class_names": None}
        else:
            fields |= {"class_file": None, "class_names": read_classes(classes)}
    return _execute_request(
        store, RunRequest(**fields), CommandScope(until, limit=limit, allow_missing=allow_missing), quiet
    )


def resume(
    folder: str | Path,
    stage: str | None = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
    shards: str | None = None,
    limit: int | None = None,
    dry_run: bool = False,
    until: str | None = None,
    recipe: str | Path | None = None,
    allow_missing: bool = False,
) -> Result:
    """Run the missing and stale jobs of the whole graph, of one `stage`, or up to `until`. `settings` are saved.

    `shards`, as in `"3-7,12"`, recomputes `stage` for those shards. A trial keeps its `limit` only with `stage`.
    A `recipe` replaces the run's, under the settings that the user has changed.
    """
    if stage and until:
        raise LexidetError("--stage runs one stage alone, and --until with all that it needs; give one or the other")
    store = RunStore(folder, dry_run)
    plan = store.load_plan()
    request = plan.request.model_copy(update=merge_settings(plan.request, recipe, settings))
    if stage and plan.trial and limit is None:
        limit = plan.trial.limit
    if dry_run and shards is not None:
        raise LexidetError(
            "--dry-run cannot be combined with --shards, which recomputes exactly the shards that it names"
        )
    return _execute_request(
        store, request, CommandScope(stage or until, stage is not None, shards, limit, allow_missing), quiet
    )


def _execute_request(store: RunStore, request: RunRequest, scope: CommandScope, quiet: bool) -> Result:
    """Plan and run. Whenever a step excludes images that raise or crash, plan again without them."""
    while True:
        known_crashes = store.read_crash_reasons()
        try:
            return _plan_and_run(store, request, scope, quiet)
        except LexidetError:
            if scope.shards is not None or store.read_crash_reasons() == known_crashes:
                raise
            scope = replace(scope, skip_dependencies=False)  # their shards start again from `ingest`


def _plan_and_run(store: RunStore, request: RunRequest, scope: CommandScope, quiet: bool) -> Result:
    earlier_runs = find_earlier_runs(store, request.settings)
    inputs = read_inputs(store, request, earlier_runs, scope.limit)
    steps = list_required_steps(scope.stage, resolve_enabled_steps(request.settings, inputs.contents))
    validate_step_settings(request.settings, {step.name: step for step in steps})
    store.initialize_directory()
    with nullcontext() if store.dry_run else store.acquire_command_lock():
        saved_plan = store.find_plan()
        changes = describe_changes(saved_plan and saved_plan.request, request)
        for earlier_run in earlier_runs if not store.dry_run else ():
            inherit_corrections(store, earlier_run)
        plan = make_plan(store, request, inputs, steps, scope.allow_missing)
        del inputs  # frees their temporary files
        refitted_steps = {step.name for step in steps if step.stage == scope.stage and scope.shards is None}
        pins = {
            name: fingerprints for name, fingerprints in plan.pinned_fingerprints.items() if name not in refitted_steps
        }
        job_graph = JobGraph(store, plan.model_copy(update={"pinned_fingerprints": pins}))
        if store.dry_run:
            return Result(
                store.directory,
                {},
                plan.notes,
                None,
                None,
                forecast=summarize_pending_jobs(job_graph, steps),
                changes=changes,
            )
        record_existing_files(store)
        if saved_plan:
            _prepare_row_reuse(store, saved_plan, plan)
        if run_notes := discard_corrupt_results(job_graph):
            job_graph = JobGraph(store, job_graph.plan)  # a pinned result that has gone pins nothing
        for earlier_run in earlier_runs:
            reuse_results(job_graph, earlier_run)
        if scope.stage and scope.shards is not None:
            job_graph.selected_shards = parse_shard_range(job_graph, scope.stage, scope.shards)
            steps = [step for step in steps if step.stage == scope.stage and step.scope != RUN_SCOPE]
        if scope.skip_dependencies:
            _require_inputs(job_graph, [step for step in steps if step.stage == scope.stage])
        store.save_plan(job_graph.export_plan())
        if scope.stage and job_graph.selected_shards:
            invalidate_shards(job_graph, scope.stage, job_graph.selected_shards)
        archive_root = store.directory / DETECTOR_ARCHIVE_DIRECTORY
        archives = set(archive_root.glob("*"))
        if pending_steps := [step for step in steps if job_graph.list_pending_shards(step)]:
            for line in [*changes, *plan.notes] if not quiet else ():  # before hours of work, and again after
                print(replace_mirror_paths(line), file=sys.stderr)
            launch_steps(job_graph, pending_steps, quiet)
            store.refresh_mirror()
            for step in pending_steps:
                job_graph.verify_results(step)
        run_notes += publish_results(job_graph)
        if new_archives := set(archive_root.glob("*")) - archives:
            run_notes.append(f"The replaced detector is kept in {max(new_archives)}")
        report_path = job_graph.get_result_path("evaluate").with_suffix("") / "report.json"
        return Result(
            store.directory,
            job_graph.get_status(),
            run_notes + collect_run_notes(job_graph),
            read_json(report_path) if job_graph.is_done("evaluate") else None,
            draw_samples(job_graph),
            estimate_full_cost(job_graph),
            changes=changes,
            summary=summarize_run(job_graph),
        )


def _prepare_row_reuse(store: RunStore, saved_plan: Plan, plan: Plan) -> None:
    pixel_fingerprints = {shard.name: shard.pixel_fingerprint for shard in plan.shards}
    if changed_shards := {
        shard.name
        for shard in saved_plan.shards
        if pixel_fingerprints.get(shard.name, shard.pixel_fingerprint) != shard.pixel_fingerprint
    }:
        previous_graph = JobGraph(store, saved_plan)
        for step in previous_graph.steps.values():
            for shard in changed_shards & previous_graph.fingerprints[step.name].keys() if step.reuses_rows else ():
                add_input_hashes(step, previous_graph.create_job(step, shard))


def _require_inputs(job_graph: JobGraph, steps: list[StepSpec]) -> None:
    """Raise, naming the first unfinished stage, unless the dependencies of `steps` are done."""
    dependencies = expand_dependencies(steps, job_graph.steps)
    if pending_step := next(
        (step for step in dependencies if step not in steps and job_graph.list_pending_shards(step)), None
    ):
        raise LexidetError(
            f"{steps[0].stage} needs {pending_step.stage}, which is not done; "
            f"run {pending_step.stage} first, as with "
            f"`lexidet resume {job_graph.store.directory} --stage {pending_step.stage}`"
        )
