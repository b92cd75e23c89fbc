"""Remove results that are corrupt, that `--shards` recomputes, or that have finished replacements."""

import re
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ...schemas import rows
from ...schemas.errors import LexidetError
from ...schemas.io.object_mirror import trim_local_copies
from ...schemas.io.object_store import is_placeholder
from ..graph.jobs import JobGraph
from ..graph.resolve import expand_dependencies, list_dependencies
from ..graph.steps import RUN_SCOPE, StepSpec
from .result_index import ResultIndex
from .run_store import RunStore

JOB_NAME_PATTERN = re.compile(r"(\w+-[0-9a-f]{16})(\.parquet)?")
DISPOSABLE_CACHES = ("features", "captions", "ray-train")  # the parts of the cache that only speed up jobs


def discard_corrupt_results(job_graph: JobGraph) -> list[str]:
    """Delete each corrupt result, so that its job runs again. Returns a note on each step that had any."""
    lines = []
    for step in job_graph.steps.values():
        if corrupt_shards := job_graph.verify_results(step):
            _discard_results(job_graph, step, corrupt_shards)
            lines.append(f"Damaged results of {step.name}, discarded: {len(corrupt_shards)}")
        if step.is_training and job_graph.list_missing_shards(step):
            checkpoints = job_graph.get_result_path(step.name).with_suffix("").glob(".*.safetensors")
            job_graph.store.remove_paths(
                [path for path in checkpoints if not (is_placeholder(path.stat()) or _is_valid_safetensors(path))]
            )
    # `embed` has an embedding for each of `propose`'s boxes, whose number may differ on other hardware.
    _discard_results(
        job_graph, job_graph.steps[rows.EMBED], job_graph.list_missing_shards(job_graph.steps[rows.PROPOSE])
    )
    return lines


def _is_valid_safetensors(path: Path) -> bool:
    try:
        with safe_open(path, "numpy"):
            return True
    except SafetensorError:
        return False


def _discard_results(job_graph: JobGraph, step: StepSpec, shards: Iterable[str]) -> None:
    stored_shards = job_graph.fingerprints[step.name].keys() - job_graph.list_missing_shards(step)
    _remove_results(
        job_graph.store,
        step.name,
        [job_graph.get_result_path(step.name, shard) for shard in shards if shard in stored_shards],
    )


def _remove_results(store: RunStore, step_name: str, paths: list[Path]) -> int:
    """Return the bytes freed. The Parquet files are deleted first, since they mark a job as done."""
    if not paths:
        return 0
    freed_bytes = store.remove_paths(sorted(paths, key=lambda path: not path.suffix))
    result_index = ResultIndex(store.get_step_directory(step_name))
    result_index.remove_entries(path.stem for path in paths)
    result_index.save_entries()
    return freed_bytes


def parse_shard_range(job_graph: JobGraph, stage: str, text: str) -> set[str]:
    """Return the shard names in a range such as `3-7,12,val0`."""
    steps = [step for step in job_graph.steps.values() if step.stage == stage and step.scope != RUN_SCOPE]
    if not (shard_names := sorted({shard for step in steps for shard in job_graph.fingerprints[step.name]})):
        raise LexidetError(f"{stage} works on the whole run at once, so it takes no --shards")
    selected_shards = set()
    for part in filter(str.strip, text.lower().split(",")):
        if not (match := re.fullmatch(r"\s*(val)?(\d{1,9})\s*(?:(?:-|–|\.\.)\s*(?:val)?(\d{1,9}))?\s*", part)):
            raise LexidetError(f"--shards takes numbers and ranges, as in 3-7,12, not {part.strip()!r}")
        prefix, first, last = match[1] or "", int(match[2]), int(match[3] or match[2])
        names = {name for name in shard_names if name.rstrip("0123456789") == prefix}
        if not (names := {name for name in names if first <= int(name.removeprefix(prefix)) <= last}):
            raise LexidetError(
                f"{stage} has no shard {part.strip()}; its shards are {shard_names[0]} to {shard_names[-1]}"
            )
        selected_shards |= names
    if not selected_shards:
        raise LexidetError("--shards names no shard")
    return selected_shards


def invalidate_shards(job_graph: JobGraph, stage: str, shards: set[str]) -> None:
    """Delete the results of `stage` for `shards`, and those derived from them, except fitted and trained models."""
    upstream_steps = {
        dependency for step in job_graph.steps.values() for dependency in list_dependencies(step, job_graph.steps)
    }
    invalidated_steps: list[StepSpec] = []
    for step in job_graph.steps.values():
        is_downstream = any(dependency in invalidated_steps for dependency in list_dependencies(step, job_graph.steps))
        if (is_downstream or step.stage == stage) and (step.scope != RUN_SCOPE or step not in upstream_steps):
            invalidated_steps.append(step)
    for step in reversed(invalidated_steps):  # so that a kill never leaves a result without those that it was made from
        _discard_results(job_graph, step, [RUN_SCOPE] if step.scope == RUN_SCOPE else shards)
    if stage == "caption":  # the journal would otherwise restore the same captions
        job_graph.store.remove_paths(
            [path for path in job_graph.store.cache_directory.glob("captions/*/*.jsonl") if path.stem in shards]
        )


def _list_replaced_steps(job_graph: JobGraph) -> list[str]:
    """Return the steps whose earlier results have finished replacements.

    An earlier result is usable only with those that it was made from, so they are kept along with it.
    """
    unfinished = [
        step
        for step in job_graph.steps.values()
        if job_graph.fingerprints[step.name].keys() - job_graph.load_result_entries(step)
    ]
    with_results = [step for step in unfinished if job_graph.store.list_result_names(step.name)]
    retained_steps = {*unfinished, *expand_dependencies(with_results, job_graph.steps)}
    return [name for name, step in job_graph.steps.items() if step not in retained_steps]


def clean_run(run_directory: str | Path, dry_run: bool = False) -> dict[str, int]:
    """Remove the results that have finished replacements. Returns the bytes freed, by step or part of the cache."""
    store = RunStore(run_directory)
    store.load_plan()
    with store.acquire_command_lock(), store.get_worker_lock():
        job_graph, freed_bytes = JobGraph(store), {}
        current_jobs_by_step = {
            step: {f"{shard}-{key}" for shard, key in job_graph.fingerprints[step].items()}
            for step in _list_replaced_steps(job_graph)
        }
        current_jobs_by_step[rows.LISTING] = {store.get_listing_path(shard).stem for shard in job_graph.plan.shards}
        for name, current_jobs in current_jobs_by_step.items():
            jobs = ((path, JOB_NAME_PATTERN.fullmatch(path.name)) for path in store.get_step_directory(name).glob("*"))
            unused = [path for path, match in jobs if match and match[1] not in current_jobs]
            freed_bytes[name] = store.compute_size(unused) if dry_run else _remove_results(store, name, unused)
        other_paths = {"unfinished files": store.list_partial_files()}
        if not any(map(job_graph.list_missing_shards, job_graph.steps.values())):
            other_paths |= {f"cache/{name}": [store.cache_directory / name] for name in DISPOSABLE_CACHES}
        freed_bytes |= {
            name: (store.compute_size if dry_run else store.remove_paths)(paths) for name, paths in other_paths.items()
        }
        freed_bytes["local copies"] = trim_local_copies(store.directory, dry_run)
        return {name: size for name, size in freed_bytes.items() if size}
