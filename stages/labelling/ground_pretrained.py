"""YOLO-World's pseudo-labelling: a pretrained grounder detects an image's nouns, and the encoder rescores the boxes."""

from collections import defaultdict
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ...models.encoders.region_encoder import ImageTextEncoder, Regions
from ...models.encoders.zero_shot import compute_softmax
from ...models.grounders.base import load_grounder
from ...models.runtime.adaptive_batch import get_image_batch_size
from ...models.runtime.views import to_view, upload_array
from ...schemas import rows
from ...schemas.box_matching import apply_class_nms
from ...schemas.boxes import Boxes
from ...schemas.class_names import class_name_to_prompt
from ...schemas.settings import GroundSettings, Settings
from ..job import Job
from .classifier_inputs import get_mentioned_indices, load_classifier, read_mentions
from .ground_queries import keep_top_box_per_class
from .tensors import MIN_DECODE_SIZE_PIXELS, normalize_boxes


class PretrainedGroundStep:
    """What `GroundStep` delegates to when `ground.model` is not a Lexidet checkpoint."""

    def __init__(self, model: str, settings: Settings) -> None:
        self.settings = settings.ground
        self.grounder = load_grounder(model, self.settings.precision)
        self.encoder = ImageTextEncoder(settings.embed)

    def run(self, job: Job) -> list[rows.GroundRow]:
        classifier, mentions, device = load_classifier(job), read_mentions(job), self.grounder.device
        images, boxes_by_id = job.read_rows(rows.INGEST), {}

        def list_class_indices(image: rows.IngestRow) -> list[int]:
            indices = get_mentioned_indices(mentions, image["id"])
            return list(range(len(job.classes))) if indices is None or self.settings.concepts == "all" else indices

        for batch, views in job.iterate_batches(
            images,
            lambda image: to_view(job.load_image(image, MIN_DECODE_SIZE_PIXELS), device),
            get_image_batch_size(device),
        ):
            class_indices = list(map(list_class_indices, batch))
            class_names = [[job.classes[index] for index in indices] for indices in class_indices]
            batch_boxes = self.detect_boxes(batch, views, class_names)
            regions = [
                Regions(view, normalize_boxes(boxes, image), boxes.score)
                for image, view, boxes in zip(batch, views, batch_boxes, strict=True)
            ]
            for image, boxes, embeddings, indices, names in zip(
                batch, batch_boxes, self.encoder.embed_regions(regions), class_indices, class_names, strict=True
            ):
                if len(boxes):
                    probabilities = compute_softmax(classifier.compute_logits(embeddings[:-1]))[:, indices]
                    boxes = combine_scores(boxes, probabilities, names, self.settings)
                boxes_by_id[image["id"]] = keep_top_box_per_class(boxes) if self.settings.one_box else boxes
        return [rows.GroundRow(id=image["id"], boxes=boxes_by_id[image["id"]]) for image in images]

    def detect_boxes(
        self, images: list[rows.IngestRow], views: list[Tensor], class_names: list[list[str]]
    ) -> list[Boxes]:
        """Detect each image's own classes. An early-fusion model batches only images that have the same ones."""
        groups, batch_boxes = defaultdict[tuple[str, ...], list[int]](list), [Boxes.from_xyxy()] * len(images)
        all_names = tuple(dict.fromkeys(chain(*class_names)))
        for index, names in enumerate(class_names):
            if names:
                groups[tuple(names) if self.grounder.is_early_fusion else all_names].append(index)
        for names, indices in groups.items():
            prompts = list(map(class_name_to_prompt, names))
            detections = self.grounder.predict_batch([views[index] for index in indices], prompts)
            logits = detections.compute_logits(self.grounder.embed_prompts(prompts))
            is_queried = upload_array(
                [np.isin(names, class_names[index]) for index in indices], logits.device, torch.bool
            )
            max_logits, labels = logits.where(is_queried[:, None], -torch.inf).max(2)
            arrays = (tensor.cpu().numpy() for tensor in (detections.boxes.double(), max_logits.sigmoid(), labels))
            for index, xyxy, scores, image_labels in zip(indices, *arrays, strict=True):
                xyxy = (xyxy * ([images[index]["width"], images[index]["height"]] * 2)).round(2)
                boxes = Boxes.from_xyxy(xyxy, name=np.array(names, dtype=object)[image_labels], score=scores)
                boxes = boxes[boxes.has_area() & (boxes.score >= self.settings.min_score)]
                batch_boxes[index] = apply_class_nms(boxes, self.settings.nms_iou)
        return batch_boxes


def combine_scores(
    boxes: Boxes, class_probabilities: np.ndarray, class_names: list[str], settings: GroundSettings
) -> Boxes:
    """Score each box with the geometric mean of its grounder score and its class's probability, and apply NMS.

    `class_probabilities` is (N, len(class_names)). With `ground.rename`, each box takes its most probable class.
    """
    if settings.rename:
        class_indices = class_probabilities.argmax(1)
    else:
        class_indices = np.array([class_names.index(name) for name in boxes.name])
    name_scores = class_probabilities[np.arange(len(boxes)), class_indices].astype(float)
    scores = np.sqrt(boxes.score * name_scores).round(6)
    rescored_boxes = Boxes.from_xyxy(
        boxes.xyxy,
        name=[class_names[index] for index in class_indices],
        score=scores,
        origin="ground",
        confident=scores >= settings.threshold,
        objectness=boxes.score.round(6),
        name_score=name_scores.round(6),
    )
    return apply_class_nms(rescored_boxes, settings.nms_iou)
