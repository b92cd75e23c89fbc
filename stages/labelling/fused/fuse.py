"""The `fuse` step: score each stored box from the class names. It is stored, since human input does not change it."""

from ....schemas import rows
from ....schemas.settings import Settings
from ...job import Job
from ..label import add_caption_score
from ..stored_images import iterate_stored_images
from .evidence import EvidenceBuilder
from .learning.human_fit import compute_box_features
from .scorer import FusedScorer


class FuseStep:
    name = rows.FUSE

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def run(self, job: Job) -> list[rows.FusionRow]:
        builder, scorer, fusion_rows = EvidenceBuilder(job, self.settings), FusedScorer.load(job), []
        for stored in iterate_stored_images(job):
            row = rows.FusionRow(id=stored.image["id"], boxes=stored.proposals["boxes"])
            if len(row["boxes"]):
                evidence = builder.build_evidence(stored)
                row = scorer.score_boxes(evidence).to_row(row["id"], compute_box_features(evidence, scorer.references))
            add_caption_score(row, builder.encoder_classifier, stored.embeddings, stored.mentions)
            fusion_rows.append(row)
            job.report_progress(1)
        return fusion_rows
