"""The `mine` step: rescore candidates with the trained two-stage detector. The accepted ones become the labels."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch

from ...models.detectors.native import Detector
from ...models.heads.postprocess import FeatureMaps
from ...models.heads.two_stage import TwoStageHead
from ...schemas import rows
from ...schemas.boxes import HUMAN, Boxes
from ...schemas.records import Row, read_job_statistics
from ...schemas.settings import Settings
from ..feature_cache import FeatureExtractor
from ..job import Job
from ..training.data.dataset import TarDataset
from ..training.objectives.marvelovd import is_candidate, mine_candidates
from .tensors import normalize_boxes, to_float_tensor


class MineStep:
    name = rows.MINE

    def __init__(self, settings: Settings) -> None:
        self.settings, self.cache_gb = settings.mining, settings.train.cache_gb
        self.load_detector = lru_cache(1)(partial(Detector.load, precision=settings.train.precision))

    def run(self, job: Job) -> list[rows.BoxesRow]:
        if not read_job_statistics(job.inputs[rows.SHARD][0]).kept:
            return []
        detector = self.load_detector(job.list_input_directories(rows.TRAIN)[0])
        dataset = TarDataset(job.inputs[rows.SHARD], job.classes, True, None)
        assert isinstance(detector.head, TwoStageHead)
        detector.head.encoder_weight = 0  # mining does not use zero-shot scores, so the encoder need not run
        images = [dataset.get_row(index) for index in range(len(dataset))]
        extractor = FeatureExtractor(detector, job.cache_directory, self.cache_gb)

        def rescore_batch(batch: list[Row], feature_maps: FeatureMaps) -> Iterator[rows.BoxesRow]:
            for index, image in enumerate(batch):
                own_maps = feature_maps.select_images([index])
                yield {"id": image["id"], "boxes": self.rescore_candidates(detector, own_maps, image)}

        return extractor.map_batches(rescore_batch, job, images, dataset.read_image_bytes)

    def rescore_candidates(self, detector: Detector, feature_maps: FeatureMaps, image: Row) -> Boxes:
        head, boxes = detector.head, image["boxes"]
        assert isinstance(head, TwoStageHead)
        candidates = boxes[is_candidate(boxes, self.settings)]
        with detector.enter_inference_mode():
            region_features = head.extract_roi_features(
                feature_maps.backbone_features,
                [to_float_tensor(normalize_boxes(candidates, image)).to(detector.device)],
            )
            logits = head.classify_regions(region_features, detector.vocabulary.embeddings.to(detector.device))
            class_probabilities = logits.softmax(1).cpu()
        novel_mask = torch.tensor([name not in image["complete"] for name in detector.classes])
        is_accepted, scores = mine_candidates(candidates, class_probabilities, novel_mask, self.settings)
        origin = np.full(len(candidates), "mine", dtype=object)
        rescored_boxes = replace(
            candidates, score=scores.double().numpy().round(6), confident=is_accepted, origin=origin
        )
        return Boxes.concatenate(
            [boxes[boxes.origin == HUMAN], rescored_boxes[np.argsort(-rescored_boxes.score, kind="stable")]]
        )
