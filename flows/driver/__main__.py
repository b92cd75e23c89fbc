"""The driver process, which starts Prefect and Ray and runs the graph: `python -m lexidet.flows.driver RUN`.

It is a session leader, and every process that it starts stays in its session. Its standard input is a pipe from the
command. However the command exits, the pipe closes, and the driver kills the whole session.
"""

import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NoReturn

import httpx

from ...pipeline.graph.jobs import JobGraph
from ...pipeline.storage.run_store import RunStore
from ...schemas.errors import LexidetError, summarize_error
from .. import prefect_server
from .launch import REQUEST_FILE_NAME, DriverRequest, kill_session
from .temporary_directory import remove_temporary_directory

PREFECT_FLUSH_TIMEOUT_SECONDS = 2
MAX_MESSAGE_BYTES = 16_000  # fits in the pipe's buffer, which the command reads only after the driver exits


def main(run_directory: str) -> NoReturn:
    temporary_directory = tempfile.gettempdir()
    request: DriverRequest = pickle.loads(Path(temporary_directory, REQUEST_FILE_NAME).read_bytes())
    os.set_inheritable(request.error_fd, False)
    store = RunStore(run_directory)
    uses_shared_server = bool(os.environ.get("PREFECT_API_URL"))

    def exit_session(exit_code: int) -> NoReturn:
        kill_session(os.getpid())
        remove_temporary_directory(Path(temporary_directory))
        os._exit(exit_code)

    def exit_with_parent() -> None:
        while os.read(0, 1):
            pass
        if uses_shared_server:  # so that the flow run shows as crashed, and not as running indefinitely
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(PREFECT_FLUSH_TIMEOUT_SECONDS)
        exit_session(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with store.get_worker_lock():
        try:
            if not uses_shared_server:  # first, so that it starts while Ray does, and before Prefect reads its settings
                os.environ["PREFECT_API_URL"] = prefect_server.start_server()
            store.remove_paths(store.list_partial_files())
            job_graph = JobGraph(store)
            job_graph.selected_shards = request.selected_shards
            _execute_steps(job_graph, request, uses_shared_server)
        except BaseException as error:
            logging.exception("the run stopped")
            try:
                message = _format_error(error, store, uses_shared_server)
                os.write(request.error_fd, message.encode(errors="backslashreplace")[:MAX_MESSAGE_BYTES])
            finally:
                exit_session(1)
        exit_session(0)


def _format_error(error: BaseException, store: RunStore, uses_shared_server: bool) -> str:
    if isinstance(error, LexidetError):
        return str(error)
    if isinstance(error, httpx.HTTPError):  # the stages' own errors are all LexidetErrors by now
        server = "Prefect at PREFECT_API_URL" if uses_shared_server else "Prefect's temporary server"
        return f"{server} stopped responding ({summarize_error(error)}); finished jobs are kept, so resume the run"
    return f"{type(error).__name__}: {summarize_error(error)} (traceback in {store.log_path})"


def _execute_steps(job_graph: JobGraph, request: DriverRequest, uses_shared_server: bool) -> None:
    from prefect.context import hydrated_context
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogHandler

    from ...pipeline.execution.cluster.ray_executor import RayExecutor
    from ..connection import connect_to_prefect
    from ..graph_flow import run_graph

    steps = [job_graph.steps[name] for name in request.step_names]
    executor = RayExecutor(job_graph, steps, os.environ.get("RAY_ADDRESS"))
    executor.check_models()
    try:
        connect_to_prefect()
    except LexidetError as error:
        if uses_shared_server:
            raise
        raise LexidetError(f"Prefect's temporary server did not start; see {job_graph.store.log_path}") from error
    try:
        with hydrated_context(pickle.loads(request.parent_flow_context) if request.parent_flow_context else None):
            run_graph(executor, uses_shared_server)
    finally:
        if uses_shared_server:  # task states and logs are sent by background threads
            EventsWorker.drain_all(timeout=PREFECT_FLUSH_TIMEOUT_SECONDS)
            APILogHandler().flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
