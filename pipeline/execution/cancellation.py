"""Cooperative cancellation of a job's threads in the calling process, which signals cannot interrupt."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...schemas.errors import LexidetError
from ...stages.job import Job
from ..storage.run_store import RunStore


class CancellationToken:
    def __init__(self, store: RunStore) -> None:
        self.store, self.is_cancelled = store, False

    def wrap_job(self, job: Job) -> Job:
        """Return `job` with a `report_progress` that raises after Ctrl-C, or once the run's lock is lost."""

        def report_progress(advance: int, total: int | None = None) -> None:
            if self.is_cancelled:
                raise LexidetError("the command was interrupted")
            self.store.require_lock()
            job.report_progress(advance, total)

        return replace(job, report_progress=report_progress)

    @contextmanager
    def cancel_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.is_cancelled = True
            raise
