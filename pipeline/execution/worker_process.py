"""A `JobRunner` in a child process, so that a crash or a hang in native code does not terminate the caller."""

import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from .allocator import configure_malloc
from .base import MAX_ATTEMPTS, WorkerDiedError
from .job_runner import JobRunner


class WorkerProcess:
    """The child starts on first use and after each death. It exits on `close`, or with its parent."""

    def __init__(self, log_path: Path, environment: dict[str, str] | None = None, requires_gpu: bool = False) -> None:
        self.requires_gpu = requires_gpu
        self.log_path, self._resources, self._environment = log_path, ExitStack(), environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._is_terminated = False
        self._connection: Connection | None = None

    def call_method(self, method: Callable[..., None], *arguments: Any, **first_options: Any) -> None:
        """Call a `JobRunner` method in the child. Raise its error, or `WorkerDiedError` after `MAX_ATTEMPTS` deaths.

        Only the first attempt gets `first_options`.
        """
        for attempt in range(MAX_ATTEMPTS):
            if self._is_terminated:
                raise KeyboardInterrupt  # not an error of the job, so no failure is recorded
            connection = self._connection = self._connection or self._start_process()
            try:
                connection.send((method.__name__, arguments, {} if attempt else first_options))
                error = connection.recv()
            except EOFError, ConnectionError:
                self.close()
                continue
            if error:
                raise error
            return
        raise WorkerDiedError(f"the worker process died {MAX_ATTEMPTS} times")

    def terminate(self) -> None:
        """Kill the child from any thread, and start no other."""
        self._is_terminated = True
        if self._process:
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        self._connection = None
        self._resources.close()

    def _start_process(self) -> Connection:
        parent_end, child_end = Pipe()
        with child_end, open(self.log_path, "ab") as log_file:
            # A new session shields it from Ctrl-C, and -P keeps the working directory out of sys.path.
            process = self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child_end.fileno()), str(int(self.requires_gpu))],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[child_end.fileno()],
                env=os.environ | self._environment,
                start_new_session=True,
            )
        self._resources.enter_context(process)
        self._resources.callback(process.kill)
        return self._resources.enter_context(parent_end)


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes, however the parent exits
    os._exit(1)


def _serve_calls(parent: Connection, requires_gpu: bool) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_malloc()
    job_runner = JobRunner(requires_gpu)
    while True:
        method_name, arguments, options = parent.recv()
        try:
            getattr(job_runner, method_name)(*arguments, **options)
        except Exception as error:
            error.add_note(traceback.format_exc())  # pickling drops the traceback
            parent.send(error)
        else:
            parent.send(None)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve_calls(Connection(int(sys.argv[1])), bool(int(sys.argv[2])))
