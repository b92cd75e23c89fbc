import pytest

from lexidet.pipeline.execution.resources import NodeResources, ResourceRequest, make_scheduling_error
from lexidet.pipeline.graph.steps import STEPS
from lexidet.schemas.settings import Settings

CPU_NODE, GPU_NODE = NodeResources(cpus=16), NodeResources(cpus=8, gpus=1)


@pytest.mark.parametrize(("step_name", "overrides", "worker_count", "resources", "nodes", "expected_problem"), [
    ("ingest", {"ray.cpus.ingest": 64}, 1, ResourceRequest(64, 0), [CPU_NODE, GPU_NODE],
     "`ray.cpus.ingest=64` exceeds the largest node (16 CPUs); lower it or add a node"),
    ("embed", {"ray.cpus": 12}, 1, ResourceRequest(12, 1), [CPU_NODE, GPU_NODE],
     "`ray.cpus=12` exceeds the largest GPU node (8 CPUs)"),
    ("train", {"ray.gpus.train": 0.5}, 1, ResourceRequest(1, 1), [CPU_NODE],
     "`ray.gpus.train=0.5` needs a GPU"),
    ("train", {"train.workers": 4}, 4, ResourceRequest(8, 1), [GPU_NODE],
     "`train.workers=4` exceeds the cluster's capacity of 1"),
    ("ingest", {}, 1, ResourceRequest(1, 0), [],
     "the Ray cluster has no live node"),
])  # fmt: skip
def test_the_error_names_the_step_setting_and_value(
    step_name, overrides, worker_count, resources, nodes, expected_problem
):
    step = next(step for step in STEPS if step.name == step_name)
    error = make_scheduling_error(step, Settings().apply_overrides(overrides), worker_count, resources, nodes)
    assert str(error).startswith(f"cannot schedule step `{step_name}`: {expected_problem}")
