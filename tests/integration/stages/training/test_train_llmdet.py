"""The `llmdet` recipe and `llmdet.detector`, on tiny random-weight models of the real classes."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lexidet
from lexidet.cli.main import main
from lexidet.models.describer import Describer
from lexidet.stages.training.optimizer import MuonAdamW

from ....support.tiny_language_model import VOCABULARY_SIZE, save_tiny_language_model

BOXES = {"chelsea.png": [("word1", [0, 0, 400, 300])], "astronaut.png": [("word2 word3", [20, 10, 300, 500])]}
CAPTIONS = {"chelsea.png": "A tabby cat looks to the left.", "astronaut.png": "A woman in an orange suit."}
BLACK_IMAGE = np.zeros((9, 9, 3), np.uint8)


@pytest.fixture(scope="module")
def language_model_directory(save_tiny_model):
    return save_tiny_language_model(save_tiny_model)


@pytest.fixture
def run_pipeline(tmp_path, photo_directory, tiny_model_settings, language_model_directory, executed_jobs, write_coco):
    """A function that runs the recipe and returns the state dict of each file in `detector/`, by file stem."""
    write_coco(photo_directory / "boxes.json", photo_directory, BOXES, CAPTIONS)
    settings = tiny_model_settings | {"ingest.holdout": 0, "ingest.shard_size": 6, "embed.views": 0}
    settings |= {"train-rpn.enabled": False, "train-grounder.aligned": False, "train-grounder.steps": 2}
    settings |= {"dictionary.wordnet": None, "train.min_boxes": 0, "train.steps": 4}
    settings |= {"llmdet.model": language_model_directory, "llmdet.min_words": 3, "llmdet.align_steps": 2}

    def run_recipe(run_name="run", until="train", **overrides):
        executed_jobs.clear()
        overrides = {key.replace("__", "."): value for key, value in overrides.items()}
        run_directory = tmp_path / run_name
        lexidet.run(
            photo_directory, run_directory, None, None, "llmdet", until, settings | overrides, quiet=True, reset=True
        )
        return {path.stem: load_file(path) for path in run_directory.glob("detector/*.safetensors")}

    return run_recipe


def find_changed_tensors(first_state, second_state):
    assert first_state.keys() == second_state.keys()
    return {name for name in first_state if not first_state[name].equal(second_state[name])}


def test_each_caption_loss_trains_a_detector_that_stores_no_language_model(run_pipeline, executed_jobs, tmp_path):
    image_only, region_only = run_pipeline(llmdet__region_weight=0), run_pipeline(llmdet__image_weight=0)
    assert executed_jobs == [("train", "run")]  # `align` is reused
    with pytest.raises(lexidet.LexidetError, match="image caption"):
        Describer(tmp_path / "run").caption(BLACK_IMAGE)
    (aligned_state,) = map(load_file, (tmp_path / "run").glob("stages/align/*/supervisor.safetensors"))
    assert {name.split(".")[0] for name in aligned_state} == {"ridge_projector", "image_projector", "separator"}
    assert aligned_state["ridge_projector.moments"].any()
    caption_state = region_only["supervisor"]
    adapter_weights = [tensor for name, tensor in caption_state.items() if "lora_B" in name and "v_proj" in name]
    assert adapter_weights and all(tensor.any() for tensor in adapter_weights)
    assert max(tensor.numel() for tensor in caption_state.values()) < VOCABULARY_SIZE
    (feature_map,) = lexidet.Detector.load(tmp_path / "run").feature_maps(BLACK_IMAGE)
    assert feature_map.shape == (8, 8, 32) and (feature_map.cpu() @ torch.ones(32, requires_grad=True)).requires_grad
    control = run_pipeline(llmdet__image_weight=0, llmdet__region_weight=0)
    assert control.keys() == {"detector"}
    assert "head.first_stage.stem.weight" in find_changed_tensors(control["detector"], image_only["detector"])
    assert "head.layers.1.mlp.0.weight" in find_changed_tensors(control["detector"], region_only["detector"])
    with pytest.raises(lexidet.LexidetError, match="no training image has a caption of 20 words"):
        run_pipeline(llmdet__min_words=20)


@pytest.mark.slow
def test_both_steps_resume_exactly_and_describe_prints_captions(
    run_pipeline, monkeypatch, tmp_path, sample_image_directory, capsys
):
    overrides = {"train__checkpoint_seconds": 0, "train__conditional_share": 0.5, "train__views": 4}
    expected_states, save_checkpoint = run_pipeline("uninterrupted", **overrides), MuonAdamW.save_checkpoint

    def save_and_interrupt(self, path, step):
        save_checkpoint(self, path, step)
        if step == 1 and path.parent.parent.name in ("align", "train"):
            raise KeyboardInterrupt

    monkeypatch.setattr(MuonAdamW, "save_checkpoint", save_and_interrupt)
    for _ in ("align", "train"):
        with pytest.raises(KeyboardInterrupt):
            run_pipeline(**overrides)
    resumed_states = run_pipeline(**overrides)
    assert not any(find_changed_tensors(resumed_states[name], state) for name, state in expected_states.items())
    monkeypatch.setattr("signal.signal", lambda *_: None)
    command = ["describe", str(tmp_path / "run"), str(sample_image_directory / "coffee.png")]
    capsys.readouterr()
    assert main(command) == 0 and len(capsys.readouterr().out.splitlines()) == 1
    assert main([*command, "--box", "10,20,300,200", "--box", "[0, 0, 9, 9]"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2
    for box in ("300,20,10,200", "900,0,990,50", "nan,0,9,9"):
        assert main([*command, "--box", box]) == 1 and "covers none of the 600x400" in capsys.readouterr().err


def test_quadruples_fine_tune_a_transformers_detector(
    run_pipeline, tiny_grounding_dino, tmp_path, sample_image_directory, executed_jobs, monkeypatch
):
    overrides = {"ingest__holdout": 0.2, "ingest__max_holdout": 1, "label__threshold": 1}  # some images get no box
    states = run_pipeline(until=None, llmdet__detector=str(tiny_grounding_dino), **overrides)
    assert states.keys() == {"model", "supervisor"} and "grounder" not in dict(executed_jobs)
    changed_names = find_changed_tensors(states["model"], load_file(tiny_grounding_dino / "model.safetensors"))
    for module_name in ("text_backbone", ".encoder.layers", "bbox_embed.1"):
        assert any(module_name in name for name in changed_names)
    assert not any(name.startswith(("model.backbone", "model.input_proj_vision")) for name in changed_names)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    image_path, output_path = sample_image_directory / "coffee.png", tmp_path / "predictions.json"
    assert main(["predict", str(tmp_path / "run"), str(image_path), "--min-score", "0", "--to", str(output_path)]) == 0
    assert json.loads(output_path.read_text())["annotations"]
    assert len(Describer(tmp_path / "run").name(image_path, [[0, 0, 90, 90], [50, 50, 400, 300]])) == 2


@pytest.mark.slow
def test_both_steps_run_on_two_ray_workers(run_pipeline, run_cli, tmp_path, sample_image_directory):
    run_pipeline(until="shard", train__workers=2)
    run_cli("resume", tmp_path / "run")
    assert {path.stem for path in (tmp_path / "run").glob("detector/*.safetensors")} == {"detector", "supervisor"}
    assert run_cli("describe", tmp_path / "run", sample_image_directory / "coffee.png").stdout.strip()
