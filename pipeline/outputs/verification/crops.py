"""`Crop`: one box of one image, as it is shown to a person. Verdicts on crops are stored with the corrections."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ....schemas import rows
from ....schemas.corrections import Correction, add_corrections
from ....schemas.errors import LexidetError
from ....schemas.verdicts import Corners, Verdict
from ...graph.jobs import JobGraph
from ...planning.class_matching import make_name_resolver
from ..review_loop import read_ingested_images, read_pixel_hash


@dataclass(frozen=True)
class Crop:
    image_id: str
    file_name: str  # the path from the source's root
    shard: str
    image_size: tuple[int, int]  # width and height of the upright image
    name: str  # the class
    xyxy: Corners  # pixels of the upright image
    score: float

    @classmethod
    def from_image(cls, image: rows.IngestRow, shard: str, name: str, xyxy: Sequence[float], score: float) -> Self:
        x1, y1, x2, y2 = map(float, xyxy)
        size = image["width"], image["height"]
        return cls(image["id"], image["name"], shard, size, name, (x1, y1, x2, y2), float(score))


class VerdictWriter:
    """Validates verdicts, and stores each call's as one new file."""

    def __init__(self, job_graph: JobGraph) -> None:
        self.job_graph, self.resolve_name = job_graph, make_name_resolver(job_graph.plan.concepts)
        self.images: dict[str, rows.IngestRow] = {}
        self.pixel_hashes: dict[str, str | None] = {}

    def read_images(self, ids: set[str]) -> list[rows.IngestRow]:
        if unknown_ids := ids - self.images.keys():
            self.images |= read_ingested_images(self.job_graph, unknown_ids)
        if unknown_ids := ids - self.images.keys():
            raise LexidetError(f"{self.job_graph.store.directory} has no image with the id {min(unknown_ids)!r}")
        return [self.images[image_id] for image_id in ids]

    def add_verdicts(self, verdicts: Sequence[tuple[str, Verdict]]) -> Path | None:
        """Store (image id, verdict) pairs. If any is invalid, none is stored."""
        self.read_images({image_id for image_id, _ in verdicts})
        verdicts_by_id = defaultdict(list)
        for image_id, verdict in verdicts:
            self._validate_verdict(image_id, verdict)
            verdicts_by_id[image_id].append(verdict)
        new_ids = [image_id for image_id in verdicts_by_id if image_id not in self.pixel_hashes]
        with ThreadPoolExecutor() as pool:
            hashes = pool.map(lambda image_id: read_pixel_hash(self.job_graph, self.images[image_id]), new_ids)
            self.pixel_hashes.update(zip(new_ids, hashes, strict=True))
        corrections = {
            image_id: Correction(
                name=self.images[image_id]["name"],
                complete=[],
                boxes=[],
                pixel_hash=self.pixel_hashes[image_id],
                verdicts=image_verdicts,
            )
            for image_id, image_verdicts in verdicts_by_id.items()
        }
        return add_corrections(self.job_graph.store.directory, corrections) if corrections else None

    def _validate_verdict(self, image_id: str, verdict: Verdict) -> None:
        directory, image = self.job_graph.store.directory, self.images[image_id]
        for name in (verdict.name, verdict.label):
            if name is not None and self.resolve_name(name) not in self.job_graph.classes:
                raise LexidetError(f"{name!r} is not a class of {directory}")
        x1, y1, x2, y2 = verdict.xyxy
        if not (0 <= x1 < x2 <= image["width"] and 0 <= y1 < y2 <= image["height"]):
            size = f"{image['width']} by {image['height']} pixels"
            raise LexidetError(f"the box {verdict.xyxy} is empty or exceeds {image['name']}, which is {size}")
