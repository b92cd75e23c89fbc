"""Execution on this machine's cores and GPUs, in child processes, without Ray or Prefect."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from queue import LifoQueue

from ..graph.jobs import JobGraph
from ..graph.steps import RUN_SCOPE, StepSpec
from .base import Outcomes
from .devices import list_visible_gpus, read_gpu_memory_gb
from .job_runner import JobRunner
from .local_executor import LocalExecutor
from .pending_jobs import DependencyFailedError, JobQueue, map_on_threads
from .resources import NodeResources, ResourceRequest, compute_actor_resources, get_actor_count
from .worker_process import WorkerProcess


class ProcessExecutor(LocalExecutor):
    """Steps that run no model share one pool of workers, and overlap those that do, which run one at a time."""

    def __init__(self, job_graph: JobGraph, steps: list[StepSpec]) -> None:
        super().__init__(job_graph, steps)
        self.gpus, self.workers = list_visible_gpus(), list[WorkerProcess]()
        self.nodes = [NodeResources(self.thread_count, len(self.gpus), read_gpu_memory_gb())]
        self.cpu_pool = self._create_pool(ResourceRequest(1, 0), self.thread_count)

    def run_steps(self) -> None:
        with self.servers.exit_stack:
            try:
                self.check_models()
                self.run_concurrently(self.steps, self._run_and_publish)
            finally:
                self._stop_workers()

    def _run_and_publish(self, step: StepSpec) -> None:
        self.run_step(step)
        stage_steps = [other for other in self.steps if other.stage == step.stage]
        if step == stage_steps[-1] and self.pending_jobs.wait_for_steps(stage_steps):
            self.finish_stage(step.stage)

    def check_models(self) -> None:
        """Check the caption servers. Each worker checks its own GPU."""
        self._connect_to_servers()

    def _stop_workers(self) -> None:
        for step in self.steps:
            self.pending_jobs.abandon_step(step)
        for worker in (self.worker_process, *self.workers):
            worker.terminate()

    def _map_jobs(self, step: StepSpec, shards: JobQueue[str]) -> Outcomes[str]:
        if step.cpu_only:
            yield from self._map_on_workers(step, shards, self.cpu_pool, self.thread_count, 1)
            return
        earlier_steps = self.steps[: self.steps.index(step)]
        model_steps = [other for other in earlier_steps if not (other.cpu_only or other.uses_remote_server)]
        if not (shards.wait_until_ready() and self.pending_jobs.wait_for_steps(model_steps)):
            return
        resources = compute_actor_resources(step, self.job_graph.settings.ray, self.nodes)
        worker_count = max(resources.count_slots(self.nodes), 1)
        worker_count = min(get_actor_count(step, self.job_graph.settings.ray) or worker_count, worker_count)
        thread_count = self.thread_count if step.scope == RUN_SCOPE else resources.thread_count
        pool = self._create_pool(resources, worker_count)
        with ExitStack() as stack:  # closing the workers frees their models
            for worker in pool.queue:
                stack.enter_context(closing(worker))
            yield from self._map_on_workers(step, shards, pool, worker_count, thread_count)

    def _run_training(self, step: StepSpec) -> None:
        if not (outcomes := list(self._map_jobs(step, JobQueue([RUN_SCOPE])))):
            raise DependencyFailedError(step.stage)
        if error := outcomes[0][1]:
            raise error

    def _create_pool(self, resources: ResourceRequest, worker_count: int) -> LifoQueue[WorkerProcess]:
        """Return idle workers, which start on first use. The last one used is the next, so few start needlessly."""
        pool, threads = LifoQueue[WorkerProcess](), str(resources.thread_count)
        for index in reversed(range(worker_count)):
            gpu = self.gpus[index % len(self.gpus)] if resources.gpus and self.gpus else ""
            environment = {"CUDA_VISIBLE_DEVICES": gpu, "OMP_NUM_THREADS": threads}
            self.workers.append(
                worker := WorkerProcess(self.job_graph.store.log_path, environment, requires_gpu=bool(gpu))
            )
            pool.put(worker)
        return pool

    def _map_on_workers(
        self,
        step: StepSpec,
        shards: JobQueue[str],
        pool: LifoQueue[WorkerProcess],
        worker_count: int,
        thread_count: int,
    ) -> Outcomes[str]:
        job_graph = self.job_graph

        def run_job(shard: str) -> tuple[str, Exception | None]:
            worker = pool.get()
            try:
                job_graph.store.require_lock()
                job, follower = job_graph.create_job(step, shard), self._create_follower(step, shard)
                worker.call_method(JobRunner.run_job, step, job_graph.settings, job, thread_count, follower=follower)
            except Exception as error:
                return shard, error
            finally:
                pool.put(worker)
            return shard, None

        with ThreadPoolExecutor(worker_count) as threads:
            yield from map_on_threads(threads, run_job, shards)
