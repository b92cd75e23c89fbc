"""Runs a step that only calls servers, in this process, which has the API key and can reach loopback addresses."""

import math
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from ...schemas.errors import AllImagesFailedError, ImagesFailedError
from ..graph.jobs import JobGraph
from ..graph.steps import StepSpec
from .cancellation import CancellationToken
from .job_runner import JobRunner
from .pending_jobs import JobQueue, map_on_threads


class CaptionServers:
    def __init__(self, job_graph: JobGraph) -> None:
        self.job_graph, self.settings = job_graph, job_graph.settings
        self.job_runner, self.exit_stack = JobRunner(), ExitStack()

    def connect_step(self, step: StepSpec) -> None:
        """Start vLLM if `caption.vllm` is set, then load `step`, which checks each server."""
        if self.settings.caption.vllm:
            from .vllm_server import serve_replicas  # its HTTP client is slow to import

            log_path = self.job_graph.store.local_directory / "vllm-log.txt"
            urls = self.exit_stack.enter_context(serve_replicas(self.settings.caption, log_path))
            self.settings = self.settings.apply_overrides({"caption.servers": urls, "caption.vllm": None})
        self.job_runner.load_step(step, self.settings)

    def map_jobs(self, step: StepSpec, shards: JobQueue[str]) -> Generator[tuple[str, Exception | None]]:
        """Run enough shards at once that no server is idle while one shard's last captions finish."""
        job_graph, caption = self.job_graph, self.settings.caption
        mean_shard_size = max(
            sum(job_graph.shards[shard].image_count for shard in shards.waiting_items) / len(shards.waiting_items), 1
        )
        thread_count = 2 + math.ceil(4 * caption.concurrency * len(caption.servers) / mean_shard_size)
        cancellation = CancellationToken(job_graph.store)

        def run_job(shard: str) -> tuple[str, Exception | None]:
            try:
                self.job_runner.run_job(
                    step, self.settings, cancellation.wrap_job(job_graph.create_job(step, shard)), 1
                )
            except (AllImagesFailedError, ImagesFailedError) as error:
                return shard, error
            return shard, None

        with ThreadPoolExecutor(thread_count) as pool, cancellation.cancel_on_interrupt():
            yield from map_on_threads(pool, run_job, shards)
