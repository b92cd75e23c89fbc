"""The `train` step: train a detector, with the head that `train.head` selects, on the dataset's tars."""

from ....models.heads.base import DetectionHead
from ....schemas import rows
from ....schemas.errors import LexidetError
from ....schemas.rows import ImageRow
from ....schemas.settings import Settings
from ...job import Job
from ..data.class_metadata import ClassMetadata
from ..data.dataset import TarDataset
from ..head_builders import HEAD_BUILDERS, TrainingContext
from ..trainer import Trainer
from ..weight_transfer import load_detector_weights


def load_training_dataset(job: Job, settings: Settings) -> TarDataset:
    dataset = TarDataset(job.inputs[rows.SHARD], job.classes, settings.train.pseudo_labels, "train")
    if not dataset.statistics.image_counts.any():
        raise LexidetError(
            "no training image has a box; check the class names, lower label.threshold, or set train.enabled=false"
        )
    return dataset


def build_training_rows(dataset: TarDataset) -> list[ImageRow]:
    """Return a row for each sample in the tars. Those outside the training split are dropped."""
    return [
        ImageRow(id=entry["id"])
        if entry["split"] == "train"
        else ImageRow(id=entry["id"], status="dropped", reason="held out for evaluation")
        for entry in dataset.index_table.select(["id", "split"]).to_pylist()
    ]


class TrainStep:
    name = rows.TRAIN

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.trainer = Trainer(settings.train, use_pyramid=settings.train.head == "yolo")

    def run(self, job: Job) -> list[ImageRow]:
        dataset = load_training_dataset(job, self.settings)
        class_metadata = ClassMetadata.from_job(job, self.settings, dataset)
        self.trainer.set_seed()
        self.train_detector(TrainingContext(job, self.settings, dataset, class_metadata, self.trainer))
        return build_training_rows(dataset)

    def train_detector(self, context: TrainingContext) -> None:
        head, objective, parameter_groups = HEAD_BUILDERS[self.settings.train.head](context)
        self.load_initial_weights(head, context.class_metadata)
        vocabulary = context.class_metadata.vocabulary
        self.trainer.train_detector(context.job, context.dataset, head, vocabulary, objective, parameter_groups)

    def load_initial_weights(self, head: DetectionHead, class_metadata: ClassMetadata) -> None:
        """Load the detector in `train.start_from`, if that is set."""
        if model := self.settings.train.start_from:
            load_detector_weights(model, head, class_metadata.vocabulary, self.trainer)
