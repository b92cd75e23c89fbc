"""A run's summary: its box counts, the images and classes without boxes, and the devices that it used."""

from dataclasses import asdict, dataclass, field

from ...schemas import rows
from ...schemas.boxes import HUMAN, Boxes
from ...schemas.io.atomic import write_json
from ...schemas.io.fingerprints import compute_fingerprint
from ...schemas.io.text import read_json
from ...stages.training.min_boxes import count_required_boxes
from ..execution.devices import summarize_devices
from ..graph.jobs import JobGraph
from .labels import find_labeling_step, iterate_labeled_images

MAX_LISTED_NAMES = 5
STATISTICS_VERSION = 1


@dataclass
class BoxCounts:
    images: int = 0
    images_without_boxes: int = 0
    human_boxes: int = 0
    model_boxes: int = 0

    def add_image(self, boxes: Boxes) -> None:
        human_count = int((boxes.origin == HUMAN).sum())
        self.images += 1
        self.images_without_boxes += not len(boxes)
        self.human_boxes += human_count
        self.model_boxes += len(boxes) - human_count


@dataclass
class LabelStatistics:
    """Counts of the source's images, with their human boxes and the latest labels."""

    total: BoxCounts = field(default_factory=BoxCounts)
    training: BoxCounts = field(default_factory=BoxCounts)
    classes_without_boxes: list[str] = field(default_factory=list)
    unmatched_names: list[str] = field(default_factory=list)  # of human boxes, and not among the classes
    best_candidate: tuple[float, str] | None = None  # score and name of the best training box that is not a label
    cause: str | None = None  # why there are too few labels to train on, and what to try


@dataclass(frozen=True)
class RunSummary:
    images: int
    human_boxes: int
    model_boxes: int | None  # None until `label` is done
    images_without_boxes: int
    classes_without_boxes: list[str]
    devices: list[str]  # on which the current results were computed
    cause: str | None  # why there are too few labels to train on; None if there are enough

    def format_lines(self) -> list[str]:
        model = "not labelled yet" if self.model_boxes is None else f"{self.model_boxes} model"
        classes = self.classes_without_boxes
        lines = [
            f"Boxes: {self.human_boxes + (self.model_boxes or 0)} on {self.images} images "
            f"({self.human_boxes} human, {model})",
            f"Images with no box: {self.images_without_boxes}",
            f"Classes with no box: {len(classes)}" + (f" ({format_names(classes)})" if classes else ""),
            f"Devices: {', '.join(self.devices) or 'not recorded'}",
        ]
        return [*lines, f"Too few labels to train on. {self.cause}"] if self.cause else lines


def summarize_run(job_graph: JobGraph) -> RunSummary | None:
    """Return the run's summary, or None until `ingest` is done."""
    if not job_graph.is_done(rows.INGEST):
        return None
    statistics, is_labeled = load_label_statistics(job_graph), find_labeling_step(job_graph) is not None
    devices = (
        entry.device for step in job_graph.steps.values() for entry in job_graph.load_result_entries(step).values()
    )
    return RunSummary(
        statistics.total.images,
        statistics.total.human_boxes,
        statistics.total.model_boxes if is_labeled else None,
        statistics.total.images_without_boxes,
        statistics.classes_without_boxes,
        summarize_devices(devices),
        statistics.cause,
    )


def load_label_statistics(job_graph: JobGraph) -> LabelStatistics:
    """Return the label statistics. They are cached by fingerprint, so that an up-to-date run reads no rows."""
    step = find_labeling_step(job_graph)
    inputs = [job_graph.fingerprints[name] for name in (rows.INGEST, rows.SELECT, step) if name]
    cache_key = compute_fingerprint(STATISTICS_VERSION, step, inputs, job_graph.classes)
    path = job_graph.store.cache_directory / "summary" / f"{cache_key}.json"
    if not path.exists():
        write_json(path, asdict(_compute_label_statistics(job_graph)))
    values = read_json(path)
    return LabelStatistics(**values | {name: BoxCounts(**values[name]) for name in ("total", "training")})


def _compute_label_statistics(job_graph: JobGraph) -> LabelStatistics:
    statistics, labeled_classes, annotated_classes = LabelStatistics(), set[str](), set[str]()
    for image in iterate_labeled_images(job_graph, min_score=0):
        boxes = image["boxes"]
        labels, candidates = boxes[boxes.confident], boxes[~boxes.confident]
        statistics.total.add_image(labels)
        labeled_classes.update(labels.name)
        annotated_classes.update(image["human_boxes"].name)
        if image["split"] == "train":
            statistics.training.add_image(labels)
            if len(candidates):
                best = float(candidates.score.max()), str(candidates.name[candidates.score.argmax()])
                statistics.best_candidate = max(statistics.best_candidate or best, best)
    statistics.classes_without_boxes = [name for name in job_graph.classes if name not in labeled_classes]
    statistics.unmatched_names = sorted(annotated_classes - set(job_graph.classes))
    training = statistics.training
    required_count = count_required_boxes(training.images, training.human_boxes)
    if find_labeling_step(job_graph) and training.human_boxes + training.model_boxes < required_count:
        statistics.cause = describe_missing_human_boxes(statistics) or _describe_missing_labels(
            job_graph, statistics, required_count
        )
    return statistics


def describe_missing_human_boxes(statistics: LabelStatistics) -> str | None:
    """Return why the source's human boxes are not training boxes, or None if it has none that were excluded."""
    if statistics.unmatched_names and not statistics.total.human_boxes:
        names = format_names(statistics.unmatched_names)
        return f"No class matched the annotations, which name {names}. Use those names in --classes, or omit it."
    if (held_out := statistics.total.human_boxes) and not statistics.training.human_boxes:
        return f"Every human box ({held_out}) is on a held-out image. Annotate some training images too."
    return None


def _describe_missing_labels(job_graph: JobGraph, statistics: LabelStatistics, required_count: int) -> str:
    """Return a diagnosis of the earliest labelling step that produced too few boxes, with settings to try."""
    settings = job_graph.settings
    select_entries = job_graph.load_result_entries(job_graph.steps[rows.SELECT])
    if dropped_count := sum(entry.dropped for entry in select_entries.values()):
        return f"select dropped {dropped_count} images with low caption and box scores. Lower select.min_image_score."
    if not statistics.training.images:
        return "The source has no training image: all are held out or excluded. Add images, or lower ingest.holdout."
    if (
        job_graph.is_done(rows.PROPOSE)
        and (proposal_count := _count_proposals(job_graph, required_count)) < required_count
    ):
        return (
            f"The proposer returned {proposal_count or 'no'} box{'es' * (proposal_count != 1)}. "
            f"Use propose.detectors, as the default recipe does, or lower propose.min_objectness "
            f"({settings.propose.min_objectness:g})."
        )
    if statistics.best_candidate:
        score, name = statistics.best_candidate
        return (
            f"Boxes were classified, but scored under the threshold: the best is {name!r} at {score:.3g}. Inspect "
            "them in the dashboard; then lower label.threshold, describe the classes, or annotate a few images."
        )
    return (
        "The proposer returned boxes, but too few were assigned to one of the classes. Check the class names, describe "
        "them in concepts.yaml, or annotate a few images."
    )


def _count_proposals(job_graph: JobGraph, limit: int) -> int:
    """Return the number of proposals, reading shards only until it reaches `limit`."""
    count = 0
    for shard in job_graph.list_shards("source"):
        count += sum(len(row["boxes"]) for row in job_graph.read_rows(rows.PROPOSE, shard.name))
        if count >= limit:
            break
    return count


def format_names(names: list[str]) -> str:
    remaining = len(names) - MAX_LISTED_NAMES
    return ", ".join(map(repr, names[:MAX_LISTED_NAMES])) + (f" and {remaining} more" if remaining > 0 else "")
