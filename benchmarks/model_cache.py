"""Run `propose` and `embed` once for each photo and setting, however many runs of a benchmark use the photo."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lexidet
from lexidet.pipeline.execution.row_reuse import compute_input_hashes, find_reusable_rows
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.planning.model_pins import pin_models
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas import rows
from lexidet.schemas.records import write_result

BASE_SETTINGS = {"ingest.holdout": 0, "ingest.shard_size": 128, "caption.enabled": False, "ray.executor": "local"}


def run_with_cache(
    source: Path, run: Path, classes: Any, settings: Mapping[str, Any], until: str = "select", **options: Any
) -> JobGraph:
    """Run the product, after copying in the rows that runs beside `run` computed from the same inputs and settings."""
    options |= {"settings": BASE_SETTINGS | dict(settings), "quiet": True, "reset": True, "allow_missing": True}
    lexidet.run(source, run, classes, until="ingest", **options)
    store = RunStore(run)
    job_graph = JobGraph(store)
    steps = [job_graph.steps[name] for name in (rows.PROPOSE, rows.EMBED)]
    pinned_models, _ = pin_models(store, job_graph.plan.request.settings, steps, job_graph.plan)
    job_graph = JobGraph(store, job_graph.plan.model_copy(update={"pinned_models": pinned_models}))
    for step in steps if rows.RPN not in job_graph.steps else ():
        results = sorted(run.parent.glob(f"*/stages/{step.name}/*.parquet"))
        for shard in job_graph.list_missing_shards(step):
            job = job_graph.create_job(step, shard)
            if all(path.exists() for paths in job.inputs.values() for path in paths):
                input_hashes = compute_input_hashes(step, job)
                cached_rows, seconds = find_reusable_rows(results, input_hashes)
                path = job_graph.get_result_path(step.name, shard)
                if len(cached_rows) < len(input_hashes):  # the job reuses the rows of its shard's other results
                    path = path.with_name(f"{shard}-cached.parquet")
                found_rows = [cached_rows[image_id] for image_id in input_hashes if image_id in cached_rows]
                write_result(path, found_rows, 0, seconds)
        if job_graph.list_missing_shards(step):
            lexidet.run(source, run, classes, until=step.stage, **options)
    lexidet.run(source, run, classes, until=until, **options)
    return JobGraph(store)
