"""The Prefect flows: one per stage, and one for the whole graph.

Prefect schedules the stages and displays their state. Only the run's files determine which jobs are done.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext

from ..pipeline.execution.base import Executor
from ..pipeline.execution.pending_jobs import select_root_error
from ..schemas.io.object_store import replace_mirror_paths
from .artifacts import create_statistics_artifact, track_progress_artifact


def run_graph(executor: Executor, with_artifacts: bool) -> None:
    """Start each stage once one of its jobs can. Only names pass through Prefect, never images or results."""
    job_graph, steps = executor.job_graph, executor.steps
    run = replace_mirror_paths(str(job_graph.store.directory))
    steps_by_stage = {
        step.stage: [other_step for other_step in steps if other_step.stage == step.stage] for step in steps
    }

    @task(cache_policy=NO_CACHE)
    def run_step(name: str) -> None:
        with track_progress_artifact(job_graph, name) if with_artifacts else nullcontext():
            executor.run_step(job_graph.steps[name])

    def run_stage(run: str, stage: str) -> None:
        executor.run_concurrently(steps_by_stage[stage], lambda step: run_step.with_options(name=step.name)(step.name))
        executor.finish_stage(stage)
        if with_artifacts:
            create_statistics_artifact(job_graph, stage)

    errors: list[BaseException] = []

    @task(cache_policy=NO_CACHE)
    def start_stage(stage: str) -> None:
        try:
            flow(name=f"lexidet-{stage}")(run_stage)(run, stage)
        except Exception as error:
            errors.append(error)
            raise

    def abandon_stage(stage: str, _: Any) -> None:
        """If Prefect itself fails, the stage's steps may never run, and later stages must not wait for them."""
        for step in steps_by_stage[stage]:
            executor.pending_jobs.abandon_step(step)

    def run_all_stages(run: str) -> None:
        futures: dict[str, Any] = {}
        for step in executor.pending_jobs.iterate_startable_steps(steps):
            if step.stage not in futures:
                stage_task: Any = start_stage.with_options(name=step.stage)
                futures[step.stage] = stage_task.submit(step.stage)
                futures[step.stage].add_done_callback(partial(abandon_stage, step.stage))
        for future in futures.values():
            future.wait()
        if errors:
            raise select_root_error(errors)
        for future in futures.values():
            future.result()

    if not (flow_context := FlowRunContext.get()):
        flow(name="lexidet")(run_all_stages)(run)
    elif flow_context.flow and [flow_context.flow.name] == [f"lexidet-{stage}" for stage in steps_by_stage]:
        run_stage(run, *steps_by_stage)
    else:
        run_all_stages(run)
