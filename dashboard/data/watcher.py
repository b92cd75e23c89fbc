"""Refreshes a snapshot of the run on a background thread, so that no request waits for a large run to be indexed."""

import os
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from ...pipeline.graph.jobs import JobGraph
from ...pipeline.storage.run_store import RunStore
from ...schemas.errors import LexidetError
from ...schemas.io.directory_index import RUN_FILE
from .index import Partition, RunIndex, list_partitions
from .progress import ProgressReader
from .results import RunResults

REFRESH_TIMEOUT_SECONDS = 0.6  # how long a request waits for a refresh to finish
SLOW_REFRESH_SECONDS = 5  # a request does not wait for a refresh that has already taken this long
BUCKET_POLL_SECONDS = 10  # between listings of a run's bucket, while pages are requested


@dataclass(frozen=True)
class Snapshot:
    results: RunResults
    index: RunIndex
    progress: ProgressReader
    indexed_fraction: float  # of the partitions that are up to date
    errors: list[str]  # of the partitions that could not be built


class RunWatcher:
    def __init__(self, store: RunStore) -> None:
        self.store, self.progress = store, ProgressReader(store.events_path)
        self.index_directory = store.cache_directory / "dashboard"
        if not os.access(store.directory, os.W_OK):
            self._temporary_directory = tempfile.TemporaryDirectory(prefix="lexidet-")
            self.index_directory = Path(self._temporary_directory.name)
        self._snapshot: Snapshot | None = None
        self._partitions: dict[str, Partition] = {}  # by name; a stale one stays until its replacement is written
        self._refresh_error, self._change_stamps, self._refresh_start_time = "", None, 0.0
        self._lock, self._thread, self._is_closed = threading.Lock(), None, False
        self._last_poll_time, self._bucket_error = time.monotonic(), ""

    def start_refresh(self) -> threading.Thread:
        """Start a refresh if the run has changed and none is running, and return the latest refresh's thread."""
        with self._lock:
            if self.store.in_bucket and time.monotonic() - self._last_poll_time > BUCKET_POLL_SECONDS:
                self._last_poll_time = float("inf")
                threading.Thread(target=self._poll_bucket, daemon=True).start()
            is_refreshing = self._thread and self._thread.is_alive()
            if not is_refreshing and (change_stamps := self._read_change_stamps()) != self._change_stamps:
                self._change_stamps, self._thread = change_stamps, threading.Thread(target=self._run_refresh)
                self._refresh_start_time = time.monotonic()
                self._thread.start()
        assert self._thread
        return self._thread

    def wait_for_snapshot(self) -> tuple[Snapshot, bool]:
        """Wait briefly for any refresh. Return the latest snapshot, and whether the refresh is still running."""
        thread = self.start_refresh()
        thread.join(
            REFRESH_TIMEOUT_SECONDS if time.monotonic() - self._refresh_start_time < SLOW_REFRESH_SECONDS else 0
        )
        if self._bucket_error or self._refresh_error or not self._snapshot:
            raise LexidetError(self._bucket_error or self._refresh_error or "Reading the run")
        return self._snapshot, thread.is_alive()

    def get_snapshot(self) -> Snapshot:
        """Return the latest snapshot, without a refresh unless there is none yet."""
        return self._snapshot or self.wait_for_snapshot()[0]

    def close(self) -> None:
        self._is_closed = True

    def _poll_bucket(self) -> None:
        try:
            self.store.refresh_mirror()
            self._bucket_error = ""
        except (LexidetError, OSError) as error:
            self._bucket_error = str(error)
        self._last_poll_time = time.monotonic()

    def _read_change_stamps(self) -> list[object]:
        """Return values that change when the plan or a result is written or removed, or the index is deleted."""
        paths = [self.store.directory / RUN_FILE, *sorted((self.store.directory / "stages").glob("*"))]
        index_paths = set(self.index_directory.glob("*"))
        is_complete = all(index_paths.issuperset(partition.paths.values()) for partition in self._partitions.values())
        return [is_complete or object(), *(path.exists() and path.stat().st_mtime_ns for path in paths)]

    def _run_refresh(self) -> None:
        try:
            self._update_index()
        except (LexidetError, OSError) as error:
            self._refresh_error, self._change_stamps = str(error), None

    def _update_index(self) -> None:
        """Write the missing partitions, and publish a snapshot before the first and after each."""
        results, errors, previous_partitions = RunResults(JobGraph(self.store)), [], self._partitions
        self.progress.read_running_steps()  # parse the backlog of events here, not in a request
        empty_partitions, required_partitions = list_partitions(results, self.index_directory)
        available = {
            partition.name: previous
            for partition in required_partitions
            if (previous := previous_partitions.get(partition.name)) and previous.exists()
        }
        for partition in empty_partitions:
            if not partition.exists():
                partition.write_tables()
        available |= {
            partition.name: partition for partition in empty_partitions + required_partitions if partition.exists()
        }
        pending = [partition for partition in required_partitions if available.get(partition.name) is not partition]
        for remaining_count in reversed(range(len(pending) + 1)):
            self._partitions, self._refresh_error = dict(available), ""
            indexed_fraction = 1 - remaining_count / len(required_partitions)
            self._snapshot = Snapshot(results, RunIndex(available.values()), self.progress, indexed_fraction, [*errors])
            if self._is_closed or not remaining_count:
                break
            try:
                (partition := pending[-remaining_count]).write_tables()
                available[partition.name] = partition
            except LexidetError as error:  # a corrupt result affects only its own partition
                errors = list(dict.fromkeys([*errors, str(error)]))
        # Requests in progress may still read the previous partitions.
        used_partitions = (*previous_partitions.values(), *available.values())
        used_paths = {path for partition in used_partitions for path in partition.paths.values()}
        for path in set(self.index_directory.glob("*.parquet")) - used_paths:
            path.unlink(missing_ok=True)
