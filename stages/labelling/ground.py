"""The `ground` step: detect each image's own classes, with a detector that Lexidet trained or a pretrained one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch

from ...models import hub
from ...models.detectors.native import Detector
from ...models.heads.postprocess import FeatureMaps
from ...models.runtime.inference import resize_to_tensor
from ...schemas import rows
from ...schemas.box_matching import apply_class_nms
from ...schemas.boxes import Boxes
from ...schemas.records import read_job_statistics
from ...schemas.settings import Settings
from ..feature_cache import FeatureExtractor
from ..job import Job
from .classifier_inputs import get_mentioned_indices, read_mentions
from .ground_pretrained import PretrainedGroundStep
from .ground_queries import keep_top_box_per_class, list_suspected_classes

MIN_SCORE = 0.01
HALF_WEIGHT_IMAGE_COUNT = 20  # a class with this many training images has a fusion weight of 0.5
MIN_FULL_WEIGHT_IMAGES = (
    200  # a grounder with fewer training images localizes poorly, so its weights fall quadratically
)


class GroundStep:
    name = rows.GROUND

    def __init__(self, settings: Settings) -> None:
        self.settings, self.cache_gb = settings.ground, settings.train_grounder.cache_gb
        self.load_detector = lru_cache(1)(partial(Detector.load, precision=self.settings.precision))
        self.pretrained_step: PretrainedGroundStep | None = None
        self.configured_detector: Detector | None = None
        if model := self.settings.model:
            if hub.is_lexidet_checkpoint(model):
                self.configured_detector = self.load_detector(hub.get_model_directory(model))
            else:
                self.pretrained_step = PretrainedGroundStep(model, settings)

    def run(self, job: Job) -> list[rows.GroundRow]:
        if self.pretrained_step:
            return self.pretrained_step.run(job)
        images = job.read_rows(rows.INGEST)
        if not self.configured_detector and not read_job_statistics(job.inputs[rows.GROUNDER][0]).kept:
            return [{"id": image["id"], "boxes": Boxes.from_xyxy()} for image in images]
        detector = self.configured_detector or self.load_detector(job.list_input_directories(rows.GROUNDER)[0])
        detector.vocabulary.embed_names(job.classes)  # embeds all new names in one pass of the text encoder
        class_weights = compute_class_weights(detector, job.classes)
        label_rows, mentions = job.read_rows_by_id(rows.LABEL), read_mentions(job)

        def ground_batch(batch: list[rows.IngestRow], feature_maps: FeatureMaps) -> Iterator[rows.GroundRow]:
            queries = [
                self.select_query_classes(get_mentioned_indices(mentions, row["id"]), row["boxes"], job.classes)
                for row in (label_rows[image["id"]] for image in batch)
            ]
            all_boxes = self.detect_boxes(detector, job, batch, feature_maps, queries)
            for image, boxes, names in zip(batch, all_boxes, queries, strict=True):
                weight_entries = [rows.ClassWeight(name=name, weight=class_weights[name]) for name in names]
                yield rows.GroundRow(id=image["id"], boxes=self.select_boxes(boxes), class_weights=weight_entries)

        return FeatureExtractor(detector, job.cache_directory, self.cache_gb).map_batches(ground_batch, job, images)

    def select_query_classes(
        self, mentioned_indices: list[int] | None, label_boxes: Boxes, classes: list[str]
    ) -> list[str]:
        """Return the classes that an image's texts mention, then those of its top `label_boxes`.

        Human boxes are not used, so they cannot leak into the predictions.
        """
        if self.settings.concepts == "all":
            return classes
        mentioned_names = [classes[index] for index in mentioned_indices or ()]
        if self.settings.concepts == "texts" and mentioned_indices is not None:
            return mentioned_names
        return list(dict.fromkeys([*mentioned_names, *list_suspected_classes(label_boxes)]))

    def detect_boxes(
        self,
        detector: Detector,
        job: Job,
        images: list[rows.IngestRow],
        feature_maps: FeatureMaps,
        queries: list[list[str]],
    ) -> list[Boxes]:
        """Return each image's boxes for its own `queries`. The head runs once for all that have the same ones."""
        model_inputs, min_score = [feature_maps], 0 if self.settings.one_box else MIN_SCORE
        for size in map(detector.backbone.round_input_size, self.settings.sizes):
            pixels = [resize_to_tensor(job.load_image(image, size), (size, size)) for image in images]
            model_inputs.append(detector.extract_features(torch.stack(pixels)))
        all_boxes = [Boxes.from_xyxy()] * len(images)
        for names in filter(None, dict.fromkeys(map(tuple, queries))):
            indices = [index for index, own_names in enumerate(queries) if tuple(own_names) == names]
            sizes = [(images[index]["width"], images[index]["height"]) for index in indices]
            parts = (
                detector.detect_from_features(maps.select_images(indices), sizes, list(names), min_score)
                for maps in model_inputs
            )
            for index, *boxes in zip(indices, *parts, strict=True):
                all_boxes[index] = Boxes.concatenate(boxes)
        return all_boxes

    def select_boxes(self, boxes: Boxes) -> Boxes:
        boxes = apply_class_nms(boxes, self.settings.nms_iou)
        origin = np.full(len(boxes), "ground", dtype=object)
        empty_masks = np.full(len(boxes), "", dtype=object)  # training uses only human masks
        boxes = replace(boxes, origin=origin, confident=boxes.score >= self.settings.threshold, mask=empty_masks)
        return keep_top_box_per_class(boxes) if self.settings.one_box else boxes


def compute_class_weights(detector: Detector, class_names: list[str]) -> dict[str, float]:
    """Return a fusion weight in [0, 1] for each of `class_names`, from the detector's training image count for it.

    If the head uses an aligned encoder, it generalizes to new names, so every class counts a tenth of all the images.
    """
    vocabulary = detector.vocabulary
    if vocabulary.images is None:  # the checkpoint has no training statistics, and the user selected it
        return dict.fromkeys(class_names, 1.0)
    image_counts = dict(zip(vocabulary.names, vocabulary.image_counts, strict=True))
    min_count = vocabulary.images / 10 * detector.head.uses_aligned_encoder
    dataset_weight = min(vocabulary.images / MIN_FULL_WEIGHT_IMAGES, 1) ** 2
    counts = {name: max(image_counts.get(name, 0), min_count) for name in class_names}
    return {name: count / (count + HALF_WEIGHT_IMAGE_COUNT) * dataset_weight for name, count in counts.items()}
