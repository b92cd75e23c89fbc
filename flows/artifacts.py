"""Prefect artifacts for progress and statistics. An HTTP error while sending one does not fail the stage."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

import httpx
from prefect.artifacts import create_progress_artifact, create_table_artifact, update_progress_artifact

from ..pipeline.graph.jobs import JobGraph
from ..pipeline.storage.events import EventReader, StepProgress, update_step_progress

UPDATE_INTERVAL_SECONDS = 5


@contextmanager
def _suppress_http_errors() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError:
        logging.exception("failed to send an artifact to Prefect")


@contextmanager
def track_progress_artifact(job_graph: JobGraph, step_name: str) -> Iterator[None]:
    stopped, succeeded = threading.Event(), threading.Event()
    event_reader = EventReader(job_graph.store.events_path)

    @_suppress_http_errors()
    def poll_progress() -> None:
        artifact: Any = create_progress_artifact(0, f"{step_name}-progress", f"Progress of {step_name}")
        progress_by_step: dict[str, StepProgress] = {}
        while not stopped.wait(UPDATE_INTERVAL_SECONDS):
            for event in event_reader.read_new_events():
                update_step_progress(progress_by_step, event)
            if (progress := progress_by_step.get(step_name)) and progress.total:
                update_progress_artifact(artifact, min(100 * progress.completed / progress.total, 99))
        if succeeded.is_set():
            update_progress_artifact(artifact, 100)

    thread = threading.Thread(target=copy_context().run, args=[poll_progress], daemon=True)
    thread.start()
    try:
        yield
        succeeded.set()
    finally:
        stopped.set()
        thread.join(UPDATE_INTERVAL_SECONDS)


@_suppress_http_errors()
def create_statistics_artifact(job_graph: JobGraph, stage: str) -> None:
    status = job_graph.get_stage_status(stage)
    statistics = {key: status[key] for key in ("state", "kept", "dropped", "failed", "seconds")}
    create_table_artifact([{"stage": stage, **statistics}], f"{stage}-statistics", f"Statistics of {stage}")
