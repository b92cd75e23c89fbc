"""A pool of Ray actors that hold models and run jobs. Ray schedules them, and later steps reuse idle ones."""

import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from ....schemas.settings import Settings
from ...graph.steps import StepSpec
from ..allocator import configure_malloc
from ..base import MAX_ATTEMPTS
from ..devices import read_gpu_memory_gb
from ..job_runner import JobRunner
from ..pending_jobs import JobQueue
from ..resources import NodeResources, ResourceRequest, get_actor_count, make_scheduling_error

IDLE_TIMEOUT_SECONDS = 30  # an actor that is idle for this long is killed, which frees its resources
POLL_INTERVAL_SECONDS = 0.25
MEMORY_QUERY_TIMEOUT_SECONDS = 30


def set_up_process(resources: ResourceRequest) -> None:
    if not resources.gpus:  # Ray leaves every GPU visible to a worker that requests none
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    configure_malloc()


class WorkerActor(JobRunner):
    def __init__(self, resources: ResourceRequest) -> None:
        super().__init__(resources.gpus > 0)
        set_up_process(resources)

    def check_health(self) -> None:
        pass


REMOTE_ACTOR: Any = ray.remote(WorkerActor)
REMOTE_MEMORY_QUERY: Any = ray.remote(read_gpu_memory_gb)


class ActorPool:
    def __init__(self, settings: Settings, scheduling_timeout_seconds: float) -> None:
        """`scheduling_timeout_seconds` limits the wait for nodes that can satisfy a resource request."""
        self.settings, self.scheduling_timeout_seconds = settings, scheduling_timeout_seconds
        self.lock = threading.Lock()
        self.idle_actors: list[tuple[ResourceRequest, Any]] = []
        self.active_training_count = 0
        self._gpu_memory_gb: dict[str, float] = {}  # by node id
        self._node_cache: tuple[float, list[NodeResources]] = (float("-inf"), [])

    def list_nodes(self) -> list[NodeResources]:
        if time.monotonic() - self._node_cache[0] > 4 * POLL_INTERVAL_SECONDS:
            live_nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
            has_cuda = sys.platform != "darwin"  # Ray counts Apple's GPU, which the models do not use
            gpu_counts = {key: int(node.get("GPU", 0)) if has_cuda else 0 for key, node in live_nodes.items()}
            self._query_gpu_memory([key for key, count in gpu_counts.items() if count])
            nodes = [
                NodeResources(node["CPU"], gpu_counts[key], self._gpu_memory_gb.get(key, 0))
                for key, node in live_nodes.items()
                if node.get("CPU")
            ]
            self._node_cache = time.monotonic(), nodes
        return self._node_cache[1]

    def _query_gpu_memory(self, node_ids: list[str]) -> None:
        """Ask each new node for its GPUs' memory, which Ray does not report."""
        queries = {
            node_id: REMOTE_MEMORY_QUERY.options(num_cpus=0, label_selector={"ray.io/node-id": node_id}).remote()
            for node_id in node_ids
            if node_id not in self._gpu_memory_gb
        }
        for node_id, query in queries.items():
            try:
                self._gpu_memory_gb[node_id] = ray.get(query, timeout=MEMORY_QUERY_TIMEOUT_SECONDS)
            except RayError:  # a timeout too; the node then gets one actor for each GPU
                self._gpu_memory_gb[node_id] = 0

    def make_capacity_check(self, step: StepSpec, worker_count: int, resources: ResourceRequest) -> Callable[[], None]:
        """Return a function to poll, which raises once the workers have been unschedulable for the timeout.

        Ray itself waits indefinitely for a suitable node.
        """
        last_schedulable_time = time.monotonic()

        def check_capacity() -> None:
            nonlocal last_schedulable_time
            if resources.count_slots(nodes := self.list_nodes()) >= worker_count:
                last_schedulable_time = time.monotonic()
            elif time.monotonic() - last_schedulable_time >= self.scheduling_timeout_seconds:
                raise make_scheduling_error(step, self.settings, worker_count, resources, nodes)

        return check_capacity

    def map_unordered[Item: Hashable](
        self,
        step: StepSpec,
        resources: ResourceRequest,
        items: JobQueue[Item],
        submit: Callable[[Any, Item], Any],
    ) -> Generator[tuple[Item, RayError | None]]:
        """Call `submit(actor, item)` for each item, and yield `(item, error)` in order of completion.

        `error` is None, the task's exception, or the last of `MAX_ATTEMPTS` actor deaths. The pool has `ray.actors`
        actors for `step`, or by default as many as the live nodes can hold.
        """
        pending_items, crash_counts, failed_start_count = deque[Item](), Counter(), 0
        starting: dict[Any, Any] = {}  # actors, by the object reference of their health check
        running: dict[Any, tuple[Any, Item]] = {}
        require_capacity = self.make_capacity_check(step, 1, resources)
        max_actors = get_actor_count(step, self.settings.ray)
        try:
            while pending_items or running or items.is_open:
                pending_items += items.take_ready_items()
                if not pending_items and not running and not starting:
                    time.sleep(POLL_INTERVAL_SECONDS if items.is_open else 0)
                    continue
                require_capacity()
                pool_size = max_actors or max(resources.count_slots(self.list_nodes()), 1)
                starting = self._request_actors(
                    resources, max(min(len(pending_items), pool_size - len(running)), 0), starting
                )
                for object_ref in ray.wait([*running, *starting], timeout=POLL_INTERVAL_SECONDS)[0]:
                    error = _get_task_error(object_ref)
                    has_crashed = error is not None and not isinstance(error, RayTaskError)
                    actor, item = running.pop(object_ref, None) or (starting.pop(object_ref), None)
                    if has_crashed:
                        ray.kill(actor)
                    elif pending_items:
                        next_item = pending_items.popleft()
                        running[submit(actor, next_item)] = actor, next_item
                    else:
                        self._mark_idle(resources, actor)
                    if item is None:
                        failed_start_count = failed_start_count + 1 if error else 0
                        if error and failed_start_count > MAX_ATTEMPTS * pool_size:
                            raise error
                    elif has_crashed and crash_counts[item] + 1 < MAX_ATTEMPTS:
                        crash_counts[item] += 1
                        pending_items.appendleft(item)
                    else:
                        yield item, error
        finally:
            for actor in (*starting.values(), *(actor for actor, _ in running.values())):
                ray.kill(actor)

    def _request_actors(self, resources: ResourceRequest, count: int, starting: dict[Any, Any]) -> dict[Any, Any]:
        """Grow or shrink `starting` to `count` actors, preferring idle ones.

        If new actors are needed, idle actors with other resource requests are killed, so that they cannot block them.
        """
        if not count and not starting:
            return {}
        with self.lock:
            reusable = [entry for entry in self.idle_actors if entry[0] == resources][:count]
            self.idle_actors = [entry for entry in self.idle_actors if entry not in reusable]
        actor_class = REMOTE_ACTOR.options(num_cpus=resources.cpus, num_gpus=resources.gpus)
        new_actors = [actor_class.remote(resources) for _ in range(count - len(starting) - len(reusable))]
        candidates = [*((actor.check_health.remote(), actor) for _, actor in reusable), *starting.items()]
        candidates += [(actor.check_health.remote(), actor) for actor in new_actors]
        for _, actor in candidates[count:]:
            ray.kill(actor)
        if len(reusable) < count:
            # Reloading a GPU's models is slow, so its actors stay if they leave enough CPUs.
            keeps_gpu_actors = not resources.gpus and self._count_spare_cpus() >= resources.cpus
            self.release_idle_actors(lambda entry: entry[0] != resources and not (keeps_gpu_actors and entry[0].gpus))
        return dict(candidates[:count])

    def _count_spare_cpus(self) -> float:
        """Return a lower bound on the largest node's CPUs that no idle GPU actor holds."""
        with self.lock:
            held_cpus = sum(resources.cpus for resources, _ in self.idle_actors if resources.gpus)
        return max((node.cpus for node in self.list_nodes()), default=0) - held_cpus

    def _mark_idle(self, resources: ResourceRequest, actor: Any) -> None:
        with self.lock:
            self.idle_actors.append(idle_entry := (resources, actor))
        timer = threading.Timer(
            0 if self.active_training_count else IDLE_TIMEOUT_SECONDS,
            self.release_idle_actors,
            [lambda entry: entry is idle_entry],
        )
        timer.daemon = True
        timer.start()

    def release_idle_actors(
        self, predicate: Callable[[tuple[ResourceRequest, Any]], bool] = lambda entry: True
    ) -> None:
        """Kill the idle actors whose entries satisfy `predicate`."""
        with self.lock:
            for _, actor in filter(predicate, self.idle_actors):
                ray.kill(actor)
            self.idle_actors = [entry for entry in self.idle_actors if not predicate(entry)]

    @contextmanager
    def reserve_for_training(self) -> Iterator[None]:
        """Keep no idle actors within the block, so that Ray Train can schedule its own workers."""
        with self.lock:
            self.active_training_count += 1
        try:
            self.release_idle_actors()
            yield
        finally:
            with self.lock:
                self.active_training_count -= 1


def _get_task_error(object_ref: Any) -> RayError | None:
    try:
        ray.get(object_ref)
    except RayError as error:
        return error
    return None
