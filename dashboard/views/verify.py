"""The Verify and Mistakes pages: crops to accept, reject or reassign, and likely mistakes in the human boxes."""

import threading
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter

from ...pipeline.graph.jobs import JobGraph
from ...pipeline.outputs.verification.crops import Crop
from ...pipeline.outputs.verification.mistakes import Mistake, find_mistakes
from ...pipeline.outputs.verification.verifier import Verifier
from ...pipeline.planning.correction_matching import describe_unapplied_corrections, format_resume_options
from ...pipeline.storage.run_store import RunStore
from ...schemas import rows
from ...schemas.errors import LexidetError
from ...schemas.verdicts import Verdict
from ..data.tables import XYXY_COLUMNS
from ..data.watcher import Snapshot
from .common import PagedQuery, TemplateContext

MAX_MISTAKES, MISTAKES_PER_PAGE = 480, 24


class VerifyQuery(BaseModel):
    concept: str | None = None


class VerdictRequest(Verdict, frozen=True):
    image_id: str


VERDICT_REQUESTS = TypeAdapter(Annotated[list[VerdictRequest], Field(max_length=1000)])


class VerificationViews:
    """Keeps the run's fused scores in memory between requests, until its plan or its results change."""

    def __init__(self, store: RunStore) -> None:
        self.store, self._lock = store, threading.Lock()
        self._load_verifier = lru_cache(1)(lambda _: Verifier(store.directory))
        self._load_mistakes = lru_cache(1)(lambda _: find_mistakes(store.directory, MAX_MISTAKES))

    def _get_verifier(self, snapshot: Snapshot) -> Verifier:
        with self._lock:
            return self._load_verifier(_get_cache_key(snapshot.results.job_graph))

    def save_verdicts(self, snapshot: Snapshot, body: bytes) -> None:
        requests = VERDICT_REQUESTS.validate_json(body)
        verdicts = ((request.image_id, Verdict(**request.model_dump(exclude={"image_id"}))) for request in requests)
        self._get_verifier(snapshot).add_verdicts(verdicts)

    def build_verify_context(self, snapshot: Snapshot, query: VerifyQuery) -> TemplateContext:
        verifier = self._get_verifier(snapshot)
        if not (classes := verifier.job_graph.classes):
            raise LexidetError("The run has no classes yet")
        name, plan = query.concept or classes[0], verifier.job_graph.plan
        return {
            "concept": name,
            "crops": list(map(_describe_crop, verifier.select_crops(name))),
            "estimates": verifier.estimate_classes(),
            "resume_options": describe_unapplied_corrections(self.store, plan) and format_resume_options(plan),
        }

    def build_mistakes_context(self, snapshot: Snapshot, query: PagedQuery) -> TemplateContext:
        mistakes: list[Mistake] = self._load_mistakes(_get_cache_key(snapshot.results.job_graph))
        boxes = [
            _describe_crop(mistake.prediction)
            | {"mistake": mistake}
            | {"ground_truth": [_describe_crop(mistake.crop) | {"is_ground_truth": True}] * (mistake.kind != "missing")}
            for mistake in query.slice_page(mistakes, MISTAKES_PER_PAGE)
        ]
        return {"boxes": boxes, "mistake_count": len(mistakes), "page_size": MISTAKES_PER_PAGE}


def _get_cache_key(job_graph: JobGraph) -> str:
    return repr([job_graph.fingerprints[step] for step in (rows.INGEST, rows.LABEL)] + [job_graph.plan.roots])


def _describe_crop(crop: Crop) -> dict[str, Any]:
    """Return `crop` with the columns that the templates' thumbnail macros read."""
    corners = dict(zip(XYXY_COLUMNS, np.divide(crop.xyxy, crop.image_size * 2).tolist(), strict=True))
    image = {"id": crop.image_id, "width": crop.image_size[0], "height": crop.image_size[1], "confident": True}
    return vars(crop) | corners | image
