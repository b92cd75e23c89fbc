"""A deployment for each stage and one for the whole graph. Each is `lexidet resume`, within its own flow run."""

import time
from typing import Any

import cloudpickle
import prefect
from prefect import Flow, flow, get_run_logger
from prefect.context import serialize_context
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from ..pipeline.graph.steps import STAGES
from ..pipeline.storage.run_store import RunStore
from ..schemas.errors import LexidetError, RunLockedError, summarize_error
from . import api
from .connection import connect_to_prefect
from .driver.launch import NO_TELEMETRY_ENVIRONMENT, PARENT_FLOW_CONTEXT
from .parameters import require_permitted_changes

MAX_CONCURRENT_RUNS = 16
POLL_INTERVAL_SECONDS = 2
BUSY_RETRY_DELAY_SECONDS = 15  # when another command holds the lock of the run


def _resume_in_flow_run(run: str, stage: str | None, settings: dict[str, Any] | None, shards: str | None) -> None:
    token, result = PARENT_FLOW_CONTEXT.set(cloudpickle.dumps(serialize_context())), None
    try:
        while not result:
            try:
                require_permitted_changes(RunStore(run).load_plan().request.settings, settings or {})
                result = api.resume(run, stage, settings, quiet=True, shards=shards)
            except RunLockedError as error:
                get_run_logger().info("%s; waiting", error)
                time.sleep(BUSY_RETRY_DELAY_SECONDS)
    finally:
        PARENT_FLOW_CONTEXT.reset(token)
    for line in (*(result.summary.format_lines() if result.summary else ()), *result.notes):
        get_run_logger().info("%s", line)


def _create_stage_flow(stage: str | None) -> Flow:
    def resume_run(run: str, settings: dict[str, Any] | None = None, shards: str | int | None = None) -> None:
        _resume_in_flow_run(run, stage, settings, None if shards is None else str(shards))

    # Prefect finds a deployment's flow by its module and name.
    resume_run.__name__ = resume_run.__qualname__ = f"run_{stage or 'graph'}".replace("-", "_")
    description = f"Run the missing jobs of {f'the stage `{stage}`' if stage else 'every stage'}."
    return flow(name=f"lexidet-{stage}" if stage else "lexidet", description=description)(resume_run)


FLOWS = [_create_stage_flow(stage) for stage in (None, *STAGES)]
globals().update({stage_flow.fn.__name__: stage_flow for stage_flow in FLOWS})


def serve_deployments(work_pool: str | None) -> None:
    """Register the deployments. Without a work pool, also run them from this process until it is stopped."""
    if not get_current_settings().api.url:
        raise LexidetError(
            "serve needs a Prefect server: start one with `prefect server start`, and set PREFECT_API_URL"
        )
    connect_to_prefect()
    options: dict[str, Any] = {"job_variables": {"env": NO_TELEMETRY_ENVIRONMENT}} if work_pool else {}
    deployments: list[Any] = [
        stage_flow.to_deployment("default", entrypoint_type=EntrypointType.MODULE_PATH, **options)
        for stage_flow in FLOWS
    ]
    if not work_pool:
        prefect.serve(
            *deployments, limit=MAX_CONCURRENT_RUNS, pause_on_shutdown=False, query_seconds=POLL_INTERVAL_SECONDS
        )
        return
    try:
        registered: Any = prefect.deploy(
            *deployments, work_pool_name=work_pool, build=False, push=False, ignore_warnings=True
        )
    except ValueError as error:
        raise LexidetError(summarize_error(error)) from error
    if len(registered) < len(deployments):
        raise LexidetError(f"Prefect registered only {len(registered)} of the {len(deployments)} deployments")
