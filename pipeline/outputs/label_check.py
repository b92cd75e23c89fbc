"""Stop a command before it trains on too few boxes."""

from ...schemas import rows
from ...schemas.errors import LexidetError
from ...stages.training.min_boxes import count_required_boxes
from ..graph.jobs import JobGraph
from ..graph.steps import StepSpec
from .summary import describe_missing_human_boxes, load_label_statistics


def require_enough_labels(job_graph: JobGraph, step: StepSpec, steps: list[StepSpec]) -> None:
    """Raise if the training `step`, one of a command's `steps`, has too few boxes."""
    settings, step_names = job_graph.settings, {other_step.name for other_step in steps}
    if settings.train.min_boxes == 0:
        return
    if step.name == rows.GROUNDER and rows.GROUND in step_names and rows.TRAIN not in step_names:
        return  # the command only labels, so an empty result is valid; the grounder skips its training
    statistics = load_label_statistics(job_graph)
    counts, cause = statistics.training, statistics.cause
    box_count = counts.human_boxes + counts.model_boxes
    required_count = settings.train.min_boxes or count_required_boxes(counts.images, counts.human_boxes)
    if step.name == rows.RPN or (step.stage == "train" and not settings.train.pseudo_labels):
        box_count, required_count = counts.human_boxes, settings.train.min_boxes or count_required_boxes(0, 0)
        setting = "train-rpn.enabled=false" if step.name == rows.RPN else "train.pseudo_labels=true"
        cause = (
            describe_missing_human_boxes(statistics)
            or f"This step trains on human boxes only. Annotate some training images, or set {setting}."
        )
    if box_count < required_count:
        box_noun, image_noun = "box" + "es" * (box_count != 1), "image" + "s" * (counts.images != 1)
        raise LexidetError(
            f"stopped before training: {box_count} {box_noun} on {counts.images} training {image_noun}, and at least "
            f"{required_count} are needed. {f'{cause} ' if cause else ''}To train anyway, add --set train.min_boxes=0"
        )
