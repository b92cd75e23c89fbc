"""`--limit`: restrict a run to a sample of its source."""

import heapq

from ...schemas.io.disk_dict import DiskDict
from ...schemas.io.fingerprints import compute_content_id
from ...schemas.records import read_rows
from ...schemas.samples import Sample, Source
from ..storage.run_store import RunStore
from .plan import SourceOrigin


def subsample_source(source: Source, limit: int, store: RunStore, origin: SourceOrigin) -> None:
    """Keep `limit` of the files of `source`, chosen by a hash of their names, and every file that the run has."""
    saved_plan = store.find_plan()
    listings = (
        store.get_listing_path(shard) for shard in (saved_plan.shards if saved_plan else ()) if shard.origin == origin
    )
    rows = (row for path in listings if path.exists() for row in read_rows(path, ["name", "copies"]))
    planned = {name for row in rows for name in (row["name"], *row["copies"]) if source.samples.get(name)}
    # One file of each stratum comes first, so that the trial enables the same steps as the whole source.
    name_by_stratum = {
        (bool(sample.texts), bool(sample.complete), sample.split): sample.name for sample in source.samples.values()
    }
    priority_names = set(name_by_stratum.values())
    unplanned_names = (name for name in source.samples if name not in planned)
    added = heapq.nsmallest(
        limit - len(planned),
        unplanned_names,
        key=lambda name: (name not in priority_names, compute_content_id(name.encode())),
    )
    selected_samples = DiskDict[Sample]()
    for name in (*planned, *added):
        selected_samples[name] = source.samples[name]
    source.samples = selected_samples
