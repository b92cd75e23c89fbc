"""Every training step in float16, as on a GPU without bfloat16."""

import importlib
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from lexidet.models.detectors.loader import load_detector
from lexidet.models.runtime import inference
from lexidet.pipeline.graph.steps import STEPS
from lexidet.stages.training.checkpoint import CHECKPOINT_NAME

from ....support import tiny_runs


@contextmanager
def force_float16(device):
    """Make `precision=auto` mean float16 on `device`, as on a GPU without bfloat16."""

    def select_float16(precision, _):
        return torch.float32 if precision == "fp32" else torch.float16

    original = inference.select_compute_dtype
    with pytest.MonkeyPatch.context() as patch:
        if device == "cuda":
            patch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
        else:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # few CPUs can pack float16 weights
            for module in [module for name, module in sys.modules.items() if name.startswith("lexidet.")]:
                if vars(module).get("select_compute_dtype") is original:
                    patch.setattr(module, "select_compute_dtype", select_float16)
        yield


@pytest.fixture(
    scope="module", params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def train_in_float16(request, tmp_path_factory, use_local_executor):
    """A function that trains a detector in a copy of a run whose proposer and grounder were trained in float16."""
    # A module that is first imported while `select_compute_dtype` is patched would keep the patched function.
    for module_name in ("training.steps.fine_tune", *(step.class_path.partition(":")[0] for step in STEPS)):
        importlib.import_module(f"lexidet.stages.{module_name}")
    directory = tmp_path_factory.mktemp("float16")
    settings = tiny_runs.save_models(directory / "models")
    settings |= {f"{stage}.precision": "auto" for stage in (*tiny_runs.TRAINING_STAGES, "ground")}
    with force_float16(request.param), use_local_executor():
        labelled_run = tiny_runs.create_labelled_run(directory, settings)

    def train_detector(output_directory, overrides):
        """Return the names of the steps that trained, after checking that each applied every update."""
        with force_float16(request.param), use_local_executor():
            tiny_runs.train_copy(labelled_run, output_directory, overrides)
            detector = load_detector(output_directory)
            assert (detector.device.type, detector.dtype) == (request.param, torch.float16)
            (predictions,) = detector.detect_batch(
                [detector.preprocess_image(Image.open(directory / "source/0-0.bmp"))], ["cat"], 0
            )
        assert len(predictions) and np.isfinite(predictions.score).all() and np.isfinite(predictions.xyxy).all()
        paths = list(output_directory.glob(f"stages/*/*/{CHECKPOINT_NAME}"))
        for checkpoint in map(load_file, paths):
            assert all(tensor.isfinite().all() for tensor in checkpoint.values())
            assert checkpoint["1/0/step"] >= tiny_runs.STEP_COUNT - 1
        return {path.parent.parent.name for path in paths}

    return train_detector


@pytest.mark.parametrize("head", tiny_runs.HEAD_SETTINGS)
def test_each_head_trains_in_float16(train_in_float16, tmp_path, head):
    expected = {"rpn", "grounder", "train"} | ({"align"} if head == "llmdet" else set())
    assert train_in_float16(tmp_path / "run", tiny_runs.HEAD_SETTINGS[head]) == expected


def test_a_transformers_detector_trains_in_float16(train_in_float16, tmp_path, tiny_grounding_dino):
    settings = {"llmdet.enabled": True, "llmdet.detector": str(tiny_grounding_dino)}
    assert train_in_float16(tmp_path / "run", settings) >= {"align", "train"}
