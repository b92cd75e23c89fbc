"""Allocation of CPUs and GPUs to actors and training workers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexidet.pipeline.execution.resources import (
    NodeResources,
    ResourceRequest,
    compute_actor_resources,
    compute_training_resources,
)
from lexidet.pipeline.graph.steps import STEPS
from lexidet.schemas.settings import Settings

STEP_BY_NAME = {step.name: step for step in STEPS}
CLUSTERS = st.lists(
    st.builds(NodeResources, st.integers(1, 200), st.sampled_from([0, 0, 1, 3, 8])), min_size=1, max_size=5
)


@given(CLUSTERS)
def test_by_default_every_step_fits_and_every_gpu_is_used(nodes):
    settings, gpus = Settings().apply_overrides({"train.batch_size": 64}), sum(node.gpus for node in nodes)
    for step in STEPS:
        request = compute_actor_resources(step, settings.ray, nodes)
        assert request.count_slots(nodes) >= 1
        assert request.count_slots(nodes) * request.gpus == pytest.approx(0 if step.cpu_only else gpus, rel=1e-3)
    worker_count, request = compute_training_resources(STEP_BY_NAME["train"], settings, nodes)
    assert request.count_slots(nodes) >= worker_count == max(gpus, 1)


@given(CLUSTERS, st.integers(1, 40))
def test_the_requested_actors_fit_on_the_gpus(nodes, actor_count):
    nodes = [*nodes, NodeResources(4, 1)]
    assert (
        compute_actor_resources(
            STEP_BY_NAME["embed"], Settings().apply_overrides({"ray.actors": actor_count}).ray, nodes
        ).count_slots(nodes)
        >= actor_count
    )


def test_resources_are_set_by_stage():
    overrides = {"ray.gpus": "0.5", "ray.gpus.embed": "0.25", "ray.gpus.train-rpn": 0, "ray.cpus": {"Ingest": 2}}
    settings, nodes = Settings().apply_overrides(overrides), [NodeResources(16, 2)]
    requests = {
        name: compute_actor_resources(STEP_BY_NAME[name], settings.ray, nodes)
        for name in ("ingest", "propose", "embed")
    }
    assert requests == {
        "ingest": ResourceRequest(2, 0),
        "propose": ResourceRequest(2, 0.5),
        "embed": ResourceRequest(1, 0.25),
    }
    assert compute_training_resources(STEP_BY_NAME["rpn"], settings, nodes) == (1, ResourceRequest(16, 0))
    assert compute_training_resources(STEP_BY_NAME["train"], settings, nodes) == (2, ResourceRequest(8, 1))


def test_labelling_shares_a_gpu_as_far_as_its_memory_and_cores_allow():
    nodes = [NodeResources(16, 1, 8), NodeResources(16, 1, 24), NodeResources(16, 1, 80), NodeResources(12, 2, 80)]
    requests = [compute_actor_resources(STEP_BY_NAME["propose"], Settings().ray, [node]) for node in nodes]
    assert [request.count_slots([node]) for request, node in zip(requests, nodes, strict=True)] == [1, 2, 4, 6]
    assert compute_actor_resources(STEP_BY_NAME["caption"], Settings().ray, nodes[2:3]).gpus == 1
