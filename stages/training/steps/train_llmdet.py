"""LLMDet's two steps for the query head: `align` trains the projector, and `train` adds the caption losses."""

from pathlib import Path

from torch import Tensor

from ....models.detectors.native import Detector
from ....models.ops import to_feature_map
from ....schemas import rows
from ....schemas.settings import Settings
from ..data.batch import TrainingBatch
from ..head_builders import TrainingContext, build_decola_objective
from ..objectives.llmdet import CaptionCriterion, LlmdetObjective, build_alignment_settings, undo_conflicting_flip
from ..trainer import save_detector
from .train import TrainStep


class LlmdetAlignStep(TrainStep):
    name = rows.ALIGN

    def __init__(self, settings: Settings) -> None:
        super().__init__(build_alignment_settings(settings))

    def train_detector(self, context: TrainingContext) -> None:
        job, dataset = context.job, context.dataset
        head = build_decola_objective(context).head
        self.load_initial_weights(head, context.class_metadata)
        caption_criterion = CaptionCriterion.create_for_alignment(job, dataset, self.settings, head.width)

        def compute_losses(batch: TrainingBatch) -> dict[str, Tensor]:
            views = list(map(undo_conflicting_flip, batch.views, batch.rows, strict=True))
            features = head.first_stage.encode_features(batch.feature_extractor.get_backbone_features(views))[0]
            return caption_criterion([to_feature_map(features)], batch.rows, [], [], batch.rng)

        self.trainer.train_detector(
            job,
            dataset,
            head.requires_grad_(False),
            context.class_metadata.vocabulary,
            compute_losses,
            [caption_criterion.parameter_group],
            lambda _, directory: caption_criterion.caption_head.save(directory),
        )


class LlmdetTrainStep(TrainStep):
    def train_detector(self, context: TrainingContext) -> None:
        job, dataset = context.job, context.dataset
        grounding_objective = build_decola_objective(context)
        head = grounding_objective.head
        self.load_initial_weights(head, context.class_metadata)
        caption_criterion = CaptionCriterion.create_for_training(job, dataset, self.settings, head.width)

        def save_model(detector: Detector, directory: Path) -> None:
            save_detector(detector, directory)
            if caption_criterion:
                caption_criterion.caption_head.save(directory)

        objective = LlmdetObjective(grounding_objective, caption_criterion, dataset)
        parameter_groups = [caption_criterion.parameter_group] if caption_criterion else []
        vocabulary = context.class_metadata.vocabulary
        self.trainer.train_detector(job, dataset, head, vocabulary, objective, parameter_groups, save_model)
