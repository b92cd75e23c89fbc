"""The images that a `Verifier` holds in memory, with their scores and with corrections that no `resume` applied."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from ....schemas import rows
from ....schemas.corrections import Correction, read_corrections
from ....schemas.errors import LexidetError
from ....schemas.records import KEPT, read_kept_rows, read_rows
from ....stages.ingest import build_ingest_row
from ....stages.labelling.fused.adapt import read_automatic_thresholds
from ....stages.labelling.fused.learning.calibrate import make_image_filter
from ....stages.labelling.fused.learning.targets import AnnotatedImage, read_annotated_images
from ...graph.jobs import JobGraph
from ...planning.class_matching import make_name_resolver
from ..labels import make_stale_labels_error


def require_fused_scores(job_graph: JobGraph) -> None:
    if rows.FUSE not in job_graph.steps:
        directory = job_graph.store.directory
        raise LexidetError(
            f"{directory} has no open-vocabulary detector, whose vectors this learns from; "
            f"`lexidet resume {directory} --recipe default --until label` adds one"
        )
    if not all(map(job_graph.is_done, (rows.INGEST, rows.ADAPT, rows.FUSE))):
        raise make_stale_labels_error(job_graph)


@dataclass
class PoolEntry:
    shard: str
    row: rows.IngestRow
    image: AnnotatedImage | None = None  # None until it is loaded, or if it has no box
    is_loaded: bool = False


class ImagePool:
    """The first training images of the source, and the annotated ones that `calibrate` would fit."""

    def __init__(self, job_graph: JobGraph) -> None:
        require_fused_scores(job_graph)
        self.job_graph = job_graph
        self.automatic_thresholds = read_automatic_thresholds(job_graph.get_result_path(rows.ADAPT))
        self.corrections: dict[str, Correction] | None = None
        settings = job_graph.settings.label
        training_entries = (entry for entry in self._iterate_entries("source") if entry.row["split"] == "train")
        self.sample = {entry.row["id"]: entry for entry in islice(training_entries, settings.sample_images)}
        is_fitted = make_image_filter(settings.fit_images)
        annotated = {entry.row["id"]: entry for entry in self._iterate_entries("annotated") if is_fitted(entry.row)}
        self.entries = annotated | self.sample

    def _iterate_entries(self, selector: str, ids: Collection[str] | None = None) -> Iterator[PoolEntry]:
        for shard in self.job_graph.list_shards(selector):
            path = self.job_graph.get_result_path(rows.INGEST, shard.name)
            images = read_kept_rows(path) if ids is None else read_rows(path, ids=ids)
            yield from (PoolEntry(shard.name, image) for image in images if image["status"] == KEPT)

    def update_corrections(self) -> None:
        """Give each image the human boxes that the next `ingest` will give it."""
        job_graph, previous = self.job_graph, self.corrections
        corrections = read_corrections(job_graph.store.directory, job_graph.plan.correction_aliases)
        changed_ids = {
            image_id
            for image_id in (*corrections, *(self.entries if previous is None else previous))
            if previous is None or previous.get(image_id) != corrections.get(image_id)
        }
        if new_ids := changed_ids - self.entries.keys():
            self.entries |= {entry.row["id"]: entry for entry in self._iterate_entries("source", new_ids)}
        resolve_name = make_name_resolver(job_graph.plan.concepts)
        for shard, ids in self._group_by_shard(changed_ids & self.entries.keys()).items():
            for listing_row in read_rows(job_graph.store.get_listing_path(job_graph.shards[shard]), ids=ids):
                entry, correction = self.entries[listing_row["id"]], corrections.get(listing_row["id"])
                listing_row["correction"] = correction and correction.to_column(resolve_name)
                entry.row = build_ingest_row(listing_row, {"orientation": 1} | entry.row)
        self.corrections = corrections

    def _group_by_shard(self, ids: Collection[str]) -> dict[str, set[str]]:
        ids_by_shard = defaultdict(set)
        for image_id in ids:
            ids_by_shard[self.entries[image_id].shard].add(image_id)
        return ids_by_shard

    def list_fitted_entries(self) -> list[PoolEntry]:
        """Return the entries that `calibrate` would read, in its order, which decides their folds."""
        is_fitted = make_image_filter(self.job_graph.settings.label.fit_images)
        entries = sorted(self.entries.values(), key=lambda entry: (entry.shard, entry.row["id"]))
        return [entry for entry in entries if is_fitted(entry.row)]

    def load_images(self, entries: list[PoolEntry]) -> list[AnnotatedImage]:
        """Return the images of those `entries` that have boxes."""
        for shard, ids in self._group_by_shard([entry.row["id"] for entry in entries if not entry.is_loaded]).items():
            path = self.job_graph.get_result_path(rows.FUSE, shard)
            for image in read_annotated_images(path, (self.entries[image_id].row for image_id in ids)):
                self.entries[image.row["id"]].image = image
        for entry in entries:
            entry.is_loaded = True
        return [entry.image._replace(row=entry.row) for entry in entries if entry.image]
