"""The registry of detection heads: for each `train.head`, a function that builds the head and its objective."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...models.backbones.conv import ConvBackbone
from ...models.heads.base import DetectionHead
from ...models.heads.dense import DenseHead
from ...models.heads.query import QueryHead
from ...models.heads.two_stage import TwoStageHead
from ...models.heads.yolo import YoloHead
from ...schemas import rows
from ...schemas.errors import LexidetError
from ...schemas.settings import Settings
from ..job import Job
from .data.batch import Objective
from .data.class_metadata import ClassMetadata
from .data.dataset import TarDataset
from .data.prompt_sampler import PromptSampler
from .data.targets import collect_box_sources
from .objectives.decola import DecolaObjective
from .objectives.dense import DenseObjective
from .objectives.detclip import DetClipObjective
from .objectives.marvelovd import MarvelOvdObjective
from .objectives.yolo_world import YoloObjective
from .optimizer import ParameterGroup
from .trainer import Trainer
from .weight_transfer import load_step_head


@dataclass(frozen=True)
class TrainingContext:
    """The inputs of a head builder."""

    job: Job
    settings: Settings
    dataset: TarDataset
    class_metadata: ClassMetadata
    trainer: Trainer


class HeadSetup(NamedTuple):
    head: DetectionHead
    objective: Objective
    parameter_groups: Sequence[ParameterGroup] = ()  # other modules that the objective trains


def build_dense_head(context: TrainingContext) -> HeadSetup:
    metadata = context.class_metadata
    head = metadata.initialize_head(DenseHead(**context.trainer.get_dense_head_arguments(metadata.embedding_dim)))
    classes_per_image = context.settings.train.names_an_image
    objective = DenseObjective(head, metadata.vocabulary.embeddings, metadata.related_class_ids, classes_per_image)
    return HeadSetup(head, objective)


def build_atss_head(context: TrainingContext) -> HeadSetup:
    metadata, prompt_sampler = context.class_metadata, _build_prompt_sampler(context)
    rpn = load_step_head(context.job, rows.RPN, context.trainer)
    head = DenseHead(**rpn.arguments | {"text_width": metadata.embedding_dim, "open_world": False, "centerness": True})
    metadata.initialize_head(head).init_from_proposer(rpn)
    return HeadSetup(head, DetClipObjective(head, prompt_sampler), prompt_sampler.parameter_groups)


def build_yolo_head(context: TrainingContext) -> HeadSetup:
    metadata, prompt_sampler = context.class_metadata, _build_prompt_sampler(context)
    settings, backbone = context.settings.train, context.trainer.backbone
    assert isinstance(backbone, ConvBackbone)
    dimensions = backbone.level_channels, settings.width, settings.blocks, metadata.embedding_dim
    head = YoloHead(*dimensions, settings.text_gates, settings.image_pooling, metadata.has_masks)
    metadata.initialize_head(head).padding_embedding.copy_(metadata.vocabulary.embed_names([""]))
    return HeadSetup(head, YoloObjective(head, prompt_sampler, settings.mosaic), prompt_sampler.parameter_groups)


def build_two_stage_head(context: TrainingContext) -> HeadSetup:
    metadata, settings = context.class_metadata, context.settings
    rpn = load_step_head(context.job, rows.RPN, context.trainer)
    rpn_arguments = rpn.arguments | {"open_world": False}
    head = TwoStageHead(rpn_arguments, metadata.get_base_class_arguments(), settings.train.encoder_weight)
    metadata.initialize_head(head).rpn.init_from_proposer(rpn)
    background_weight = settings.train_rpn.background_weight
    return HeadSetup(head, MarvelOvdObjective(head, metadata.vocabulary.embeddings, settings.mining, background_weight))


def build_query_head(context: TrainingContext) -> HeadSetup:
    objective = build_decola_objective(context)
    return HeadSetup(objective.head, objective)


HEAD_BUILDERS: dict[str, Callable[[TrainingContext], HeadSetup]] = {
    "dense": build_dense_head,
    "atss": build_atss_head,
    "yolo": build_yolo_head,
    "two-stage": build_two_stage_head,
    "query": build_query_head,
}


def build_decola_objective(context: TrainingContext) -> DecolaObjective:
    """Return the objective of DECOLA's phase 2, whose `head` is initialized from the grounder."""
    _require_trained_grounder(context)
    metadata, settings = context.class_metadata, context.settings.train
    grounder = load_step_head(context.job, rows.GROUNDER, context.trainer)
    head = QueryHead(**grounder.arguments | {"base_classes": metadata.get_base_class_arguments(), "conditioned": False})
    head.load_state_dict({**grounder.state_dict(), **head.base_classes.state_dict(prefix="base_classes.")})
    if head.first_stage.refiner:
        head.first_stage.refiner.requires_grad_(False)
    return DecolaObjective(
        metadata.initialize_head(head),
        metadata.vocabulary.embeddings,
        metadata.related_class_ids,
        metadata.image_counts,
        settings.conditional_share,
        settings.names_an_image,
    )


def _require_trained_grounder(context: TrainingContext) -> None:
    """Raise if `train-grounder` skipped its training, with the options that make it train."""
    if context.job.read_rows(rows.GROUNDER):
        return
    settings = context.settings.train_grounder
    # `train.min_boxes` is in no fingerprint, so only another change makes the grounder's empty result stale.
    change = f"seed={settings.seed + 1}" if settings.pseudo_labels else "pseudo_labels=true"
    raise LexidetError(
        "train.head=query starts from train-grounder, which had too few boxes and skipped its training; add labels, or "
        f"choose another train.head. To train it anyway, add --set train.min_boxes=0 --set train-grounder.{change} "
        "(train.min_boxes alone does not rerun a finished stage)"
    )


def _build_prompt_sampler(context: TrainingContext) -> PromptSampler:
    """Return the prompt sampler, after checking that `train.box_loss_from` selects at least one training box."""
    dataset, settings = context.dataset, context.settings.train
    box_sources = (source for index in range(len(dataset)) for source in collect_box_sources(dataset.get_row(index)))
    if not any(source in settings.box_loss_from for source in box_sources):
        kinds = ", ".join(settings.box_loss_from)
        raise LexidetError(f"no training box is of the kinds {kinds}; change train.box_loss_from")
    return PromptSampler(context.job, context.class_metadata, settings, context.trainer.device)
