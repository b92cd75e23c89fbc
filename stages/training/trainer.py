"""The training loop that all training steps share. An objective supplies the losses of each batch."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from ...models.backbones.base import Backbone
from ...models.detectors.native import CHECKPOINT_FILE_NAME, Detector
from ...models.detectors.vocabulary import Vocabulary
from ...models.heads.base import DetectionHead
from ...models.runtime.adaptive_batch import AdaptiveBatchRunner
from ...models.runtime.inference import enable_autocast, select_compute_dtype, select_device
from ...schemas.errors import LexidetError
from ...schemas.records import Row
from ...schemas.settings import TrainingSettings
from ..feature_cache import FeatureExtractor
from ..job import Job
from .checkpoint import CHECKPOINT_NAME
from .data.batch import Objective, TrainingBatch
from .data.dataset import DetectionDataset, SampleTargets
from .data.sampler import DeterministicSampler
from .data.transforms import AugmentedView
from .optimizer import MuonAdamW, ParameterGroup, all_reduce_mean
from .scalar_writer import ScalarWriter

type SampleIndices = list[tuple[int, int]]  # the row index and the view index of each sample
# Returns the named losses of the samples, given the training's progress in [0, 1].
type LossFunction = Callable[[SampleIndices, float, np.random.Generator], dict[str, Tensor]]


def save_detector(detector: Detector, directory: Path) -> None:
    detector.save(directory / CHECKPOINT_FILE_NAME)


class Trainer:
    def __init__(self, settings: TrainingSettings, use_pyramid: bool = False) -> None:
        self.settings, self.device = settings, select_device()
        self.dtype = select_compute_dtype(settings.precision, self.device)
        self.set_seed()  # a Darknet backbone is randomly initialized
        self.backbone = Backbone.from_pretrained(settings.model, settings.size, use_pyramid).to(self.device)

    def set_seed(self) -> None:
        """Seed torch, so that a head that is constructed next has reproducible weights."""
        torch.manual_seed(self.settings.seed)

    def get_dense_head_arguments(self, text_width: int) -> dict[str, Any]:
        arguments = {"channels": self.backbone.channels, "width": self.settings.width, "blocks": self.settings.blocks}
        return arguments | {"text_width": text_width, "use_neck": True}

    def train_detector(
        self,
        job: Job,
        dataset: DetectionDataset,
        head: DetectionHead,
        vocabulary: Vocabulary,
        objective: Objective,
        parameter_groups: Sequence[ParameterGroup] = (),
        save_model: Callable[[Detector, Path], None] = save_detector,
    ) -> None:
        """Train `head`, resuming from the job's checkpoint if any, and save the model in `job.output_directory`."""
        settings, backbone = self.settings, self.backbone
        if settings.backbone_learning_rate:
            backbone.unfreeze_parameters()
        else:
            backbone.to(self.dtype)
        detector = Detector(backbone, head.to(self.device).train(), vocabulary, settings.precision)
        feature_extractor = FeatureExtractor(detector, job.cache_directory, settings.cache_gb)
        if settings.backbone_learning_rate:
            backbone_group = ParameterGroup("backbone", backbone, settings.backbone_learning_rate)
            parameter_groups = [backbone_group, *parameter_groups]
        optimizer = MuonAdamW(head, settings.learning_rate, list(parameter_groups), self.dtype)

        def compute_losses(
            sample_indices: SampleIndices, progress: float, rng: np.random.Generator
        ) -> dict[str, Tensor]:
            rows, views, sample_targets = self._load_batch(dataset, sample_indices)
            with enable_autocast(self.device, self.dtype):
                return objective(TrainingBatch(views, sample_targets, feature_extractor, progress, rng, rows))

        run_training_loop(
            settings, job, dataset, optimizer, compute_losses, partial(save_model, detector, job.output_directory)
        )

    def _load_batch(
        self, dataset: DetectionDataset, sample_indices: SampleIndices
    ) -> tuple[list[Row], list[AugmentedView], list[SampleTargets]]:
        rows = [dataset.get_row(row_index) for row_index, _ in sample_indices]
        views = [
            AugmentedView(row["id"], partial(dataset.read_image_bytes, row), self.backbone.size, view_index)
            for row, (_, view_index) in zip(rows, sample_indices, strict=True)
        ]
        targets = [dataset.build_targets(row, view, self.device) for row, view in zip(rows, views, strict=True)]
        return rows, views, targets


def run_training_loop(
    settings: TrainingSettings,
    job: Job,
    dataset: DetectionDataset,
    optimizer: MuonAdamW,
    compute_losses: LossFunction,
    save_model: Callable[[], None],
) -> None:
    """Run the remaining optimizer steps, for any network. Rank 0 logs, writes checkpoints and calls `save_model`."""
    rank, world_size = (
        (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
    )
    sampler = DeterministicSampler(dataset.get_annotated_mask(), settings.human_share, settings.views, settings.seed)
    step_count = settings.compute_step_count(len(dataset))
    batch_runner = AdaptiveBatchRunner(settings.batch_size)
    checkpoint_path = job.output_directory / CHECKPOINT_NAME
    start_step, last_save_time = optimizer.load_checkpoint(checkpoint_path), time.monotonic()

    def run_step(step: int) -> tuple[dict[str, float], bool]:
        """Return the step's losses, and whether the optimizer applied its gradient."""
        # The generators are seeded from the step index, so the checkpoint needs no random state.
        rng = np.random.default_rng([settings.seed, step, rank])
        torch.manual_seed(int(rng.integers(2**63)))
        # Each rank takes a strided slice of every batch, so all ranks run the same number of steps.
        positions = range(step * settings.batch_size, (step + 1) * settings.batch_size)[rank::world_size]
        sample_indices, progress = [sampler[position] for position in positions], (step + 0.5) / step_count
        losses, gradient = _accumulate_gradients(batch_runner, optimizer, compute_losses, sample_indices, progress, rng)
        loss_values = dict(zip(losses, all_reduce_mean(torch.stack(list(losses.values()))).tolist(), strict=True))
        for name, value in loss_values.items():
            if not math.isfinite(value):
                raise LexidetError(f"the {name} loss is {value} at step {step}; lower the stage's learning_rate")
        return loss_values, optimizer.step(gradient, progress)

    with ExitStack() as stack:
        writer = None
        if rank == 0:
            job.report_progress(start_step, step_count)
            writer = stack.enter_context(closing(ScalarWriter(job.output_directory, start_step)))
        for step in range(start_step, step_count):
            losses, is_applied = run_step(step)
            while not is_applied and optimizer.is_searching_scale:  # each attempt halves the loss scale
                losses, is_applied = run_step(step)
            if not is_applied:
                optimizer.record_skipped_step(step, step_count)
            if writer:
                scalars = {f"loss/{name}": value for name, value in losses.items()}
                if optimizer.skipped_steps:
                    scalars["skipped_steps"] = len(optimizer.skipped_steps)
                writer.write_scalars(step, scalars)
            if rank == 0:
                job.report_progress(1)
                if step + 1 == step_count or time.monotonic() - last_save_time >= settings.checkpoint_seconds:
                    optimizer.save_checkpoint(checkpoint_path, step + 1)
                    last_save_time = time.monotonic()
    if rank == 0:
        save_model()
    if world_size > 1:
        distributed.barrier()  # no rank may finish the job before the model is saved


def _accumulate_gradients(
    batch_runner: AdaptiveBatchRunner,
    optimizer: MuonAdamW,
    compute_losses: LossFunction,
    sample_indices: SampleIndices,
    progress: float,
    rng: np.random.Generator,
) -> tuple[dict[str, Tensor], Tensor]:
    """Return a batch's losses and gradient, averaged over micro-batches if it does not fit in memory."""

    def run_micro_batch(micro_batch: slice) -> tuple[dict[str, Tensor], Tensor]:
        fraction = len(sample_indices[micro_batch]) / len(sample_indices)
        losses = {
            name: loss * fraction for name, loss in compute_losses(sample_indices[micro_batch], progress, rng).items()
        }
        gradient = optimizer.compute_gradient(torch.stack(list(losses.values())).sum())
        return {name: loss.detach() for name, loss in losses.items()}, gradient

    results = batch_runner.map_batches(run_micro_batch, len(sample_indices))
    losses, gradient = next(results)
    for micro_losses, micro_gradient in results:
        losses = {name: losses[name] + micro_losses[name] for name in losses}
        gradient += micro_gradient
    return losses, gradient
