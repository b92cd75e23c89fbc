"""Choose the executor and show its progress. For Ray, start the driver process and clean up after it.

Prefect and Ray read their settings at import and take over signals, so they never run in the caller's process.
"""

import os
import pickle
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import psutil

from ...pipeline.execution.local_executor import LocalExecutor, is_small_workload
from ...pipeline.execution.process_executor import ProcessExecutor
from ...pipeline.graph.jobs import JobGraph
from ...pipeline.graph.steps import StepSpec
from ...pipeline.storage.events import EventReader
from ...schemas.errors import LexidetError
from .progress import ProgressBars
from .temporary_directory import create_temporary_directory, require_free_space

REQUEST_FILE_NAME = "request.pickle"  # in the driver's temporary directory, which only this user can write
# The serialized context of the deployment's flow run that called this command, if any.
PARENT_FLOW_CONTEXT = ContextVar[bytes | None]("parent_flow_context", default=None)
NO_TELEMETRY_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}


class DriverRequest(NamedTuple):
    """The arguments of the driver process."""

    step_names: list[str]
    selected_shards: set[str] | None
    error_fd: int
    parent_flow_context: bytes | None


def launch_steps(job_graph: JobGraph, steps: list[StepSpec], quiet: bool) -> None:
    """Run the missing jobs of `steps` on the executor that `ray.executor` selects."""
    if job_graph.settings.ray.executor == "processes":
        run_locally(ProcessExecutor(job_graph, steps), quiet)
    elif uses_local_executor(job_graph, steps):
        run_locally(LocalExecutor(job_graph, steps), quiet)
    else:
        _run_driver(job_graph, steps, quiet)


def uses_local_executor(job_graph: JobGraph, steps: list[StepSpec]) -> bool:
    ray_settings = job_graph.settings.ray
    if ray_settings.executor != "auto":
        return ray_settings.executor == "local"
    has_services = (
        PARENT_FLOW_CONTEXT.get()
        or ray_settings.address
        or any(map(os.environ.get, ("RAY_ADDRESS", "PREFECT_API_URL")))
    )
    return not has_services and is_small_workload(job_graph, steps)


def run_locally(executor: LocalExecutor, quiet: bool) -> None:
    store = executor.job_graph.store
    with store.get_worker_lock():
        store.events_path.write_bytes(b"")
        store.remove_paths(store.list_partial_files())
        with ProgressBars(quiet) as bars, bars.poll_in_background(EventReader(store.events_path)):
            executor.run_steps()


def _run_driver(job_graph: JobGraph, steps: list[StepSpec], quiet: bool) -> None:
    store = job_graph.store
    with store.get_worker_lock():
        store.events_path.write_bytes(b"")
    event_reader = EventReader(store.events_path)
    with (
        create_temporary_directory() as temporary_directory,
        open(store.log_path, "a") as log_file,
        ProgressBars(quiet, "Starting Prefect and Ray, and loading the models") as bars,
        ExitStack() as stack,
    ):
        read_fd, write_fd = os.pipe()  # carries the driver's error message, even if the disk is full
        error_stream = stack.enter_context(open(read_fd, encoding="utf-8", errors="ignore"))
        request = DriverRequest(
            [step.name for step in steps], job_graph.selected_shards, write_fd, PARENT_FLOW_CONTEXT.get()
        )
        Path(temporary_directory, REQUEST_FILE_NAME).write_bytes(pickle.dumps(request))
        with open(write_fd, "wb"):  # closed here, so that the pipe reaches EOF when the driver exits
            driver = subprocess.Popen(
                [sys.executable, "-m", __name__.rpartition(".")[0], str(store.directory)],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[write_fd],
                cwd=temporary_directory,
                env=_build_environment(job_graph, str(temporary_directory)),
                start_new_session=True,
            )
        try:
            while driver.poll() is None:
                time.sleep(0.1)
                store.require_lock()
                bars.render_events(event_reader.read_new_events())
            bars.render_events(event_reader.read_new_events())
        finally:
            with suppress(subprocess.TimeoutExpired):
                driver.communicate(timeout=5)  # closes the pipe, which makes the driver exit
            kill_session(driver.pid)
            driver.wait()
        if driver.returncode:
            require_free_space(temporary_directory.resolve().parent)  # Prefect and Ray report a full disk poorly
            raise LexidetError(
                error_stream.read()
                or f"the driver process exited with code {driver.returncode}; see {store.log_path}, then resume"
            )


def _build_environment(job_graph: JobGraph, temporary_directory: str) -> dict[str, str]:
    environment = {
        **os.environ,
        "TMPDIR": temporary_directory,
        "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])),
        **NO_TELEMETRY_ENVIRONMENT,
        # One database per command, so that a kill cannot corrupt a later command's and concurrent runs share no lock.
        "PREFECT_HOME": temporary_directory,
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    }
    if address := job_graph.settings.ray.address or os.environ.get("RAY_ADDRESS"):
        has_token = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
        return {**({"RAY_AUTH_MODE": "token"} if has_token else {}), **environment, "RAY_ADDRESS": address}
    return {**environment, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the only way to keep Ray's listeners on loopback


def kill_session(session_id: int) -> None:
    """Kill every other process in the session `session_id`, repeating until none is left to start new ones."""
    while True:
        killed_processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if (
                    process.pid != os.getpid()
                    and os.getsid(process.pid) == session_id
                    and process.status() != psutil.STATUS_ZOMBIE
                ):
                    process.kill()
                    killed_processes.append(process)
        if not killed_processes:
            return
        time.sleep(0.02)
