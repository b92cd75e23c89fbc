"""Run jobs in this process, holding one step's models at a time."""

import faulthandler
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

from ...schemas.errors import ImagesFailedError
from ...schemas.io.atomic import list_visible_files
from ...schemas.io.fingerprints import compute_fingerprint
from ...schemas.io.object_mirror import sync_mirror
from ...schemas.io.object_store import MAX_CONCURRENT_REQUESTS, is_bucket_path, upload_unsynced_files
from ...schemas.records import Row, write_result
from ...schemas.settings import Settings
from ...stages.base import FollowingStep, Step
from ...stages.job import Job, ignore_batch, ignore_progress
from ...stages.training.checkpoint import read_training_seconds
from ..graph.step_settings import restrict_settings
from ..graph.steps import RUN_SCOPE, StepSpec
from .devices import describe_device, require_usable_gpu
from .image_isolation import isolate_failures, list_image_ids, may_be_image_error, restrict_job
from .row_reuse import INPUT_HASH_COLUMN, compute_input_hashes, find_reusable_rows


class FollowerJob(NamedTuple):
    """The job of a step that `follows` another, on the same shard."""

    step: StepSpec
    job: Job


class SharedBatches:
    """Runs a following step on each batch of images that the step before it has decoded."""

    def __init__(self, runner: JobRunner, step: StepSpec, settings: Settings) -> None:
        self.runner, self.step, self.settings = runner, step, settings
        self.rows_by_id: dict[str, Row] = {}
        self.seconds, self.has_failed = 0.0, False

    def __call__(self, *batch: list[Any]) -> None:
        start_time = time.time()
        with self._defer_errors():
            if not self.has_failed:
                self.runner.load_step(self.step, self.settings)
                step_instance = cast(FollowingStep, self.runner.step_instance)
                self.rows_by_id |= {row["id"]: row for row in step_instance.run_batch(*batch)}
        self.seconds += time.time() - start_time

    def commit_job(self, job: Job, leading_job: Job, thread_count: int) -> None:
        """Run `job`, which computes only the rows that no batch gave."""
        job = replace(job, shared_rows=self.rows_by_id, report_progress=lambda *_: leading_job.report_progress(0))
        with self._defer_errors():
            if not self.has_failed:
                self.runner.run_job(self.step, self.settings, job, thread_count, earlier_seconds=self.seconds)

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        """After an error the job stays pending, so that its own step retries it and reports the cause."""
        try:
            yield
        except Exception:
            self.has_failed = True


class JobRunner:
    def __init__(self, requires_gpu: bool = False) -> None:
        self.has_unchecked_gpu = requires_gpu
        self.loaded_spec: tuple[StepSpec, Settings] | None = None
        self.step_instance: Step | None = None
        self.control_job: Job | None = None  # the loaded step's last job that passed
        self.follower_runner: JobRunner | None = None

    def load_step(self, step: StepSpec, settings: Settings) -> None:
        if self.has_unchecked_gpu:  # not in the constructor, whose errors Ray reports as a dead actor
            require_usable_gpu()
            self.has_unchecked_gpu = False
        if self.loaded_spec != (step, settings):
            # Free the previous step's models first.
            self.loaded_spec = self.step_instance = self.control_job = self.follower_runner = None
            module, _, name = step.class_path.partition(":")
            self.step_instance = getattr(import_module(f"...stages.{module}", __package__), name)(
                restrict_settings(settings, step)
            )
            self.loaded_spec = step, settings

    def run_job(
        self,
        step: StepSpec,
        settings: Settings,
        job: Job,
        thread_count: int,
        commit: bool = True,
        follower: FollowerJob | None = None,
        earlier_seconds: float = 0.0,
    ) -> None:
        """Run a job and commit it. The result has a fixed name and is written atomically, so a retry is idempotent."""
        self._prepare_job(step, settings, job, thread_count)
        # Earlier attempts at a training, reused rows and shared batches count towards the job's duration.
        earlier_seconds += read_training_seconds(job.output_directory) if step.is_training else 0.0
        start_time, original_job, shared_batches = time.time(), job, None
        if follower:
            self.follower_runner = self.follower_runner or JobRunner()
            shared_batches = SharedBatches(self.follower_runner, follower.step, settings)
            job = replace(job, share_batch=shared_batches)
        # Servers have timeouts, and other jobs on the whole run report no progress. In training, only the first
        # worker does, but it waits for any other that hangs.
        uses_watchdog = commit and not step.uses_remote_server and (step.is_training or step.scope != RUN_SCOPE)
        with (
            _run_with_watchdog(job, settings.ray.stall_seconds) if uses_watchdog else nullcontext(job) as monitored_job
        ):
            job = replace(monitored_job, thread_count=thread_count)
            if step.scope == RUN_SCOPE:
                rows, errors = self._run_step(job), {}
            elif step.reuses_rows:
                rows, errors, reused_seconds = self._run_changed_images(step, job)
                earlier_seconds += reused_seconds
            else:
                rows, errors = self._run_isolating_failures(step, job, None, [])
        if not commit:
            return
        # With errors, the rows that passed are stored under another name, for the job's successor to reuse.
        path = (
            job.output_directory.with_name(f"{job.shard_name}-{compute_fingerprint(job.output_directory.name)}")
            if errors
            else job.output_directory
        )
        if step.reuses_rows or not errors:
            upload_unsynced_files(list_visible_files(path))
            start_time -= earlier_seconds
            seconds = time.time() - start_time - (shared_batches.seconds if shared_batches else 0)
            write_result(path.with_suffix(".parquet"), rows, start_time, seconds, describe_device())
        if errors:
            raise ImagesFailedError(
                {key: f"raised an exception in {step.stage}: {text}" for key, text in errors.items()}
            )
        if follower and shared_batches:
            shared_batches.commit_job(follower.job, original_job, thread_count)

    def _run_step(self, job: Job) -> list[Row]:
        assert self.step_instance
        return list(self.step_instance.run(job))

    def _run_changed_images(self, step: StepSpec, job: Job) -> tuple[list[Row], dict[str, str], float]:
        """Return the rows, the errors by image id, and the seconds that the reused rows once took."""
        input_hashes = compute_input_hashes(step, job)
        rows, seconds = find_reusable_rows(job.previous_results, input_hashes)
        pending_ids, errors = [image_id for image_id in input_hashes if image_id not in rows], {}
        job.report_progress(len(rows))
        if pending_ids:
            new_rows, errors = self._run_isolating_failures(step, job, pending_ids if rows else None, list(rows))
            rows |= {row["id"]: row for row in new_rows}
        return (
            [{**rows[key], INPUT_HASH_COLUMN: value} for key, value in input_hashes.items() if key in rows],
            errors,
            seconds,
        )

    def _run_isolating_failures(
        self, step: StepSpec, job: Job, image_ids: Sequence[str] | None, passing_ids: list[str]
    ) -> tuple[list[Row], dict[str, str]]:
        """Run `image_ids`, or the whole job. `passing_ids` are other images of the job that are known to pass."""

        def run_images(ids: Sequence[str]) -> list[Row]:
            with restrict_job(job, ids) as restricted:
                rows = self._run_step(restricted)
            passing_ids.append(ids[0])
            return rows

        def run_control() -> bool:
            if not (control := job if passing_ids else self.control_job or job.control_job):
                return False
            if is_bucket_path(control.output_directory):
                download_inputs(step, control)
            with restrict_job(control, passing_ids[:1] or list_image_ids(control)[:1]) as restricted:
                # An exception here is the step's failure.
                self._run_step(replace(restricted, report_progress=ignore_progress))
            return True

        try:
            rows = self._run_step(job) if image_ids is None else run_images(image_ids)
        except Exception as error:
            if not may_be_image_error(error) or not (image_ids := image_ids or list_image_ids(job)):
                raise
            rows, errors = isolate_failures(run_images, image_ids, run_control)
            if not errors and not step.reuses_rows:  # no image is the cause, and the parts cannot be joined
                raise
            return rows, errors
        self.control_job = replace(job, share_batch=ignore_batch, shared_rows={}) if rows else self.control_job
        return rows, {}

    def run_single_image(self, step: StepSpec, settings: Settings, job: Job, thread_count: int, image_id: str) -> None:
        """Run a job on one of its images without committing, to test whether that image crashes the process."""
        self._prepare_job(step, settings, job, thread_count)
        with (
            restrict_job(replace(job, report_progress=ignore_progress), [image_id]) as restricted,
            _run_with_watchdog(restricted, settings.ray.stall_seconds) as monitored_job,
        ):
            self._run_step(monitored_job)

    def _prepare_job(self, step: StepSpec, settings: Settings, job: Job, thread_count: int) -> None:
        self.load_step(step, settings)
        if is_bucket_path(job.output_directory):
            download_inputs(step, job)
        if torch := sys.modules.get("torch"):  # steps without a model must not import it
            torch.set_num_threads(thread_count)
            torch.backends.cuda.enable_cudnn_sdp(False)  # no faster here, and it plans for 50 ms at each new shape


@contextmanager
def _run_with_watchdog(job: Job, timeout_seconds: float) -> Iterator[Job]:
    """Print the stacks and exit, even from native code, if `job` reports no progress for `timeout_seconds`."""
    last_reset_time = float("-inf")

    def reset_timer() -> None:
        nonlocal last_reset_time
        if time.monotonic() - last_reset_time > timeout_seconds / 100:  # each reset starts a thread
            last_reset_time = time.monotonic()
            faulthandler.dump_traceback_later(timeout_seconds, exit=True, file=2)

    def report_progress(advance: int, total: int | None = None) -> None:
        reset_timer()
        job.report_progress(advance, total)

    reset_timer()
    try:
        yield replace(job, report_progress=report_progress)
    finally:
        faulthandler.cancel_dump_traceback_later()


def download_inputs(step: StepSpec, job: Job) -> None:
    """Download a job's inputs, and the output of any earlier attempt at it."""

    def download_result(result: Path) -> None:
        sync_mirror(result.parent, lambda name: not (step.cpu_only and name.endswith(".tar")), result.stem)

    job.cache_directory.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        list(pool.map(download_result, chain([job.output_directory], *job.inputs.values())))
