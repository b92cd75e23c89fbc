"""The `grounder` step: DECOLA's phase 1, on the human boxes and the confident labels of classes that have none."""

from collections.abc import Iterator
from itertools import islice

from ....models.heads.query import QueryHead
from ....schemas import rows
from ....schemas.boxes import HUMAN
from ....schemas.records import read_kept_rows
from ....schemas.rows import ImageRow, IngestRow, LabelRow
from ....schemas.settings import Settings
from ...job import Job
from ...labelling.select import merge_human_boxes
from ..data.class_metadata import ClassMetadata
from ..data.dataset import RowDataset
from ..min_boxes import count_required_boxes
from ..objectives.decola import DecolaObjective
from ..trainer import Trainer
from ..weight_transfer import load_step_head


class TrainGrounderStep:
    name = rows.GROUNDER

    def __init__(self, settings: Settings) -> None:
        self.settings, self.trainer = settings, Trainer(settings.train_grounder)

    def run(self, job: Job) -> list[ImageRow]:
        """Return the training images, or no rows if there are too few boxes; `ground` then adds no boxes."""
        settings = self.settings.train_grounder
        images = list(islice(self.iterate_training_images(job), settings.max_images))
        if not self.has_enough_boxes(images):
            return []
        dataset = RowDataset(job, images, job.classes, settings.pseudo_labels)
        if not dataset.statistics.image_counts.any():
            return []
        class_metadata = ClassMetadata.from_job(job, self.settings, dataset)
        rpn = load_step_head(job, rows.RPN, self.trainer) if rows.RPN in job.inputs else None
        first_stage_arguments = (
            rpn.arguments | {"text_width": class_metadata.embedding_dim, "open_world": False}
            if rpn
            else self.trainer.get_dense_head_arguments(class_metadata.embedding_dim)
        )
        self.trainer.set_seed()
        head = QueryHead(
            first_stage_arguments,
            class_metadata.get_base_class_arguments(),
            settings.layers,
            settings.queries,
            settings.conditioned,
            settings.aligned,
        )
        class_metadata.initialize_head(head).object_embedding.copy_(class_metadata.vocabulary.embed_names(["object"]))
        if rpn:
            head.first_stage.init_from_proposer(rpn)
        objective = DecolaObjective(
            head,
            class_metadata.vocabulary.embeddings,
            class_metadata.related_class_ids,
            class_metadata.image_counts,
            settings.conditioned,
            settings.names_an_image,
        )
        self.trainer.train_detector(job, dataset, head, class_metadata.vocabulary, objective)
        return [{"id": image["id"]} for image in images]

    def has_enough_boxes(self, images: list[IngestRow]) -> bool:
        """Return whether to train. `train.min_boxes` can only lower the minimum, since `images` may be a subset."""
        human_count = sum(int((image["boxes"].origin == HUMAN).sum()) for image in images)
        label_count = sum(int(image["boxes"].confident.sum()) for image in images)
        required_count, override = count_required_boxes(len(images), human_count), self.settings.train.min_boxes
        box_count = label_count if self.settings.train_grounder.pseudo_labels else human_count
        return box_count >= (required_count if override is None else min(required_count, override))

    def iterate_training_images(self, job: Job) -> Iterator[IngestRow]:
        """Yield the training images with their labels, annotated images first, reading one shard at a time."""
        for is_annotated in (True, False) if self.settings.train_grounder.pseudo_labels else (True,):
            for ingest_path, label_path in zip(job.inputs[rows.INGEST], job.inputs[rows.LABEL], strict=True):
                images: list[IngestRow] = [row for row in read_kept_rows(ingest_path) if row["split"] == "train"]
                if images := [image for image in images if bool(image["complete"]) == is_annotated]:
                    label_rows: dict[str, LabelRow] = {row["id"]: row for row in read_kept_rows(label_path)}
                    for image in images:
                        boxes = merge_human_boxes(image, label_rows[image["id"]]["boxes"], job.classes)
                        yield {**image, "boxes": boxes}
