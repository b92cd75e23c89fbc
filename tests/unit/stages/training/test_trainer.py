"""The training loop with `MuonAdamW`: skipped steps, loss scaling, and the duration that a checkpoint records."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lexidet
from lexidet.models.runtime import inference
from lexidet.schemas.settings import TrainingSettings
from lexidet.stages.training.checkpoint import CHECKPOINT_NAME, read_training_seconds
from lexidet.stages.training.optimizer import MuonAdamW, ParameterGroup
from lexidet.stages.training.trainer import run_training_loop


class SingleImageDataset:
    def __len__(self):
        return 1

    def get_annotated_mask(self):
        return np.array([True])


def train_layer(directory, step_count, nan_steps=(), dtype=torch.float32, interrupt_step=None, has_head=True):
    """Train one linear layer, whose gradient is NaN at `nan_steps`. Returns how many updates AdamW applied."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 8)
    head, parameter_groups = (layer, []) if has_head else (torch.nn.Module(), [ParameterGroup("layer", layer, 0.01)])
    optimizer = MuonAdamW(head, 0.01, parameter_groups, dtype)

    def compute_losses(sample_indices, progress, rng):
        if (step := int(progress * step_count)) == interrupt_step:
            raise KeyboardInterrupt
        with inference.enable_autocast(torch.device("cpu"), dtype):
            output = layer(torch.ones(8)).float()
        loss = 100 * output.sum()  # in float16, its gradient overflows at any loss scale above 655
        return {"test": loss + (0 * output).sum().sqrt() if step in nan_steps else loss}

    settings = TrainingSettings(steps=step_count, batch_size=1, checkpoint_seconds=0)
    job = SimpleNamespace(output_directory=directory, report_progress=lambda *_: None)
    run_training_loop(settings, job, SingleImageDataset(), optimizer, compute_losses, lambda: None)
    assert layer.weight.isfinite().all()
    return int(load_file(directory / CHECKPOINT_NAME)["1/0/step"])


def test_skipped_steps_are_logged_and_counted_across_a_resume(tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt):
        train_layer(tmp_path, 8, nan_steps={1}, interrupt_step=4)
    assert train_layer(tmp_path, 8, nan_steps={5}) == 6
    assert "not finite at step 1 (1 of 8 steps skipped)" in caplog.text
    assert "not finite at step 5 (2 of 8 steps skipped)" in caplog.text
    lines = list(map(json.loads, (tmp_path / "curves/losses.jsonl").read_text().splitlines()))
    assert [line["step"] for line in lines] == list(range(8))
    assert [line["values"].get("skipped_steps", 0) for line in lines] == [0, 1, 1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("step_count", "nan_steps", "message"),
    [
        (100, range(100), r"step 9 \(10 of 100"),
        (100, range(3, 100), r"step 12 \(10 of 100"),
        (4, range(4), r"step 2 \(3 of 4"),
        (12, set(range(12)) - {0, 4, 8}, r"step 9 \(7 of 12"),
    ],
)
def test_repeated_skipped_steps_are_an_error(tmp_path, dtype, step_count, nan_steps, message):
    with pytest.raises(lexidet.LexidetError, match=f"gradient is not finite at {message}"):
        train_layer(tmp_path, step_count, nan_steps, dtype)


@pytest.mark.parametrize("has_head", [True, False])
def test_the_initial_loss_scale_search_skips_no_step(tmp_path, caplog, has_head):
    assert train_layer(tmp_path, 3, dtype=torch.float16, has_head=has_head) == 3
    assert not caplog.text


def test_a_checkpoint_sums_the_seconds_of_every_attempt(tmp_path, monkeypatch):
    clock, load_checkpoint = SimpleNamespace(seconds=0), MuonAdamW.load_checkpoint

    def load_and_advance_clock(optimizer, path):
        clock.seconds += 100
        return load_checkpoint(optimizer, path)

    monkeypatch.setattr(MuonAdamW, "load_checkpoint", load_and_advance_clock)
    monkeypatch.setattr("lexidet.stages.training.optimizer.time", SimpleNamespace(monotonic=lambda: clock.seconds))
    assert read_training_seconds(tmp_path) == 0
    for attempt_count in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            train_layer(tmp_path, 4, interrupt_step=attempt_count)
        clock.seconds += 5000  # between attempts
        assert read_training_seconds(tmp_path) == 100 * attempt_count


def test_a_format_1_checkpoint_without_seconds_or_skipped_steps_resumes(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_layer(tmp_path, 4, interrupt_step=2)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / CHECKPOINT_NAME).items()}
    del tensors["seconds"], tensors["skipped_steps"]
    save_file(tensors | {"format": torch.tensor(1)}, tmp_path / CHECKPOINT_NAME)
    assert read_training_seconds(tmp_path) == 0
    assert train_layer(tmp_path, 4, nan_steps={0, 1}) == 4
