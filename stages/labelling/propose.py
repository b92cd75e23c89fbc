"""The `propose` step: candidate boxes, from a class-agnostic proposer and from open-vocabulary detectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...models.proposers.base import load_proposer
from ...models.proposers.rpn import TrainedProposer
from ...models.proposers.tiled import TiledProposals, propose_with_tiling
from ...models.runtime.adaptive_batch import get_image_batch_size
from ...models.runtime.inference import select_device
from ...schemas import rows
from ...schemas.boxes import Boxes
from ...schemas.settings import Settings
from ..feature_cache import FeatureExtractor
from ..job import Job
from .candidates import CandidateFinder, build_row
from .tensors import load_view


class ProposeStep:
    name = rows.PROPOSE

    def __init__(self, settings: Settings) -> None:
        self.settings, self.device = settings.propose, select_device()
        model = None if settings.train_rpn.enabled else self.settings.model
        self.proposer: Any = model and load_proposer(model, self.settings)
        self.candidate_finder = CandidateFinder(self.settings) if self.settings.has_detectors else None
        self.rpn_settings = settings.train_rpn

    def run(self, job: Job) -> list[rows.ProposeRow]:
        images, rows_by_id = job.read_rows(rows.INGEST), {}
        prompts = self.candidate_finder.list_prompts(job) if self.candidate_finder else []
        extractor = self.create_extractor(job) if rows.RPN in job.inputs else None
        for batch, views in job.iterate_batches(
            images, lambda image: load_view(job, image, self.settings, self.device), get_image_batch_size(self.device)
        ):
            batch_rows = self.propose_boxes(job, batch, views, prompts, extractor)
            job.share_batch(batch, views, batch_rows)
            rows_by_id |= {row["id"]: row for row in batch_rows}
        return [rows_by_id[image["id"]] for image in images]

    def create_extractor(self, job: Job) -> FeatureExtractor:
        """Load the trained proposer, whose training cached the features of most images."""
        rpn_directory = job.list_input_directories(rows.RPN)[0]
        self.proposer = self.proposer or TrainedProposer(rpn_directory, self.rpn_settings.precision)
        return FeatureExtractor(self.proposer.detector, job.cache_directory, self.rpn_settings.cache_gb)

    def propose_boxes(
        self,
        job: Job,
        images: list[rows.IngestRow],
        views: list[Tensor],
        prompts: list[Sequence[str]],
        extractor: FeatureExtractor | None,
    ) -> list[rows.ProposeRow]:
        results = []
        if self.proposer:
            if extractor:
                feature_maps = extractor([extractor.create_view(image, job.read_image_bytes) for image in images])
                proposals = self.proposer.propose_from_features(feature_maps)
            else:
                proposals = self.proposer.propose_batch(views)
            results = propose_with_tiling(self.proposer, views, proposals, self.settings)
        tables = [self.to_table(result) for result in results]
        if not self.candidate_finder:
            return list(map(build_proposal_row, images, tables, results, strict=True))
        candidates = self.candidate_finder.find_candidates(views, prompts, tables or None)
        return [build_row(image, *entry) for image, entry in zip(images, candidates, strict=True)]

    def to_table(self, result: TiledProposals) -> np.ndarray:
        """Return the (P, 5) normalized boxes and objectness of the proposals that reach `propose.min_objectness`."""
        table = np.column_stack([values.numpy() for values in result.proposals]).astype(float)
        return table[table[:, 4] >= self.settings.min_objectness]


def build_proposal_row(image: rows.IngestRow, table: np.ndarray, result: TiledProposals) -> rows.ProposeRow:
    xyxy, objectness = (table[:, :4] * ([image["width"], image["height"]] * 2)).round(2), table[:, 4]
    boxes = Boxes.from_xyxy(xyxy, score=objectness, objectness=objectness.round(6), origin="propose", confident=False)
    return rows.ProposeRow(
        id=image["id"], boxes=boxes[boxes.has_area()], tiles=result.tile_count, is_saturated=result.is_saturated
    )
