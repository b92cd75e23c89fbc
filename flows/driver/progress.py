"""Progress bars with rate and remaining time, or log lines if the output is not a terminal."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from ...pipeline.storage.events import EventReader, StepProgress, update_step_progress

LOG_INTERVAL_SECONDS = 20
POLL_INTERVAL_SECONDS = 0.1


class ProgressBars:
    def __init__(self, quiet: bool, heading: str | None = None) -> None:
        self.heading = heading
        self.console = Console(stderr=True, quiet=quiet, highlight=False)
        self.is_interactive = self.console.is_terminal or self.console.is_jupyter
        columns = TextColumn("{task.description:<10}"), BarColumn(), TextColumn("{task.fields[status_text]}")
        self.bars = Progress(*columns, console=self.console, disable=not self.is_interactive, refresh_per_second=4)
        self.tasks: dict[str, TaskID] = {}
        self.progress_by_step: dict[str, StepProgress] = {}
        self.last_log_time = time.monotonic()

    def __enter__(self) -> Self:
        if self.heading:
            self.console.print(self.heading, style="dim")
        self.bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_interactive:
            self.bars.stop()

    @contextmanager
    def poll_in_background(self, reader: EventReader) -> Iterator[None]:
        """Show `reader`'s events from another thread, while this one runs the jobs."""
        stopped = threading.Event()

        def poll_events() -> None:
            while not stopped.wait(POLL_INTERVAL_SECONDS):
                self.render_events(reader.read_new_events())
            self.render_events(reader.read_new_events())

        thread = threading.Thread(target=poll_events, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def render_events(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            name, progress = event["step"], update_step_progress(self.progress_by_step, event)
            if "failed" in event:
                self.console.print(f"{name:<10} failed")
            elif progress:
                self._render_step(name, progress, event["time"] if "finished" in event else None)

    def _render_step(self, name: str, progress: StepProgress, end_time: float | None) -> None:
        completed, total, rate, time_labels = progress.completed, progress.total, progress.rate, []
        if end_time:
            start_time, initial_count = progress.first_sample
            completed, total, rate = total or 1, total or 1, (total - initial_count) / max(end_time - start_time, 1e-3)
            time_labels = [f"done in {timedelta(seconds=round(end_time - start_time))}"]
        elif (remaining_seconds := progress.remaining_seconds) is not None:
            time_labels = [f"{timedelta(seconds=round(remaining_seconds))} left"]
        status_text = "  ".join(([f"{completed}/{total}", f"{rate:.1f}/s"] if total > 1 else []) + time_labels)
        if name not in self.tasks:
            self.tasks[name] = self.bars.add_task(name, total=None, status_text="")
        self.bars.update(self.tasks[name], total=total or None, completed=completed, status_text=status_text)
        if not self.is_interactive and (
            end_time or (rate and time.monotonic() - self.last_log_time > LOG_INTERVAL_SECONDS)
        ):
            self.console.print(f"{name:<10} {status_text}")
            self.last_log_time = time.monotonic()
