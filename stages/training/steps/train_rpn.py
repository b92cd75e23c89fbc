"""The `rpn` step: train a class-agnostic proposer, which is the dense head with one class, on the human boxes."""

from dataclasses import replace

import numpy as np
import torch

from ....models.detectors.vocabulary import Vocabulary
from ....models.heads.dense import DenseHead
from ....schemas import rows
from ....schemas.errors import LexidetError
from ....schemas.rows import ImageRow, IngestRow
from ....schemas.settings import Settings
from ...job import Job
from ..data.dataset import RowDataset
from ..objectives.dense import DenseObjective
from ..trainer import Trainer

OBJECT_CLASS_NAME = "object"


class TrainRpnStep:
    name = rows.RPN

    def __init__(self, settings: Settings) -> None:
        self.settings, self.trainer = settings.train_rpn, Trainer(settings.train_rpn)

    def run(self, job: Job) -> list[ImageRow]:
        images = [
            _to_class_agnostic(image)
            for image in job.read_rows(rows.INGEST)
            if image["complete"] and image["split"] == "train"
        ]
        if not any(image["boxes"] for image in images):
            raise LexidetError("no training image has a human box; add some, or set train-rpn.enabled=false")
        self.trainer.set_seed()
        head = DenseHead(**self.trainer.get_dense_head_arguments(text_width=1), open_world=self.settings.open_world)
        vocabulary = Vocabulary([OBJECT_CLASS_NAME], torch.ones(1, 1), "", [])
        objective = DenseObjective(head, vocabulary.embeddings, [[]], 1, self.settings.background_weight)
        dataset = RowDataset(job, images, [OBJECT_CLASS_NAME], use_pseudo_labels=False)
        self.trainer.train_detector(job, dataset, head, vocabulary, objective)
        return [{"id": image["id"]} for image in images]


def _to_class_agnostic(image: IngestRow) -> IngestRow:
    boxes = replace(image["boxes"], name=np.full(len(image["boxes"]), OBJECT_CLASS_NAME))
    return {**image, "boxes": boxes, "complete": [OBJECT_CLASS_NAME]}
