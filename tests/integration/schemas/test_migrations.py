"""A whole run, and checkpoints of every head, that the first release stored. See tests/released/README.md."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import lexidet
from lexidet.pipeline import recipe
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.migrations import read_event_file_losses
from lexidet.stages.captioning.generate import CaptionStep
from lexidet.stages.labelling.embed import EmbedStep
from lexidet.stages.labelling.propose import ProposeStep

from ...support import tiny_runs

RELEASED = Path(__file__).parents[2] / "released"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    tiny_runs.save_models(directory := tmp_path_factory.mktemp("models"))
    return directory


@pytest.fixture
def root(tmp_path, model_directory, monkeypatch, on_cpu):
    """The extracted archive. Its models have hub names such as `tiny/embed`, which resolve to the random models."""
    with tarfile.open(RELEASED / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    plan_path = tmp_path / "run/lexidet-run.json"
    plan_path.write_text(plan_path.read_text().replace("/ROOT", str(tmp_path)))
    monkeypatch.setattr("lexidet.models.hub._download_snapshot", lambda name, _: model_directory / Path(name).name)
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)  # no bfloat16, as when the predictions were made
    return tmp_path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_predicts_as_released(root, name, checkpoint):
    expected = json.loads((root / "predictions.json").read_text())[name]
    actual = lexidet.Detector.load(checkpoint, "fp32").predict(root / "source/0-0.bmp", min_score=0)
    assert len(expected["scores"]) >= 3
    np.testing.assert_allclose(actual.score[:10], expected["scores"], rtol=2e-3, atol=1.1e-6)  # stored to six decimals
    for class_name, corners in zip(expected["names"][:3], expected["xyxy"][:3], strict=True):
        assert ((np.abs(actual.xyxy - corners).max(axis=1) < 0.1) & (actual.name == class_name)).any()


def test_a_released_run_opens_whole_and_unmodified(root):
    before = read_files(root / "run")
    job_graph = JobGraph(RunStore(root / "run"))
    assert {status["state"] for status in job_graph.get_status().values()} == {"done"}
    lexidet.export(root / "run", "coco", root / "current.json")
    actual, expected = (json.loads((root / name).read_text()) for name in ("current.json", "labels.json"))
    assert [image["file_name"] for image in actual["images"]] == [image["file_name"] for image in expected["images"]]
    assert actual["annotations"] == expected["annotations"]
    assert [5, 6, 30, 40] in [box["bbox"] for box in actual["annotations"] if box["origin"] == "human"]
    assert_predicts_as_released(root, "detector", root / "run")
    assert_predicts_as_released(root, "grounder", root / "run/grounder")
    training_directory = job_graph.get_result_path("train").with_suffix("")
    assert {step for _, step, _ in read_event_file_losses(training_directory)} == {0, 1, 2}
    assert read_files(root / "run") == before


def test_resuming_reruns_no_image_model_and_keeps_settings_and_edits(root, executed_jobs, monkeypatch):
    run_directory = root / "run"
    detector = (run_directory / "detector/detector.safetensors").read_bytes()
    with open(run_directory / "dataset/DATACARD.md", "a") as file:
        file.write("An added note.")
    settings = RunStore(run_directory).load_plan().request.settings
    shutil.copytree(recipe.BUILTIN_RECIPE_DIRECTORY, root / "recipes")
    (root / "recipes/default.yaml").write_text("embed: {model: another/encoder}\nlabel: {nms_iou: 0.9}")
    monkeypatch.setattr(recipe, "BUILTIN_RECIPE_DIRECTORY", root / "recipes")

    result = lexidet.run(root / "source", run_directory)
    assert {status["state"] for status in result.stages.values()} == {"done"}
    executed_steps = {step for step, _ in executed_jobs}
    assert "train" in executed_steps and executed_steps.isdisjoint({"propose", "embed", "caption", "grounder"})
    assert RunStore(run_directory).load_plan().request.settings == settings
    assert [path.read_bytes() for path in run_directory.glob("previous-detectors/*/*.safetensors")] == [detector]
    assert (run_directory / "dataset/DATACARD.md").read_text().endswith("An added note.")
    assert [path.name for path in run_directory.rglob("*.new")] == ["DATACARD.md.new"]
    lexidet.export(run_directory, "coco", root / "current.json")
    assert [5, 6, 30, 40] in [box["bbox"] for box in json.loads((root / "current.json").read_text())["annotations"]]


def test_removing_an_image_reuses_the_released_rows(root, executed_jobs, monkeypatch):
    for step_class in (ProposeStep, EmbedStep, CaptionStep):
        monkeypatch.delattr(step_class, "run")
    (root / "source/0-6.bmp").unlink()
    assert lexidet.resume(root / "run", until="shard", allow_missing=True).stages["shard"]["kept"] == 7
    assert {"propose", "embed", "caption"} <= {step for step, _ in executed_jobs}


def make_tensor(seed, shape, dtype):
    if dtype != "float32":
        return torch.zeros(shape, dtype=getattr(torch, dtype))
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values / values[0].numel() ** 0.5 if len(shape) > 1 else 0.5 + 0.1 * values.abs()


@pytest.mark.parametrize("head", ["atss", "two-stage", "query", "yolo"])
def test_a_released_checkpoint_of_each_head_predicts_the_same(root, head):
    checkpoint = json.loads((root / "heads.json").read_text())[head]
    tensors = {key: make_tensor(seed, *layout) for seed, (key, layout) in enumerate(checkpoint["tensors"].items())}
    save_file(tensors, root / "head.safetensors", checkpoint["metadata"])
    assert_predicts_as_released(root, head, root / "head.safetensors")


def test_a_released_detector_without_a_neck_predicts_the_same(sample_image_directory):
    detector = lexidet.Detector.load(RELEASED / "format-1-detector.safetensors", "fp32")
    boxes = detector.predict(sample_image_directory / "chelsea.png", min_score=0)
    assert (len(boxes), boxes.name[0]) == (11, "cup")
    assert [*boxes.xyxy[0], boxes.score[0]] == pytest.approx([0, 0, 451, 156.05, 0.108556], rel=1e-3)


def test_a_released_plan_keeps_its_fingerprints(tmp_path):
    shutil.copy(RELEASED / "format-1-run.json", tmp_path / "lexidet-run.json")
    fingerprints = JobGraph(RunStore(tmp_path)).fingerprints
    expected = {
        "ingest": "a656ba83ddfc794e",
        "dictionary": "edff00e0d47f24ad",
        "mentions": "937f62ff5b1fddb2",
        "rpn": "c4bc5227dea6bff9",
        "propose": "925f0866388383fe",
        "embed": "b52cc9838664a1e5",
        "calibrate": "94bc730eb82aac93",
        "label": "46291183c49f403d",
        "ground": "f21d036f4ee1c6ad",
        "caption": "33f7286a1af73ffd",
        "select": "ff25e1eaeed982aa",
    }
    assert {step: next(iter(fingerprints[step].values())) for step in expected} == expected
