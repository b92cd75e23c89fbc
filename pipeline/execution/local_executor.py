"""Execution in the calling process, one job at a time, without Ray or Prefect."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from itertools import groupby

from ...schemas import rows
from ..graph.jobs import JobGraph
from ..graph.steps import RUN_SCOPE, StepSpec
from .base import Executor, Outcomes, ShardImage
from .cancellation import CancellationToken
from .devices import list_visible_gpus, require_usable_gpu
from .job_runner import JobRunner
from .pending_jobs import JobQueue
from .resources import allows_gpu
from .worker_process import WorkerProcess

# Above these image counts, Ray's parallelism can outweigh its start-up time.
MAX_DECODED_IMAGES, MAX_IMAGES = 512, 5120
DECODING_STEPS = (rows.INGEST, rows.SHARD)
NO_STALL_TIMEOUT = {"ray.stall_seconds": 1e9}


def is_small_workload(job_graph: JobGraph, steps: list[StepSpec]) -> bool:
    """Return whether `steps` run no model and have few pending images."""

    def is_small(step: StepSpec) -> bool:
        # A job on the whole run does not count, because it is a single process on Ray too.
        shards = [shard for shard in job_graph.list_pending_shards(step) if shard != RUN_SCOPE]
        decoded_shards = set(shards) if step.name in DECODING_STEPS else set[str]()
        if step.name == rows.INGEST and not job_graph.selected_shards:  # it decodes no image that it has stored
            decoded_shards -= {name.partition("-")[0] for name in job_graph.store.list_result_names(step.name)}
        return all(
            sum(job_graph.shards[shard].image_count for shard in names) <= max_images
            for names, max_images in ((decoded_shards, MAX_DECODED_IMAGES), (shards, MAX_IMAGES))
        )

    return all(step.cpu_only and is_small(step) for step in steps)


class LocalExecutor(Executor):
    isolated_steps = frozenset({rows.INGEST})  # run in a child process, since they decode untrusted images first

    def __init__(self, job_graph: JobGraph, steps: list[StepSpec]) -> None:
        super().__init__(job_graph, steps)
        self.job_runner, self.worker_process = JobRunner(), WorkerProcess(job_graph.store.log_path)
        self.thread_count = os.process_cpu_count() or 1
        # The watchdog terminates its process, which here may be a notebook or a paused debugger.
        self.in_process_settings = job_graph.settings.apply_overrides(NO_STALL_TIMEOUT)

    def run_steps(self) -> None:
        """Run the steps in order, and stop at the first failure."""
        with self.servers.exit_stack, closing(self.worker_process), _restore_torch_threads():
            self.check_models()
            for stage, steps in groupby(self.steps, lambda step: step.stage):
                for step in steps:
                    self.run_step(step)
                self.finish_stage(stage)

    def check_models(self) -> None:
        """Check the caption servers and the GPU. Each model is loaded only when its step starts."""
        self._connect_to_servers()
        gpu_steps = (
            step for step in self.steps if not step.uses_remote_server and allows_gpu(step, self.job_graph.settings.ray)
        )
        if (step := next(gpu_steps, None)) and list_visible_gpus():
            with self._record_failure(step):
                require_usable_gpu()

    def _map_jobs(self, step: StepSpec, shards: JobQueue[str]) -> Outcomes[str]:
        return _map_catching_errors(lambda shard: self._run_job(step, shard), shards)

    def _map_single_images(self, step: StepSpec, images: list[ShardImage]) -> Outcomes[ShardImage]:
        def run_image(image: ShardImage) -> None:
            shard, image_id = image
            job = self.job_graph.create_job(step, shard)
            self.worker_process.call_method(JobRunner.run_single_image, step, self.job_graph.settings, job, 1, image_id)

        return _map_catching_errors(run_image, images)

    def _run_training(self, step: StepSpec) -> None:
        self._run_job(step, RUN_SCOPE)

    def _run_job(self, step: StepSpec, shard: str) -> None:
        job_graph = self.job_graph
        job_graph.store.require_lock()
        job, cancellation = job_graph.create_job(step, shard), CancellationToken(job_graph.store)
        if step.name in self.isolated_steps:
            self.worker_process.call_method(JobRunner.run_job, step, job_graph.settings, job, self.thread_count)
            return
        with self._select_device(step), cancellation.cancel_on_interrupt():
            job, follower = cancellation.wrap_job(job), self._create_follower(step, shard)
            self.job_runner.run_job(step, self.in_process_settings, job, self.thread_count, follower=follower)

    def _select_device(self, step: StepSpec) -> AbstractContextManager[None]:
        if step.cpu_only or allows_gpu(step, self.job_graph.settings.ray):
            return nullcontext()
        from ...models.runtime.inference import use_cpu_only

        return use_cpu_only()


def _map_catching_errors[Item](function: Callable[[Item], None], items: Iterable[Item]) -> Outcomes[Item]:
    for item in items:
        try:
            function(item)
        except Exception as error:
            yield item, error
        else:
            yield item, None


@contextmanager
def _restore_torch_threads() -> Iterator[None]:
    """Restore the calling program's torch thread count, which jobs overwrite."""
    torch = sys.modules.get("torch")
    thread_count = torch.get_num_threads() if torch else 0
    try:
        yield
    finally:
        if torch:
            torch.set_num_threads(thread_count)
