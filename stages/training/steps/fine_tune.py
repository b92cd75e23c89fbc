"""The `align` and `train` steps with `llmdet.detector`: fine-tune a transformers Grounding DINO on the quadruples."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from ....models.detectors.grounding_dino import FineTunedDetector
from ....schemas import rows
from ....schemas.rows import ImageRow
from ....schemas.settings import Settings
from ...job import Job
from ..data.dataset import TarDataset
from ..objectives.grounding_dino import QuadrupleCriterion
from ..objectives.llmdet import CaptionCriterion, build_alignment_settings
from ..optimizer import MuonAdamW, ParameterGroup
from ..trainer import run_training_loop
from .train import build_training_rows, load_training_dataset

TEXT_LEARNING_RATE_FACTOR = 0.1  # relative to `llmdet.detector_learning_rate`


class FineTuneAlignStep:
    name = rows.ALIGN

    def __init__(self, settings: Settings) -> None:
        self.settings, self.model = build_alignment_settings(settings), settings.llmdet.detector

    def run(self, job: Job) -> list[ImageRow]:
        dataset, detector = load_dataset_and_detector(job, self.settings, self.model)
        caption_criterion = CaptionCriterion.create_for_alignment(job, dataset, self.settings, detector.width)
        save_model = partial(caption_criterion.caption_head.save, job.output_directory)
        return run_fine_tuning(
            job, self.settings, QuadrupleCriterion(dataset, detector, caption_criterion), [], save_model
        )


class FineTuneStep:
    name = rows.TRAIN

    def __init__(self, settings: Settings) -> None:
        self.settings, self.model = settings, settings.llmdet.detector

    def run(self, job: Job) -> list[ImageRow]:
        dataset, detector = load_dataset_and_detector(job, self.settings, self.model)
        caption_criterion = CaptionCriterion.create_for_training(job, dataset, self.settings, detector.width)
        detector.unfreeze_parameters()
        # `parameters()` yields a tied parameter once, so the two groups are disjoint.
        text_parameters = dict.fromkeys(detector.model.model.text_backbone.parameters())
        other_parameters = [parameter for parameter in detector.model.parameters() if parameter not in text_parameters]
        learning_rate = self.settings.llmdet.detector_learning_rate
        parameter_groups = [
            ParameterGroup("detector", nn.ParameterList(other_parameters), learning_rate),
            ParameterGroup("text", nn.ParameterList(list(text_parameters)), TEXT_LEARNING_RATE_FACTOR * learning_rate),
        ]

        def save_model() -> None:
            detector.save(job.output_directory)
            if caption_criterion:
                caption_criterion.caption_head.save(job.output_directory)

        return run_fine_tuning(
            job, self.settings, QuadrupleCriterion(dataset, detector, caption_criterion), parameter_groups, save_model
        )


def load_dataset_and_detector(job: Job, settings: Settings, model: str | None) -> tuple[TarDataset, FineTunedDetector]:
    dataset = load_training_dataset(job, settings)
    detector = FineTunedDetector(model or "", settings.train.precision, job.classes)
    torch.manual_seed(settings.train.seed)
    return dataset, detector


def run_fine_tuning(
    job: Job,
    settings: Settings,
    criterion: QuadrupleCriterion,
    parameter_groups: list[ParameterGroup],
    save_model: Callable[[], None],
) -> list[ImageRow]:
    if criterion.caption_criterion:
        parameter_groups = [*parameter_groups, criterion.caption_criterion.parameter_group]
    optimizer = MuonAdamW(nn.Module(), 0, parameter_groups, criterion.detector.dtype)  # no head, so only AdamW
    run_training_loop(settings.train, job, criterion.dataset, optimizer, criterion, save_model)
    return build_training_rows(criterion.dataset)
