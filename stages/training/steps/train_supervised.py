"""The `grounder` step of a run with detectors and human boxes: train a closed-set detector to join the labellers."""

import math
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import distributed

from ....models.detectors.native import Detector
from ....models.detectors.vocabulary import Vocabulary
from ....models.heads.dense import DenseHead
from ....schemas import rows
from ....schemas.boxes import Boxes
from ....schemas.records import read_kept_rows
from ....schemas.settings import LabelSettings, Settings
from ...job import Job, ignore_progress
from ...labelling.fused.adapt import read_automatic_thresholds
from ...labelling.fused.learning.cross_validation import fit_with_validation, list_annotated_classes
from ...labelling.fused.learning.targets import AnnotatedImage, read_annotated_images
from ...labelling.fused.postprocess import select_boxes
from ...labelling.supervised.fusion import compute_default_weight, validate_weights
from ...labelling.supervised.ground import iterate_predictions
from ..data.dataset import RowDataset
from ..objectives.dense import DenseObjective
from ..trainer import Trainer

MIN_STEPS = 120
MAX_VIEWS, MIN_TOTAL_VIEWS = 8, 160  # few images get more views each, up to the first number
# With at least the first number of images, every fifth is held out. Fewer could not tell a gain from chance.
MIN_VALIDATED_IMAGES, HOLDOUT_PERIOD, MAX_HELD_OUT_IMAGES = 20, 5, 100


class TrainSupervisedStep:
    name = rows.GROUNDER

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def run(self, job: Job) -> list[rows.ClassWeight]:
        """Return the fusion weight of each class that has a human box."""
        annotated = (
            image
            for path in job.inputs[rows.INGEST]
            for image in read_kept_rows(path)
            if image["complete"] and image["split"] == "train"
        )
        images = list(islice(annotated, self.settings.train_grounder.max_images))
        held_out = images[::HOLDOUT_PERIOD][:MAX_HELD_OUT_IMAGES] if len(images) >= MIN_VALIDATED_IMAGES else []
        held_out_ids = {image["id"] for image in held_out}
        images = [image for image in images if image["id"] not in held_out_ids]
        counts = Counter(name for image in images for name in image["boxes"].name[~image["boxes"].crowd])
        if not (weights := {name: compute_default_weight(counts[name]) for name in job.classes if counts[name]}):
            return []
        self.train_detector(job, images, list(weights))
        if held_out and not (distributed.is_initialized() and distributed.get_rank()):
            detector = Detector.load(job.output_directory, self.settings.train_grounder.precision)
            labels = self.predict_labels(job, images, held_out)
            silent_job = replace(job, report_progress=ignore_progress)  # progress counts training steps
            boxes = iterate_predictions(detector, silent_job, held_out, list(weights), self.settings)
            weights = validate_weights(
                weights, list(zip(held_out, labels, boxes, strict=True)), self.settings.label.nms_iou
            )
        return [rows.ClassWeight(name=name, weight=weight) for name, weight in weights.items()]

    def train_detector(self, job: Job, images: list[rows.IngestRow], names: list[str]) -> None:
        settings = self.settings.train_grounder
        views = max(settings.views, min(math.ceil(MIN_TOTAL_VIEWS / len(images)), MAX_VIEWS))
        steps = settings.steps or max(settings.compute_step_count(len(images)), MIN_STEPS)
        trainer = Trainer(settings.model_copy(update={"views": views, "steps": steps}))
        head = DenseHead(**trainer.get_dense_head_arguments(text_width=len(names)))
        vocabulary = Vocabulary(names, torch.eye(len(names)), "", [])  # one-hot: it never needs another name
        objective = DenseObjective(head, vocabulary.embeddings, [[] for _ in names], settings.names_an_image)
        known_images = [{**image, "boxes": image["boxes"][image["boxes"].match_names(names)]} for image in images]
        trainer.train_detector(job, RowDataset(job, known_images, names, False), head, vocabulary, objective)

    def predict_labels(self, job: Job, images: list[rows.IngestRow], held_out: list[rows.IngestRow]) -> list[Boxes]:
        """Return the candidates that `label` would give `held_out` if it had learned from `images` alone."""

        def read_images(selected: list[rows.IngestRow]) -> list[AnnotatedImage]:
            return [image for path in job.inputs[rows.FUSE] for image in read_annotated_images(path, selected)]

        settings, correction = self.settings.label, None
        fitted_images = read_images(images[: settings.fit_images])
        thresholds = read_automatic_thresholds(job.inputs[rows.ADAPT][0])
        if len(list_annotated_classes((image.row for image in fitted_images), job.classes)):
            correction = fit_with_validation(fitted_images, job.classes, thresholds, settings.nms_iou).correction
        class_names, boxes_by_id = np.array(job.classes, dtype=object), {}
        for row, scored, features in read_images(held_out):
            scored = correction.apply(scored, features) if correction else scored
            selection = select_boxes(scored, class_names, np.array(thresholds), LabelSettings(nms_iou=settings.nms_iou))
            boxes_by_id[row["id"]] = selection.boxes
        return [boxes_by_id.get(image["id"], Boxes.from_xyxy()) for image in held_out]
