"""Runs with GPU batch sizes, recipes and out-of-memory errors. The tests marked `cuda` need a GPU."""

import json

import numpy as np
import pytest
import torch

import lexidet
from lexidet.models.encoders.region_encoder import ImageTextEncoder
from lexidet.models.grounders import multi_view
from lexidet.models.grounders.owl import OwlGrounder
from lexidet.models.proposers.detr import DetrProposer
from lexidet.models.runtime import adaptive_batch
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.recipe import load_recipe
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.records import read_rows
from lexidet.schemas.settings import Settings
from lexidet.stages.labelling.embed import EmbedStep
from lexidet.stages.labelling.propose import ProposeStep
from lexidet.stages.training.objectives.dense import DenseObjective

from ...support.model_inputs import SynchronizationCounter, limit_batch_size

METHODS = ("detclip", "marvelovd", "decola", "llmdet", "yolo-world")


@pytest.mark.parametrize("capacity", [16, 2])
def test_batched_results_equal_unbatched_results(
    tmp_path, photo_directory, fused_settings, executed_jobs, monkeypatch, capacity
):
    """`capacity` is the number of images that fit in memory."""
    settings = {**fused_settings, "embed.view_gain": 0.001, "ingest.shard_size": 10, "propose.tile_size": 450}
    settings |= {"propose.precision": "fp32", "embed.precision": "fp32"}
    batch_sizes, results, predict_batch = [], [], DetrProposer._predict_batch

    def record_batch_size(proposer, views):
        batch_sizes.append(len(views))
        return predict_batch(proposer, views)

    for owner, name, function in (
        (DetrProposer, "_predict_batch", record_batch_size),
        (OwlGrounder, "_predict", OwlGrounder._predict),
        (ImageTextEncoder, "_prepare_pixels", ImageTextEncoder._prepare_pixels),
    ):
        monkeypatch.setattr(owner, name, limit_batch_size(function, capacity, lambda _, views, *__: len(views)))
    for batch_size in (1, 8):
        monkeypatch.setattr(adaptive_batch, "CPU_BATCH_SIZE", batch_size)
        monkeypatch.setattr(adaptive_batch, "MAX_GPU_BATCH_SIZE", batch_size)
        lexidet.run(photo_directory, tmp_path / f"run-{batch_size}", "cat", until="embed", settings=settings)
        job_graph = JobGraph(RunStore(tmp_path / f"run-{batch_size}"))
        results.append(
            [row for step in ("propose", "embed") for row in read_rows(job_graph.get_result_path(step, "00000"))]
        )
    assert max(batch_sizes) <= capacity and (capacity == 2 or max(batch_sizes) > 2)
    assert len({row["tiles"] for row in results[0] if "tiles" in row}) > 1
    for unbatched, batched in zip(*results, strict=True):
        assert unbatched["id"] == batched["id"]
        if "boxes" in unbatched:
            assert np.allclose(unbatched["boxes"].xyxy, batched["boxes"].xyxy, atol=0.1)
        keys = unbatched.keys() & {"detector_vectors", "detector_statistics", "box_vectors", "image_vector"}
        assert all(np.allclose(unbatched[key], batched[key], atol=3e-3, rtol=2e-3) for key in keys)


def test_the_number_of_host_synchronizations_does_not_grow_with_the_batch(fused_settings, monkeypatch):
    monkeypatch.setattr(adaptive_batch, "CPU_BATCH_SIZE", 8)
    settings = Settings().apply_overrides(fused_settings)
    propose_step, embed_step, counts = ProposeStep(settings), EmbedStep(settings), []
    propose_step.proposer.max_boxes = 100  # so that its ten boxes do not count as saturated
    monkeypatch.setattr(multi_view, "SMALL_BOX_SIZE_FRACTION", 1.1)  # so that every image is tiled
    for batch_size in (1, 2, 8):  # the first call embeds the prompts
        views = list(torch.randint(256, (batch_size, 200, 300, 3), dtype=torch.uint8, device=propose_step.device))
        images = [{"id": str(index), "width": 300, "height": 200} for index in range(batch_size)]
        with SynchronizationCounter() as counter:
            proposal_rows = propose_step.propose_boxes(None, images, views, [["thing"]], None)
            embed_step.run_batch(images, views, proposal_rows)
        counts.append(counter.count)
    assert {row["tiles"] for row in proposal_rows} == {5} and 0 < counts[1] == counts[2] <= 10


def test_training_accumulates_whole_batches_after_running_out_of_memory(
    tmp_path, photo_directory, tiny_model_settings, executed_jobs, monkeypatch
):
    batch_sizes, compute_losses = [], DenseObjective.__call__

    def record_batch_size(objective, batch):
        batch_sizes.append(len(batch.views))
        return compute_losses(objective, batch)

    monkeypatch.setattr(
        DenseObjective, "__call__", limit_batch_size(record_batch_size, 2, lambda _, batch: len(batch.views))
    )
    result = lexidet.run(
        photo_directory, tmp_path / "run", "cat", until="train", settings={**tiny_model_settings, "train.batch_size": 5}
    )
    assert result.stages["train"]["state"] == "done" and batch_sizes == [2, 2, 1] * tiny_model_settings["train.steps"]


@pytest.mark.slow
@pytest.mark.parametrize("tiny_grounding_dino", ["MMGroundingDino"], indirect=True)
@pytest.mark.parametrize("recipe", ["gpu", *(f"paper-{name}" for name in METHODS)])
def test_a_recipe_for_large_machines_runs_on_tiny_models(
    tmp_path, photo_directory, tiny_model_settings, executed_jobs, write_coco, recipe, tiny_grounding_dino
):
    """Only the models, the step counts and the batch sizes differ from the recipe."""
    boxes = {name: [("cat", [1, 2, 300, 200])] for name in ("chelsea.png", "astronaut.png")}
    write_coco(photo_directory / "boxes.json", photo_directory, boxes, {"chelsea.png": "A cat beside a cup."})
    recipe_settings = load_recipe(recipe)
    settings = {key: value for key, value in tiny_model_settings.items() if key.endswith((".model", ".batch_size"))}
    settings |= {f"{stage}.steps": 2 for stage in ("train", "train-rpn", "train-grounder")}
    settings |= {"caption.enabled": False, "label.threshold": 0, "label.min_score": 0, "train.cache_gb": 0}
    if recipe_settings.train.model.startswith("darknet"):
        del settings["train.model"]
    if recipe_settings.ground.model:
        settings["ground.model"] = str(tiny_grounding_dino)
    if recipe_settings.llmdet.detector:
        language_model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        settings |= {"llmdet.detector": str(tiny_grounding_dino), "llmdet.model": language_model, "llmdet.min_words": 1}
        settings |= {"llmdet.align_steps": 1, "llmdet.align_batch_size": 1}
    result = lexidet.run(
        photo_directory, tmp_path / "run", "cat,cup", photo_directory / "nested", recipe, settings=settings
    )
    assert {stage["state"] for stage in result.stages.values()} == {"done"} and result.report


@pytest.mark.cuda
@pytest.mark.parametrize("head", ["dense", "two-stage", "query"])
def test_each_head_trains_and_predicts_on_the_gpu(
    tmp_path, photo_directory, tiny_model_settings, executed_jobs, write_coco, head
):
    write_coco(photo_directory / "boxes.json", photo_directory, {"chelsea.png": [("cat", [1, 2, 300, 200])]})
    settings = {
        **tiny_model_settings,
        "train.head": head,
        "train-rpn.enabled": True,
        "ground.enabled": True,
        "train.min_boxes": 0,
    }
    result = lexidet.run(
        photo_directory, tmp_path / "run", "cat,cup", val=photo_directory / "nested", settings=settings
    )
    assert {stage["state"] for stage in result.stages.values()} == {"done"}
    detector = lexidet.Detector.load(tmp_path / "run")
    assert detector.device.type == "cuda" and len(detector.predict(photo_directory / "chelsea.png", min_score=0))


@pytest.mark.cuda
def test_actors_that_share_a_gpu_agree_with_the_cpu(tmp_path, photo_directory, tiny_model_settings, run_cli):
    embeddings = []
    for gpus in (0.5, 0):
        run_directory, settings = (
            tmp_path / f"run-{gpus}",
            {**tiny_model_settings, "ray.gpus": gpus, "ingest.shard_size": 2},
        )
        run_cli(
            "run", photo_directory, "--classes", "cat", "--out", run_directory, "--until", "embed", settings=settings
        )
        assert json.loads(run_cli("status", run_directory, "--json").stdout)["stages"]["embed"]["kept"] == 6
        job_graph = JobGraph(RunStore(run_directory))
        embeddings.append(
            [
                row["image_vector"]
                for shard in job_graph.shards
                for row in read_rows(job_graph.get_result_path("embed", shard))
            ]
        )
    assert np.einsum("nd,nd->n", *np.array(embeddings, dtype=float)).min() > 0.98
