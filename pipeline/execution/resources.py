"""The number of a step's actors or training workers, and the CPUs and GPUs that each requests from Ray."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...schemas.errors import LexidetError
from ...schemas.settings import RaySettings, Settings
from ...schemas.settings.cluster import ALL_STAGES
from ..graph.steps import StepSpec

MAX_CPU_ACTORS_PER_NODE = 8  # a default limit, since each actor holds its own copy of the models
# A step that `shares_gpu` has one actor for each of these amounts of a GPU's memory and of its node's CPUs.
SHARED_GPU_MEMORY_GB, SHARED_GPU_CPUS, MAX_ACTORS_PER_GPU = 11, 2, 4
RESOURCE_UNIT_SCALE = 10_000  # Ray counts resources in units of 1/10,000


class NodeResources(NamedTuple):
    cpus: float
    gpus: int = 0
    gpu_memory_gb: float = 0  # of each GPU; 0 if it is unknown


@dataclass(frozen=True)
class ResourceRequest:
    cpus: float
    gpus: float

    @property
    def thread_count(self) -> int:
        return max(int(self.cpus), 1)

    def count_slots(self, nodes: list[NodeResources]) -> int:
        """Return how many such requests `nodes` can satisfy at once. A fractional GPU never spans two devices."""
        return sum(
            min(
                _count_allocations(node.cpus, self.cpus),
                node.gpus * _count_allocations(1, self.gpus) if self.gpus else RESOURCE_UNIT_SCALE,
            )
            for node in nodes
        )

    def __str__(self) -> str:
        return f"{self.cpus:g} CPUs" + (f" and {self.gpus:g} GPUs" if self.gpus else "")


def _count_allocations(capacity: float, requested: float) -> int:
    return round(capacity * RESOURCE_UNIT_SCALE) // max(round(requested * RESOURCE_UNIT_SCALE), 1)


def _floor_resource(amount: float) -> float:
    return math.floor(amount) or max(math.floor(amount * RESOURCE_UNIT_SCALE), 1) / RESOURCE_UNIT_SCALE


def _get_resource_setting(ray_settings: RaySettings, key: str, step: StepSpec) -> Any:
    """Return `ray.KEY` for the stage of `step`, or else for all stages. `cpu_only` steps get no GPU."""
    values = getattr(ray_settings, key)
    return 0 if key == "gpus" and step.cpu_only else values.get(step.settings_section, values.get(ALL_STAGES))


def allows_gpu(step: StepSpec, ray_settings: RaySettings) -> bool:
    return _get_resource_setting(ray_settings, "gpus", step) != 0


def has_same_resource_settings(step: StepSpec, other: StepSpec, ray_settings: RaySettings) -> bool:
    return all(
        _get_resource_setting(ray_settings, key, step) == _get_resource_setting(ray_settings, key, other)
        for key in ("actors", "cpus", "gpus")
    )


def _count_actors_per_gpu(nodes: list[NodeResources]) -> int:
    limits = (
        min(node.gpu_memory_gb // SHARED_GPU_MEMORY_GB, node.cpus // (node.gpus * SHARED_GPU_CPUS))
        for node in nodes
        if node.gpus
    )
    return int(max(min(MAX_ACTORS_PER_GPU, *limits), 1))


def get_actor_count(step: StepSpec, ray_settings: RaySettings) -> int | None:
    """Return `ray.actors` for `step`. None means as many as the nodes can hold."""
    return _get_resource_setting(ray_settings, "actors", step)


def compute_actor_resources(step: StepSpec, ray_settings: RaySettings, nodes: list[NodeResources]) -> ResourceRequest:
    """Return one actor's request.

    By default, actors use every GPU and half of the GPU nodes' CPUs. Without GPUs, they divide all CPUs among them.
    """
    actors, cpus, gpus = (_get_resource_setting(ray_settings, key, step) for key in ("actors", "cpus", "gpus"))
    total_gpus = sum(node.gpus for node in nodes)
    if gpus is None:
        default_actors = total_gpus * (_count_actors_per_gpu(nodes) if step.shares_gpu and total_gpus else 1)
        gpus = _floor_resource(1 / math.ceil((actors or default_actors) / total_gpus)) if total_gpus else 0
    eligible_nodes = [node for node in nodes if node.gpus or not gpus] or [NodeResources(1, 1)]
    min_node_cpus = min(node.cpus for node in eligible_nodes)
    if cpus is None and gpus:
        cpus_per_actor = min(node.cpus / (node.gpus * _count_allocations(1, gpus)) for node in eligible_nodes)
        # The other half of the CPUs is for stages that need no GPU.
        cpus = _floor_resource(cpus_per_actor / 2 if cpus_per_actor >= 2 else cpus_per_actor)
    elif cpus is None and actors:
        cpus = min(max(sum(node.cpus for node in eligible_nodes) // actors, 1), min_node_cpus)
    elif cpus is None:
        cpus = 1 if step.cpu_only else math.ceil(min_node_cpus / MAX_CPU_ACTORS_PER_NODE)
    return ResourceRequest(cpus, gpus)


def compute_training_resources(
    step: StepSpec, settings: Settings, nodes: list[NodeResources]
) -> tuple[int, ResourceRequest]:
    """Return the worker count and each worker's request: by default one per GPU, or one with all of a node's CPUs."""
    training, total_gpus = getattr(settings, step.settings_section), sum(node.gpus for node in nodes)
    cpus, gpus = (_get_resource_setting(settings.ray, key, step) for key in ("cpus", "gpus"))
    gpus = math.ceil(gpus) if gpus is not None else min(total_gpus, 1)  # NCCL cannot share a GPU
    eligible_nodes = [node for node in nodes if node.gpus or not gpus] or [NodeResources(1, 1)]
    worker_count = training.workers or (min(max(total_gpus, 1), training.batch_size) if gpus else 1)
    if cpus is None and gpus:
        cpus = _floor_resource(min(node.cpus / node.gpus for node in eligible_nodes))
    elif cpus is None:
        max_node_cpus = int(max(node.cpus for node in eligible_nodes))
        requests = (ResourceRequest(cpu_count, 0) for cpu_count in range(max_node_cpus, 0, -1))
        cpus = next((request.cpus for request in requests if request.count_slots(eligible_nodes) >= worker_count), 1)
    return worker_count, ResourceRequest(cpus, gpus)


def make_scheduling_error(
    step: StepSpec, settings: Settings, worker_count: int, resources: ResourceRequest, nodes: list[NodeResources]
) -> LexidetError:
    """Return an error that names the setting for which `nodes` cannot hold `worker_count` workers of `step`."""

    def format_setting(key: str, effective_value: float) -> str:
        values, section = getattr(settings.ray, key), step.settings_section
        if section not in values and ALL_STAGES in values:
            return f"`ray.{key}={values[ALL_STAGES]:g}`"
        return f"`ray.{key}.{section}={values.get(section, effective_value):g}`"

    eligible_nodes = [node for node in nodes if node.gpus or not resources.gpus]
    if not nodes:
        problem = "the Ray cluster has no live node with CPUs; add a node"
    elif not eligible_nodes:
        problem = f"{format_setting('gpus', resources.gpus)} needs a GPU, and no node has one; set it to 0 or add one"
    elif resources.cpus > (max_node_cpus := max(node.cpus for node in eligible_nodes)):
        problem = (
            f"{format_setting('cpus', resources.cpus)} exceeds the largest {'GPU ' if resources.gpus else ''}node "
            f"({max_node_cpus:g} CPUs); lower it or add a node"
        )
    else:
        problem = (
            f"`{step.settings_section}.workers={worker_count}` exceeds the cluster's capacity of "
            f"{resources.count_slots(nodes)} for workers with {resources} each; lower it or add a node"
        )
    return LexidetError(f"cannot schedule step `{step.name}`: {problem}, then resume")
