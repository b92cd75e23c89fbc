"""The executor base class: failure records, progress events, retries, exclusion of failing images, and publishing."""

import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from contextvars import copy_context
from typing import NoReturn

from ...schemas import rows
from ...schemas.errors import AllImagesFailedError, ImagesFailedError, LexidetError, summarize_error
from ...schemas.io.atomic import write_json
from ...schemas.records import read_rows
from ..graph.jobs import JobGraph
from ..graph.steps import RUN_SCOPE, StepSpec
from ..outputs.label_check import require_enough_labels
from ..outputs.publish import publish_results
from ..storage.events import append_event
from .caption_servers import CaptionServers
from .job_runner import FollowerJob
from .pending_jobs import DependencyFailedError, JobQueue, PendingJobs, ShardQueue, select_root_error
from .resources import has_same_resource_settings

MAX_ATTEMPTS = 3  # per job, when its worker dies
MAX_FAILED_SHARDS = 8  # after this many, the step stops to determine whether images or machines are the cause
MAX_UNCONFIRMED_CRASHES = 4  # images that may crash their workers before any image has succeeded

type ShardImage = tuple[str, str]  # a shard's name and an image's id
type Outcomes[Item] = Generator[tuple[Item, Exception | None]]


class WorkerDiedError(Exception):
    """A worker process crashed, was killed, or reached `ray.stall_seconds`."""


class Executor(ABC):
    """Runs the missing jobs of one command's `steps`. Several stages may run at once, each on its own thread."""

    def __init__(self, job_graph: JobGraph, steps: list[StepSpec]) -> None:
        self.job_graph, self.steps = job_graph, steps
        self.servers, self._crash_file_lock = CaptionServers(job_graph), threading.Lock()
        self.pending_jobs, self._attempted_jobs = PendingJobs(job_graph, steps), set[tuple[str, str]]()

    @abstractmethod
    def check_models(self) -> None:
        """Check the caption servers, GPUs and models, so that a misconfigured one fails before the first job."""

    @abstractmethod
    def _map_jobs(self, step: StepSpec, shards: JobQueue[str]) -> Outcomes[str]:
        """Run and commit each shard's job. A `WorkerDiedError` is yielded only after `MAX_ATTEMPTS` deaths."""

    @abstractmethod
    def _map_single_images(self, step: StepSpec, images: list[ShardImage]) -> Outcomes[ShardImage]:
        """Run `step` on each of `images` separately, without committing a result."""

    @abstractmethod
    def _run_training(self, step: StepSpec) -> None:
        """Run and commit the job of a training step."""

    def _unwrap_error(self, error: Exception) -> Exception:
        """Translate an error of the execution framework into the job's own, or into a `WorkerDiedError`."""
        return error

    def run_step(self, step: StepSpec) -> None:
        """Run each job of `step` once its inputs are done. One of them must be able to start."""
        try:
            self._run_and_record_step(step)
            if step.name == rows.INGEST:
                _require_readable_images(self.job_graph)
            self.pending_jobs.finish_step(step)
        finally:
            self.pending_jobs.abandon_step(step)

    def run_concurrently(self, steps: list[StepSpec], run_step: Callable[[StepSpec], None]) -> None:
        """Call `run_step` for each of `steps` on a thread of its own, once one of its jobs can start."""

        def run_or_abandon(step: StepSpec) -> None:
            try:
                run_step(step)
            finally:
                self.pending_jobs.abandon_step(step)

        pool = ThreadPoolExecutor(len(steps))  # not joined after an interrupt, since a job may take hours
        startable_steps = self.pending_jobs.iterate_startable_steps(steps)
        futures = [pool.submit(copy_context().run, run_or_abandon, step) for step in startable_steps]
        errors = [error for future in futures if (error := future.exception())]
        pool.shutdown()
        if errors or len(futures) < len(steps):
            raise select_root_error([*errors, DependencyFailedError(steps[0].stage)])

    def _run_and_record_step(self, step: StepSpec) -> None:
        job_graph, shards = self.job_graph, self.pending_jobs.shards[step.name]
        with self._record_failure(step):
            job_graph.store.remove_paths([job_graph.store.get_failure_path(step.name)])
            if step.is_training:
                require_enough_labels(job_graph, step, self.steps)
            append_event(job_graph.store.events_path, step=step.name, advance=0, total=self._count_images(step, shards))
            if step.is_training:
                self._run_training(step)
            else:
                self._run_jobs(step)
            job_graph.store.refresh_mirror(step.name)
            job_graph.verify_results(step)
            append_event(job_graph.store.events_path, step=step.name, finished=True)

    def finish_stage(self, stage: str) -> None:
        publish_results(self.job_graph, stage)

    def _create_follower(self, step: StepSpec, shard: str) -> FollowerJob | None:
        """Return the job to run with that of `step`. A retry has none, so that a crash is traced to its own step."""
        follower = next((other for other in self.steps if other.follows == step.name), None)
        is_retry = (step.name, shard) in self._attempted_jobs
        if not follower or is_retry or shard not in self.pending_jobs.shards[follower.name]:
            return None
        self._attempted_jobs.add((step.name, shard))
        if not has_same_resource_settings(step, follower, self.job_graph.settings.ray):
            return None
        return FollowerJob(follower, self.job_graph.create_job(follower, shard))

    def _connect_to_servers(self) -> None:
        for step in self.steps:
            if step.uses_remote_server:
                with self._record_failure(step):
                    self.servers.connect_step(step)

    def _run_jobs(self, step: StepSpec) -> None:
        """Run the pending jobs. Retry a shard in which every image raised, if another shard has succeeded."""

        def count_committed(shards: list[str]) -> None:
            image_count = sum(self.job_graph.shards[shard].image_count for shard in shards)
            append_event(self.job_graph.store.events_path, step=step.name, advance=image_count)
            for shard in shards:
                self.pending_jobs.finish_job(step, shard)

        reasons: dict[str, str] = {}
        shards = ShardQueue(self.pending_jobs, step, count_committed)
        with self.servers.exit_stack if step.uses_remote_server else nullcontext():
            deferred = self._attempt_jobs(step, shards, reasons)
            if deferred and self._has_results(step):
                self.job_graph.forget_stored_results(step)
                deferred = self._attempt_jobs(step, JobQueue(deferred), reasons)
        if reasons:
            self._exclude_images(reasons)
        if deferred:
            raise next(iter(deferred.values()))
        if shards.waiting_items:
            raise DependencyFailedError(step.stage)

    def _attempt_jobs(self, step: StepSpec, shards: JobQueue[str], reasons: dict[str, str]) -> dict[str, Exception]:
        """Return each shard's `AllImagesFailedError`. Single images that raised are added to `reasons`, by id."""
        deferred: dict[str, Exception] = {}
        crashed: dict[str, Exception] = {}
        outcomes = self.servers.map_jobs(step, shards) if step.uses_remote_server else self._map_jobs(step, shards)
        with closing(outcomes):
            for shard, error in outcomes:
                if isinstance(error, ImagesFailedError):
                    reasons |= error.reasons
                elif isinstance(error, AllImagesFailedError):
                    deferred[shard] = error
                    if len(deferred) == MAX_FAILED_SHARDS and not reasons and not self._has_results(step):
                        break
                elif isinstance(error, WorkerDiedError) and step.scope != RUN_SCOPE:
                    crashed[shard] = error
                    if len(crashed) == MAX_FAILED_SHARDS:
                        break
                elif error:
                    raise error
                else:
                    self.pending_jobs.finish_job(step, shard)
        if reasons:
            self._require_minority_failed(step, reasons)
        if crashed:
            self._exclude_crashing_images(step, list(crashed))
            raise next(iter(crashed.values()))
        return deferred

    def _require_minority_failed(self, step: StepSpec, reasons: dict[str, str]) -> None:
        image_count = self._count_images(step, list(self.job_graph.fingerprints[step.name]))
        if 2 * len(reasons) > image_count:
            raise LexidetError(
                f"{len(reasons)} of {image_count} images raised, so none is excluded: {next(iter(reasons.values()))}"
            )

    def _has_results(self, step: StepSpec) -> bool:
        self.job_graph.store.refresh_mirror(step.name)
        return bool(self.job_graph.load_result_entries(step))

    def _exclude_images(self, reasons: dict[str, str]) -> NoReturn:
        """Record `reasons` by image id, and raise so that the command plans again without those images."""
        store = self.job_graph.store
        with self._crash_file_lock:
            write_json(store.crash_file, store.read_crash_reasons() | reasons)
        raise LexidetError(f"{len(reasons)} failing images were excluded; resume the run to continue")

    def _exclude_crashing_images(self, step: StepSpec, shards: list[str]) -> None:
        """Run each image of `shards` alone. If some always crash the worker and others succeed, exclude the former."""
        job_graph, crashing_ids, any_passed = self.job_graph, [], False
        job_graph.store.refresh_mirror(step.name)
        finished = list(job_graph.load_result_entries(step))
        control_images = [
            (shard, image_id) for shard in finished[:1] for image_id in self._list_image_ids(step, shard)[:1]
        ]
        candidates = [(shard, image_id) for shard in shards for image_id in self._list_image_ids(step, shard)]
        with closing(self._map_single_images(step, control_images + candidates)) as outcomes:
            for (_, image_id), error in outcomes:
                if isinstance(error, WorkerDiedError):
                    crashing_ids.append(image_id)
                any_passed |= error is None  # an image that only raises is excluded by its job
                if not any_passed and len(crashing_ids) == MAX_UNCONFIRMED_CRASHES:
                    break
        if crashing_ids and any_passed:
            reason = f"killed its worker in {step.stage}, or made it hang, {MAX_ATTEMPTS} times out of {MAX_ATTEMPTS}"
            self._exclude_images(dict.fromkeys(crashing_ids, reason))

    def _list_image_ids(self, step: StepSpec, shard: str) -> list[str]:
        if step.name == rows.INGEST:
            listing_path = self.job_graph.store.get_listing_path(self.job_graph.shards[shard])
            return [row["id"] for row in read_rows(listing_path, ["id"])]
        return [row["id"] for row in self.job_graph.read_rows(rows.INGEST, shard)]

    def _count_images(self, step: StepSpec, shards: list[str]) -> int:
        job_graph = self.job_graph
        if step.scope == RUN_SCOPE:
            return 0
        if step.name == rows.INGEST or step.scope == "validation":
            field = "image_count" if step.name == rows.INGEST else f"{job_graph.settings.evaluate.split}_image_count"
            return sum(getattr(job_graph.shards[shard], field) for shard in shards)
        ingest_results = job_graph.load_result_entries(job_graph.steps[rows.INGEST])
        return sum(
            ingest_results[shard].kept if shard in ingest_results else job_graph.shards[shard].image_count
            for shard in shards
        )

    @contextmanager
    def _record_failure(self, step: StepSpec) -> Iterator[None]:
        """Record why `step` failed, in one line; the traceback goes to the run's log."""
        job_graph = self.job_graph
        try:
            yield
        except DependencyFailedError:
            raise
        except Exception as error:
            message = f"{step.stage}: {_describe_error(self._unwrap_error(error), job_graph)}"
            with suppress(OSError, LexidetError):  # the storage itself may have failed
                with open(job_graph.store.log_path, "a", encoding="utf-8", errors="backslashreplace") as log:
                    print(f"{step.name} failed", traceback.format_exc(), sep="\n", file=log)
                append_event(job_graph.store.events_path, step=step.name, failed=True)
                job_graph.record_failure(step, message)
            raise LexidetError(message) from error


def _describe_error(error: Exception, job_graph: JobGraph) -> str:
    if isinstance(error, LexidetError):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        return f"{error.strerror}: {error.filename or job_graph.store.directory}; fix that, then resume"
    is_crash = isinstance(error, WorkerDiedError)
    error_type = "a worker died, or made no progress for ray.stall_seconds" if is_crash else type(error).__name__
    return f"{error_type}: {summarize_error(error)} (traceback in {job_graph.store.log_path})"


def _require_readable_images(job_graph: JobGraph) -> None:
    shards, finished = job_graph.list_shards("source"), job_graph.load_result_entries(job_graph.steps[rows.INGEST])
    if all(shard.name in finished and not finished[shard.name].kept for shard in shards):
        first_row = read_rows(job_graph.get_result_path(rows.INGEST, shards[0].name))[0]
        raise LexidetError(
            f"{job_graph.plan.request.source} holds no readable image ({first_row['name']}: {first_row['reason']})"
        )
