"""`Verifier`: choose boxes for a person to check, store the verdicts, and learn from them at once."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image

from ....schemas.boxes import Boxes
from ....schemas.corrections import list_correction_files
from ....schemas.errors import LexidetError
from ....schemas.images.decoding import decode_image, read_verified_bytes
from ....schemas.verdicts import Verdict
from ....stages.labelling.fused.learning.active_selection import (
    compute_priorities,
    select_diverse,
    select_unexplained_boxes,
)
from ....stages.labelling.fused.learning.cross_validation import (
    ValidatedFit,
    estimate_precision,
    fit_with_validation,
    list_annotated_classes,
)
from ....stages.labelling.fused.postprocess import Selection, select_boxes
from ....stages.labelling.fused.scored_boxes import ScoredBoxes
from ...graph.jobs import JobGraph
from ...storage.run_store import RunStore
from .crops import Crop, VerdictWriter
from .pool import ImagePool
from .predictions import Predictions, predict_undecided_boxes

PAGE_SIZE = 20
MIN_REJECTIONS_TO_EXPLORE = 10
MIN_PLAUSIBLE_SCORE = 0.05  # most boxes score less; they are read only if a class has too few others


@dataclass(frozen=True)
class ClassEstimate:
    name: str
    threshold: float
    label_count: int  # model labels on the sampled images, apart from those that a person has decided
    precision: float | None  # of those labels; None until a few boxes of the class have been checked
    accepted_count: int
    rejected_count: int


class Verifier:
    """A session of verdicts on a run whose `label` stage is done. It runs no image model, and is thread-safe."""

    def __init__(self, run: str | Path) -> None:
        self.job_graph = JobGraph(RunStore(run))
        self._writer = VerdictWriter(self.job_graph)
        self._write_lock, self._fit_lock = threading.Lock(), threading.Lock()
        self._fit: ValidatedFit | None = None
        self._counts = Counter[tuple[str, bool]]()  # of the decisions, by class and acceptance
        self._predictions: dict[float, Predictions] = {}  # by minimum score
        self._correction_files: list[str] | None = None

    @cached_property
    def _pool(self) -> ImagePool:
        return ImagePool(self.job_graph)

    def accept_crops(self, crops: Iterable[Crop]) -> None:
        self.add_verdicts((crop.image_id, Verdict(name=crop.name, xyxy=crop.xyxy, label=crop.name)) for crop in crops)

    def reject_crops(self, crops: Iterable[Crop]) -> None:
        self.add_verdicts((crop.image_id, Verdict(name=crop.name, xyxy=crop.xyxy, label=None)) for crop in crops)

    def reassign_crops(self, crops: Iterable[Crop], name: str) -> None:
        self.add_verdicts((crop.image_id, Verdict(name=crop.name, xyxy=crop.xyxy, label=name)) for crop in crops)

    def withdraw_verdicts(self, crops: Iterable[Crop]) -> None:
        self.add_verdicts(
            (crop.image_id, Verdict(name=crop.name, xyxy=crop.xyxy, label=None, withdrawn=True)) for crop in crops
        )

    def add_verdicts(self, verdicts: Iterable[tuple[str, Verdict]]) -> None:
        """Store (image id, verdict) pairs in the run's `corrections` directory."""
        with self._write_lock:
            self._writer.add_verdicts(list(verdicts))

    def select_crops(self, name: str, count: int = PAGE_SIZE) -> list[Crop]:
        """Return the `count` undecided boxes of the class `name` whose verdicts should teach most."""
        with self._update_fit(name):
            if self._fit and not self._counts[name, True] and self._counts[name, False] >= MIN_REJECTIONS_TO_EXPLORE:
                return self._explore_objects(name, count)
            predictions = self._get_predictions(MIN_PLAUSIBLE_SCORE)
            if (predictions.boxes.name == name).sum() < count:
                predictions = self._get_predictions(0)
        indices = np.flatnonzero(predictions.boxes.name == name)
        boxes, decided_features = predictions.boxes[indices], predictions.collect_decided_features([name])
        priorities = compute_priorities(boxes.score, predictions.detector_logits[indices], boxes.name_score)
        chosen = select_diverse(priorities, predictions.features[indices], decided_features, count)
        return self._build_crops(predictions, indices[chosen])

    def _explore_objects(self, name: str, count: int) -> list[Crop]:
        """The name finds nothing right, so ask about objects unlike all that have been checked."""
        names = self.job_graph.classes
        predictions = self._predict_boxes(partial(select_unexplained_boxes, class_index=names.index(name), name=name))
        decided_features = predictions.collect_decided_features(names)
        chosen = select_diverse(predictions.boxes.score, predictions.features, decided_features, count)
        return self._build_crops(predictions, np.array(chosen, int))

    def list_crops(self, name: str) -> list[Crop]:
        """Return every undecided box of the class `name` in the sample, by descending score."""
        with self._update_fit(name):
            predictions = self._get_predictions(0)
        indices = np.flatnonzero(predictions.boxes.name == name)
        return self._build_crops(predictions, indices[np.argsort(-predictions.boxes.score[indices], kind="stable")])

    def estimate_classes(self) -> list[ClassEstimate]:
        with self._update_fit():
            boxes, estimates = self._get_predictions(MIN_PLAUSIBLE_SCORE).boxes, []
            for name, threshold in zip(self.job_graph.classes, self._get_thresholds().tolist(), strict=True):
                scores = boxes.score[boxes.confident & (boxes.name == name)]
                outcomes = self._fit.outcomes.get(name) if self._fit else None
                precision = estimate_precision(scores, outcomes) if outcomes else None
                counts = self._counts[name, True], self._counts[name, False]
                estimates.append(ClassEstimate(name, threshold, len(scores), precision, *counts))
        return estimates

    def load_image(self, crop: Crop) -> Image.Image:
        """Return the whole upright image of `crop`."""
        root, (image,) = self.job_graph.plan.roots["source"], self._writer.read_images({crop.image_id})
        return decode_image(read_verified_bytes(root, image)).pixels

    def _build_crops(self, predictions: Predictions, indices: np.ndarray) -> list[Crop]:
        boxes = predictions.boxes[indices]
        images = (predictions.images[index].row for index in predictions.image_indices[indices])
        return [
            Crop.from_image(image, self._pool.entries[image["id"]].shard, *box)
            for image, *box in zip(images, boxes.name, boxes.xyxy.tolist(), boxes.score, strict=True)
        ]

    @contextmanager
    def _update_fit(self, name: str | None = None) -> Iterator[None]:
        """Hold the lock of the fit, after fitting again if any correction is new. `name` must be a class."""
        if name is not None and name not in self.job_graph.classes:
            raise LexidetError(f"{name!r} is not a class of {self.job_graph.store.directory}")
        with self._fit_lock:
            if (files := list_correction_files(self.job_graph.store.directory)) != self._correction_files:
                self._fit_human_input()
                self._correction_files = files
            yield

    def _fit_human_input(self) -> None:
        pool, names, nms_iou = self._pool, self.job_graph.classes, self.job_graph.settings.label.nms_iou
        pool.update_corrections()
        images = pool.load_images(pool.list_fitted_entries())
        has_input = len(list_annotated_classes((image.row for image in images), names))
        self._fit = fit_with_validation(images, names, pool.automatic_thresholds, nms_iou) if has_input else None
        decisions = Boxes.concatenate([image.decisions for image in images])
        self._counts, self._predictions = Counter(zip(decisions.name, decisions.confident.tolist(), strict=True)), {}

    def _get_thresholds(self) -> np.ndarray:
        if (threshold := self.job_graph.settings.label.threshold) is not None:
            return np.full(len(self.job_graph.classes), threshold)
        fitted = [row.get("threshold", 0) for row in self._fit.class_rows] if self._fit else None
        return np.array(fitted or self._pool.automatic_thresholds)

    def _get_predictions(self, min_score: float) -> Predictions:
        if min_score not in self._predictions:
            settings, thresholds = self.job_graph.settings.label, self._get_thresholds()
            settings = settings.model_copy(update={"min_score": max(settings.min_score, min_score)})
            class_names = np.array(self.job_graph.classes, dtype=object)
            self._predictions[min_score] = self._predict_boxes(
                lambda scored, _: select_boxes(scored, class_names, thresholds, settings)
            )
        return self._predictions[min_score]

    def _predict_boxes(self, select: Callable[[ScoredBoxes, np.ndarray], Selection]) -> Predictions:
        images, correction = (
            self._pool.load_images(list(self._pool.sample.values())),
            self._fit and self._fit.correction,
        )
        return predict_undecided_boxes(images, correction, self.job_graph.classes, select)
