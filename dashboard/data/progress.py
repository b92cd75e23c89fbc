"""The progress of running steps, from the events that workers append to the run's `progress.jsonl`."""

import threading
import time
from pathlib import Path

from ...pipeline.storage.events import StepProgress, parse_events, update_step_progress

IDLE_TIMEOUT_SECONDS = 120  # a step with no event for this long counts as stopped
READ_CHUNK_BYTES = 2**22


class ProgressReader:
    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self._first_line, self._offset, self._progress_by_step = b"", 0, dict[str, StepProgress]()

    def read_running_steps(self) -> dict[str, StepProgress]:
        now = time.time()
        if not self.path.exists() or now - self.path.stat().st_mtime > IDLE_TIMEOUT_SECONDS:
            return {}
        if self._lock.acquire(blocking=False):  # otherwise another thread is reading the new events
            try:
                self._apply_new_events()
            finally:
                self._lock.release()
        return {
            step_name: progress
            for step_name, progress in list(self._progress_by_step.items())
            if now - progress.recent_samples[-1][0] < IDLE_TIMEOUT_SECONDS
        }

    def _apply_new_events(self) -> None:
        with open(self.path, "rb") as file:
            if (first_line := file.readline()) != self._first_line:  # each command truncates the file
                self._first_line, self._offset, self._progress_by_step = first_line, 0, {}
            file.seek(self._offset)
            while (lines := file.readlines(READ_CHUNK_BYTES)) and lines[0].endswith(b"\n"):
                complete_lines = b"".join(lines if lines[-1].endswith(b"\n") else lines[:-1])
                self._offset = file.seek(self._offset + len(complete_lines))
                for event in parse_events(complete_lines):
                    update_step_progress(self._progress_by_step, event)
