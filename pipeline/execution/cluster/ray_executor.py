"""Execution on Ray: actors that hold the models and run the jobs, and Ray Train for training."""

import socket
import tempfile
from collections.abc import Callable, Hashable
from contextlib import closing
from itertools import groupby
from typing import Any

import ray
from ray.exceptions import AuthenticationError, RayError, RayTaskError

from ....schemas.errors import LexidetError, summarize_error
from ...graph.jobs import JobGraph
from ...graph.steps import RUN_SCOPE, StepSpec
from ..base import Executor, Outcomes, ShardImage, WorkerDiedError
from ..pending_jobs import JobQueue
from ..resources import ResourceRequest, compute_actor_resources
from .actor_pool import ActorPool
from .ray_train import run_training


class RayExecutor(Executor):
    def __init__(self, job_graph: JobGraph, steps: list[StepSpec], address: str | None) -> None:
        super().__init__(job_graph, steps)
        _connect_to_ray(address)
        self.actor_pool = ActorPool(job_graph.settings, job_graph.settings.ray.patience_seconds if address else 0)

    def check_models(self) -> None:
        """Check the caption servers, and load every model once on an actor."""
        shares_gpu = self.job_graph.settings.caption.vllm and any(node.gpus for node in self.actor_pool.list_nodes())
        if not shares_gpu:
            self._connect_to_servers()
        # In reverse, so that the first step finds its model loaded.
        model_steps = [step for step in reversed(self.steps) if step.models and not step.uses_remote_server]
        for _, steps in groupby(model_steps, self._get_resources):
            self._load_models(list(steps))
        if shares_gpu and any(step.uses_remote_server for step in self.steps):
            self.actor_pool.release_idle_actors()  # vLLM reserves nearly all of the GPU's memory
            self._connect_to_servers()

    def _load_models(self, steps: list[StepSpec]) -> None:
        outcomes = self._map_on_actors(
            steps[-1], JobQueue(steps), lambda actor, step: actor.load_step.remote(step, self.job_graph.settings)
        )
        with closing(outcomes), self._record_failure(steps[-1]):
            failure = next(((step, error) for step, error in outcomes if error), None)
        if failure:
            with self._record_failure(failure[0]):
                raise failure[1]

    def _map_jobs(self, step: StepSpec, shards: JobQueue[str]) -> Outcomes[str]:
        job_graph, resources = self.job_graph, self._get_resources(step)
        thread_count = resources.thread_count
        if step.scope == RUN_SCOPE and not resources.gpus:  # the other cores are mostly idle then
            thread_count = max(int(min((node.cpus for node in self.actor_pool.list_nodes()), default=1)), thread_count)

        def submit_job(actor: Any, shard: str) -> Any:
            job, follower = job_graph.create_job(step, shard), self._create_follower(step, shard)
            return actor.run_job.remote(step, job_graph.settings, job, thread_count, follower=follower)

        return self._map_on_actors(step, shards, submit_job)

    def _map_single_images(self, step: StepSpec, images: list[ShardImage]) -> Outcomes[ShardImage]:
        job_graph, thread_count = self.job_graph, self._get_resources(step).thread_count

        def submit_image(actor: Any, image: ShardImage) -> Any:
            shard, image_id = image
            job = job_graph.create_job(step, shard)
            return actor.run_single_image.remote(step, job_graph.settings, job, thread_count, image_id)

        return self._map_on_actors(step, JobQueue(images), submit_image)

    def _run_training(self, step: StepSpec) -> None:
        run_training(self.job_graph, step, self.actor_pool)

    def _map_on_actors[Item: Hashable](
        self, step: StepSpec, items: JobQueue[Item], submit: Callable[[Any, Item], Any]
    ) -> Outcomes[Item]:
        with closing(self.actor_pool.map_unordered(step, self._get_resources(step), items, submit)) as outcomes:
            for item, error in outcomes:
                yield item, error and self._unwrap_error(error)

    def _get_resources(self, step: StepSpec) -> ResourceRequest:
        return compute_actor_resources(step, self.job_graph.settings.ray, self.actor_pool.list_nodes())

    def _unwrap_error(self, error: Exception) -> Exception:
        if not isinstance(error, RayError):
            return error
        if isinstance(error, RayTaskError) and isinstance(cause := error.cause, Exception):
            cause.add_note(str(error))  # the worker's traceback
            return cause
        crash_error = WorkerDiedError(summarize_error(error))
        crash_error.__cause__ = error
        return crash_error


def _connect_to_ray(address: str | None) -> None:
    local_options: dict[str, Any] = {
        "include_dashboard": False,
        "object_store_memory": 100 * 2**20,  # workers receive file paths, not pixels
        "_temp_dir": tempfile.gettempdir(),
    }
    try:
        host, _, port = (address or "").rpartition(":")
        if port.isdigit() and "/" not in host:  # Ray would retry a closed port for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=30).close()
        ray.init(address or "local", **({} if address else local_options))
    except AuthenticationError as error:
        raise LexidetError(
            f"the Ray cluster at {address} rejected the authentication token; set RAY_AUTH_TOKEN to its token"
        ) from error
    except (OSError, ValueError, OverflowError) as error:
        raise LexidetError(f"cannot connect to Ray at {address or 'localhost'}: {summarize_error(error)}") from error
