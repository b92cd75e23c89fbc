"""Each head's losses and predictions, and each step's rows, against committed values. See README.md here."""

import json

import pytest
import torch

import lexidet
from lexidet.cli.main import main

from ..support import tiny_runs
from .snapshots import assert_matches_reference, list_differences, read_losses, read_step_rows, summarize_boxes

DEFAULT_GRAPH_STEPS = (
    *("ingest", "dictionary", "mentions", "propose", "embed", "calibrate", "label", "grounder", "ground", "caption"),
    *("postprocess_captions", "select", "shard", "train", "detect"),
)


@pytest.fixture(scope="module", autouse=True)
def use_fp32_on_cpu(use_local_executor):
    """`predict` and the text encoder of a detector have no precision setting, so the CPU must lack bfloat16."""
    with pytest.MonkeyPatch.context() as patch, use_local_executor():
        patch.setattr("torch.cuda.is_available", lambda: False)
        patch.setattr("torch.cpu.get_capabilities", dict)
        patch.setattr("signal.signal", lambda *_: None)
        thread_count, set_thread_count = torch.get_num_threads(), torch.set_num_threads
        patch.setattr(torch, "set_num_threads", lambda _: set_thread_count(1))  # more threads slow tiny models
        yield
        set_thread_count(thread_count)


@pytest.fixture(scope="module")
def model_settings(tmp_path_factory):
    return tiny_runs.save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def labelled_run(tmp_path_factory, model_settings):
    return tiny_runs.create_labelled_run(tmp_path_factory.mktemp("labelled"), model_settings)


def summarize_training(run_directory, tmp_path):
    """Return the losses of `train` and of any `align`, and the output of `lexidet predict` for a new image."""
    image_path = tiny_runs.write_source(tmp_path / "new", image_count=1, seed=1) / "1-0.bmp"
    output_path = tmp_path / "predictions.json"
    assert main(["predict", str(run_directory), str(image_path), "--min-score", "0", "--to", str(output_path)]) == 0
    coco = json.loads(output_path.read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    boxes = [
        {"bbox": box["bbox"], "name": names[box["category_id"]], "score": box["score"]} for box in coco["annotations"]
    ]
    steps = [step for step in ("align", "train") if (run_directory / "stages" / step).exists()]
    return {f"{step} losses": read_losses(run_directory, step) for step in steps} | {
        "predictions": summarize_boxes(boxes)
    }


def test_labelling_with_a_trained_proposer_and_grounder(labelled_run):
    losses = {f"{step} losses": read_losses(labelled_run, step) for step in ("rpn", "grounder")}
    assert_matches_reference("labelling", losses | {"select": read_step_rows(labelled_run, "select")})


@pytest.mark.parametrize("head", tiny_runs.HEAD_SETTINGS)
def test_head_losses_and_predictions(labelled_run, tmp_path, head):
    run_directory = tiny_runs.train_copy(labelled_run, tmp_path / "run", tiny_runs.HEAD_SETTINGS[head])
    mined = {"mine": read_step_rows(run_directory, "mine")} if head == "two-stage" else {}
    assert_matches_reference(head, summarize_training(run_directory, tmp_path) | mined)


@pytest.mark.parametrize("tiny_grounding_dino", ["GroundingDino"], indirect=True)
def test_fine_tuned_grounding_dino_losses_and_predictions(labelled_run, tmp_path, tiny_grounding_dino):
    settings = {"llmdet.enabled": True, "llmdet.detector": str(tiny_grounding_dino)}
    settings["llmdet.detector_learning_rate"] = 1e-5
    run_directory = tiny_runs.train_copy(labelled_run, tmp_path / "run", settings)
    # Its values differ by up to 0.5% between instruction sets.
    assert_matches_reference("grounding-dino", summarize_training(run_directory, tmp_path), tolerance=0.02)


def test_rows_of_the_default_graph(model_settings, tmp_path):
    source = tiny_runs.write_source(tmp_path / "source", image_count=6, annotated_count=6)
    validation_source = tiny_runs.write_source(tmp_path / "validation", image_count=2, seed=2)
    run_directory, settings = tmp_path / "run", model_settings | {"evaluate.intervals": False}
    lexidet.run(source, run_directory, tiny_runs.CLASS_NAMES, validation_source, settings=settings, quiet=True)
    results = json.loads((run_directory / "report/report.json").read_text())["results"]
    rows = {step: read_step_rows(run_directory, step) for step in DEFAULT_GRAPH_STEPS}
    assert_matches_reference("default-graph", rows | {"report": results})


def test_the_comparison_ignores_box_order_but_not_values():
    first, second = ({"name": name, "score": 0.5, "xyxy": [0.0, 0.0, 9.0, 9.0]} for name in ("w1", "w2"))
    expected = {"loss": [1.0], "boxes": [first, second]}
    assert not list_differences({"loss": [1.0001], "boxes": [second, first], "new": 1}, expected)
    for change in ({"loss": [1.02]}, {"loss": []}, {"boxes": [first]}, {"boxes": [first, second | {"score": 0.51}]}):
        assert list_differences(expected | change, expected)
