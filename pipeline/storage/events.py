"""Progress events: JSON lines that workers append to one file, and that the command and the dashboard display."""

import json
import time
from collections import deque
from pathlib import Path
from typing import Any

RATE_WINDOW_SECONDS = 60  # a sliding window, because training speeds up once its features are cached


def append_event(path: Path, **event: Any) -> None:
    with open(path, "a", encoding="utf-8") as file:
        file.write(json.dumps({"time": time.time(), **event}) + "\n")


def report_progress(path: Path, step: str, advance: int, total: int | None = None) -> None:
    append_event(path, step=step, advance=advance, total=total)


class StepProgress:
    """The completed count, total and rate of a running step."""

    def __init__(self, event: dict[str, Any]) -> None:
        self.completed, self.total = event["advance"], event["total"]
        self.first_sample = event["time"], self.completed
        self.recent_samples = deque([self.first_sample])  # (time, completed count) pairs

    def apply_event(self, event: dict[str, Any]) -> None:
        self.completed += event["advance"]
        self.recent_samples.append((event["time"], self.completed))
        while len(self.recent_samples) > 2 and event["time"] - self.recent_samples[1][0] > RATE_WINDOW_SECONDS:
            self.recent_samples.popleft()

    @property
    def rate(self) -> float:
        (start, start_count), (end, end_count) = self.recent_samples[0], self.recent_samples[-1]
        return (end_count - start_count) / (end - start) if end > start else 0

    @property
    def remaining_seconds(self) -> float | None:
        return max(self.total - self.completed, 0) / self.rate if self.rate and self.total else None


def update_step_progress(progress_by_step: dict[str, StepProgress], event: dict[str, Any]) -> StepProgress | None:
    """Apply `event` to the running steps' progress. Return that of its step, even if the step has just ended."""
    name = event.get("step", "")
    if event.get("finished") or event.get("failed"):
        return progress_by_step.pop(name, None)
    if event.get("total") is not None:
        progress_by_step[name] = StepProgress(event)
    elif name in progress_by_step and "advance" in event:
        progress_by_step[name].apply_event(event)
    return progress_by_step.get(name)


class EventReader:
    """Reads each complete line that is appended after the reader's creation, once."""

    def __init__(self, path: Path) -> None:
        self.path, self.offset = path, path.stat().st_size

    def read_new_events(self) -> list[dict[str, Any]]:
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            lines, separator, _ = file.read().rpartition(b"\n")
        self.offset += len(lines) + len(separator)
        return parse_events(lines)


def parse_events(lines: bytes) -> list[dict[str, Any]]:
    # Appends from several machines can interleave on a network file system, so malformed lines are skipped.
    return [
        json.loads(line)
        for line in lines.splitlines()
        if line.count(b'{"') == 1 and line.startswith(b"{") and line.endswith(b"}")
    ]
