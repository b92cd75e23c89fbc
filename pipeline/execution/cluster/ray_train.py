"""Execution of a training step with Ray Train."""

import os
import shutil
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

import ray

from ....schemas.errors import LexidetError
from ....schemas.io.object_store import is_bucket_path
from ...graph.jobs import JobGraph
from ...graph.steps import RUN_SCOPE, StepSpec
from ..base import MAX_ATTEMPTS
from ..devices import require_usable_gpu
from ..job_runner import JobRunner, download_inputs
from ..resources import compute_training_resources
from .actor_pool import POLL_INTERVAL_SECONDS, ActorPool, set_up_process


def run_training(job_graph: JobGraph, step: StepSpec, actor_pool: ActorPool) -> None:
    """Train, restarting on the live nodes after a failure, until `MAX_ATTEMPTS` attempts save no new checkpoint."""
    from ray.train import WorkerGroupError

    def list_checkpoint_times() -> list[int]:
        job_graph.store.refresh_mirror(step.name)
        return sorted(
            path.stat().st_mtime_ns
            for path in job_graph.get_result_path(step.name).with_suffix("").glob(".*.safetensors")
        )

    failure_count, checkpoint_times = 0, list_checkpoint_times()
    with actor_pool.reserve_for_training():
        while True:
            try:
                return _attempt_training(job_graph, step, actor_pool)
            except WorkerGroupError as error:
                previous_times, checkpoint_times = checkpoint_times, list_checkpoint_times()
                failure_count = failure_count + 1 if checkpoint_times == previous_times else 1
                causes = list(error.worker_failures.values())
                fatal_error = next((cause for cause in causes if isinstance(cause, LexidetError)), None)
                if fatal_error or failure_count == MAX_ATTEMPTS:
                    raise fatal_error or causes[0] from error


def _attempt_training(job_graph: JobGraph, step: StepSpec, actor_pool: ActorPool) -> None:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    job, settings = job_graph.create_job(step, RUN_SCOPE), job_graph.settings
    worker_count, resources = compute_training_resources(step, settings, actor_pool.list_nodes())
    require_capacity = actor_pool.make_capacity_check(step, worker_count, resources)
    require_capacity()
    # The stage keeps its own checkpoint in the run, so Ray Train's state never has to survive a kill.
    storage_directory = job_graph.store.cache_directory / "ray-train"
    shutil.rmtree(storage_directory / step.name, ignore_errors=True)

    def run_worker() -> None:
        set_up_process(resources)
        if resources.gpus:
            require_usable_gpu()
        if is_bucket_path(job.output_directory):  # before the process group, whose timeout a long download would exceed
            download_inputs(step, job)
        with _join_process_group(worker_count) as rank:
            JobRunner().run_job(step, settings, job, resources.thread_count, commit=rank == 0)

    scaling = ScalingConfig(
        num_workers=worker_count, use_gpu=resources.gpus > 0, resources_per_worker={"CPU": resources.cpus}
    )
    trainer = DataParallelTrainer(
        run_worker, scaling_config=scaling, run_config=RunConfig(step.name, str(storage_directory))
    )
    fit_future = Future[object]()

    def fit_trainer() -> None:
        try:
            fit_future.set_result(trainer.fit())
        except BaseException as error:
            fit_future.set_exception(error)

    threading.Thread(target=fit_trainer, daemon=True).start()
    while not wait([fit_future], POLL_INTERVAL_SECONDS).done:
        require_capacity()
    fit_future.result()


@contextmanager
def _join_process_group(worker_count: int) -> Iterator[int]:
    """Yield the worker's rank. Workers bind only their node's address, whereas `TorchTrainer` binds all interfaces."""
    if worker_count == 1:
        yield 0
        return
    import psutil
    import torch
    from ray.train import get_context
    from ray.train.collective import broadcast_from_rank_zero

    address, rank = ray.util.get_node_ip_address(), get_context().get_world_rank()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    listener = socket.create_server((address, 0)) if rank == 0 else None
    host, port = broadcast_from_rank_zero(listener.getsockname() if listener else ("", 0))
    store = torch.distributed.TCPStore(
        host, port, worker_count, is_master=rank == 0, master_listen_fd=listener.detach() if listener else None
    )
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, store=store, world_size=worker_count, rank=rank)
    try:
        yield rank
    finally:
        torch.distributed.destroy_process_group()
