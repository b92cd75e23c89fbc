"""The jobs of a command that have not finished, and which of them can start. All methods are thread-safe."""

import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from ...schemas import rows
from ...schemas.errors import LexidetError
from ..graph.jobs import JobGraph
from ..graph.resolve import expand_dependencies, list_dependencies
from ..graph.steps import RUN_SCOPE, StepSpec

# These take all of a machine, or time themselves, so their steps run one at a time, after every input is complete.
SEQUENTIAL_STAGES = ("train-rpn", "train-grounder", "train", "evaluate")
POLL_INTERVAL_SECONDS = 0.05


class DependencyFailedError(LexidetError):
    """A step stopped because one that it needs has failed, which is the error to report."""

    def __init__(self, stage: str) -> None:
        super().__init__(f"{stage} stopped, because a stage that it needs has failed")


def select_root_error(errors: list[BaseException]) -> BaseException:
    return min(errors, key=lambda error: isinstance(error, DependencyFailedError))


class PendingJobs:
    def __init__(self, job_graph: JobGraph, steps: list[StepSpec]) -> None:
        self.job_graph, self.changed = job_graph, threading.Condition()
        self.shards = {step.name: job_graph.list_pending_shards(step) for step in steps}  # at the command's start
        self._unfinished = {name: set(shards) for name, shards in self.shards.items()}
        self._failed_steps = set[str]()
        self._dependencies = {step.name: list_dependencies(step, job_graph.steps) for step in steps}
        self._barriers = {step.name: _list_barriers(job_graph, steps, step) for step in steps}
        self._ancestors = {
            step.name: {ancestor.name for ancestor in expand_dependencies([step], job_graph.steps)}
            | self._barriers[step.name]
            for step in steps
        }
        for step in steps:  # a step also fails with whatever its barriers need
            self._ancestors[step.name].update(*(self._ancestors.get(name, ()) for name in self._ancestors[step.name]))

    def finish_job(self, step: StepSpec, shard: str) -> None:
        """A step's last job counts as unfinished until `finish_step`, so that its checks precede what follows."""
        with self.changed:
            if len(self._unfinished[step.name]) > 1:
                self._unfinished[step.name].discard(shard)
                self.changed.notify_all()

    def finish_step(self, step: StepSpec) -> None:
        with self.changed:
            self._unfinished[step.name].clear()
            self.changed.notify_all()

    def abandon_step(self, step: StepSpec) -> None:
        """Mark `step` as failed, unless it has finished."""
        with self.changed:
            if self._unfinished[step.name]:
                self._failed_steps.add(step.name)
                self.changed.notify_all()

    def has_failed(self, step: StepSpec) -> bool:
        """Return whether `step`, or one that it needs, has failed."""
        with self.changed:
            return not self._failed_steps.isdisjoint(self._ancestors[step.name])

    def wait_for_steps(self, steps: list[StepSpec]) -> bool:
        """Block until all of `steps` have finished, and return true; or until one of them cannot."""

        def are_finished() -> bool:
            return not any(self._unfinished[step.name] for step in steps)

        with self.changed:
            self.changed.wait_for(lambda: are_finished() or any(map(self.has_failed, steps)))
            return are_finished()

    def can_start(self, step: StepSpec, shard: str) -> bool:
        with self.changed:
            return not any(map(self._unfinished.get, self._barriers[step.name])) and all(
                shards.isdisjoint(self.job_graph.list_input_shards(step, dependency, shard))
                for dependency in self._dependencies[step.name]
                if (shards := self._unfinished.get(dependency.name))
            )

    def iterate_startable_steps(self, steps: Iterable[StepSpec]) -> Iterator[StepSpec]:
        """Yield each of `steps` once one of its jobs can start, except those that a failure rules out."""
        waiting = list(steps)
        while True:
            with self.changed:
                if not (waiting := [step for step in waiting if not self.has_failed(step)]):
                    return
                startable = [step for step in waiting if self._has_startable_job(step)]
                if not startable:
                    self.changed.wait()
            waiting = [step for step in waiting if step not in startable]
            yield from startable

    def _has_startable_job(self, step: StepSpec) -> bool:
        shards = self.shards[step.name]
        return not shards or any(self.can_start(step, shard) for shard in shards)


def _list_barriers(job_graph: JobGraph, steps: list[StepSpec], step: StepSpec) -> set[str]:
    """Return the earlier steps that must finish all their jobs before `step` starts any."""
    stages = set[str]()
    if step.stage in SEQUENTIAL_STAGES:
        stage_steps = (other for other in steps if other.stage == step.stage)
        stages = {other.stage for other in expand_dependencies(stage_steps, job_graph.steps)}
    if job_graph.settings.caption.vllm:  # it fills the GPU
        stages.add(rows.CAPTION)
    # A job may use a whole-run result that is not its direct input, as every job uses mined class names.
    run_steps = [other for other in expand_dependencies([step], job_graph.steps) if other.scope == RUN_SCOPE]
    return {other.name for other in steps[: steps.index(step)] if other.stage in stages or other in run_steps}


class JobQueue[Item]:
    """Items that are handed out once each. In this base class, all are ready at once."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.waiting_items = list(items)

    @property
    def is_open(self) -> bool:
        """Whether a further item may become ready."""
        return bool(self.waiting_items)

    def take_ready_items(self) -> list[Item]:
        ready_items, self.waiting_items = self.waiting_items, []
        return ready_items

    def wait_until_ready(self) -> bool:
        """Block until an item is ready, without taking it. Return false if none will be."""
        while self.is_open:
            if ready_items := self.take_ready_items():
                self.waiting_items[:0] = ready_items
                return True
            time.sleep(POLL_INTERVAL_SECONDS)
        return False

    def __iter__(self) -> Iterator[Item]:
        """Yield each item, and block while none is ready."""
        while self.wait_until_ready():
            yield from self.take_ready_items()


class ShardQueue(JobQueue[str]):
    """The shards of `step`, each ready once its inputs are. It closes early if a step that it needs fails."""

    def __init__(self, pending_jobs: PendingJobs, step: StepSpec, count_committed: Callable[[list[str]], None]) -> None:
        """`count_committed` gets the shards whose result the job of `step.follows` has committed already."""
        super().__init__(pending_jobs.shards[step.name])
        self.pending_jobs, self.step, self.count_committed = pending_jobs, step, count_committed

    @property
    def is_open(self) -> bool:
        return bool(self.waiting_items) and not self.pending_jobs.has_failed(self.step)

    def take_ready_items(self) -> list[str]:
        if not self.is_open:
            return []
        step, job_graph = self.step, self.pending_jobs.job_graph
        is_ready = {shard: self.pending_jobs.can_start(step, shard) for shard in self.waiting_items}
        self.waiting_items = [shard for shard in is_ready if not is_ready[shard]]
        if (ready_shards := list(filter(is_ready.get, is_ready))) and step.follows:
            job_graph.store.refresh_mirror(step.name)
            missing = set(job_graph.list_missing_shards(step))
            self.count_committed([shard for shard in ready_shards if shard not in missing])
            return [shard for shard in ready_shards if shard in missing]
        return ready_shards


def map_on_threads[Item, Result](
    pool: ThreadPoolExecutor, function: Callable[[Item], Result], items: JobQueue[Item]
) -> Generator[Result]:
    """Yield `function` of each of `items` in order of completion. Closing it cancels the queued calls."""
    futures = set[Future[Result]]()
    try:
        while futures or items.is_open:
            futures |= {pool.submit(function, item) for item in items.take_ready_items()}
            if not futures:
                time.sleep(POLL_INTERVAL_SECONDS)
            done, futures = wait(futures, POLL_INTERVAL_SECONDS, FIRST_COMPLETED)
            yield from (future.result() for future in done)
    finally:
        for future in futures:
            future.cancel()
