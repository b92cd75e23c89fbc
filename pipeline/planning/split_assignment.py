"""Give each image its split, so that nothing is fitted on a validation or test image or on a near copy of one."""

import hashlib
import math
import zlib
from operator import attrgetter

import numpy as np

from ...schemas.errors import LexidetError
from ...schemas.io.atomic import write_json
from ...schemas.io.text import read_json
from ...schemas.settings import IngestSettings
from ..storage.run_store import RunStore
from .holdout import HELD_OUT, NEW, TRAINED_ON, find_near_duplicates, select_holdout
from .perceptual_hash import HASH_LENGTH, PerceptualHashIndex
from .plan import Plan, RunRequest, SourceOrigin
from .shard_manifest import EXCLUDED_SPLIT, SourceListing

UNASSIGNED_CONDITION = "unreadable = '' AND id NOT IN (SELECT id FROM held_out)"
get_split_rule = attrgetter("holdout", "max_holdout", "group_by")


def assign_splits(
    listings: dict[SourceOrigin, SourceListing], request: RunRequest, declared_splits: set[str], saved_plan: Plan | None
) -> list[str]:
    """Fill each listing's `held_out` table. `declared_splits` are the source's own. Returns notes for the user."""
    source, settings, notes = listings["source"], request.settings.ingest, []
    if declared_splits:
        # SPLIT_PRECEDENCE: "val" sorts after "test".
        source.database.execute(
            "INSERT INTO held_out SELECT id, max(split) FROM files "
            "WHERE split != 'train' AND unreadable = '' GROUP BY id"
        )
    if val := listings.get("val"):
        val.database.execute("INSERT INTO held_out SELECT DISTINCT id, 'val' FROM files")
        source.database.executemany(
            "INSERT OR IGNORE INTO held_out SELECT id, 'val' FROM files WHERE id = ?",
            val.database.execute("SELECT id FROM held_out"),
        )
    # A near copy in the source's own validation part would change what is scored, so it is excluded instead.
    if declared_splits and (count := _hold_out_near_duplicates(source, source, EXCLUDED_SPLIT)):
        notes.append(f"Near copies of the source's validation or test images, excluded from training: {count}")
    if val and (count := _hold_out_near_duplicates(source, val, "val")):
        notes.append(f"Near copies of --val images, held out of training: {count}")
    if is_split_automatic(request, declared_splits) and settings.holdout > 0:
        keep_splits = not saved_plan or (
            saved_plan.automatic_split
            and get_split_rule(saved_plan.request.settings.ingest) == get_split_rule(settings)
        )
        target, count = _hold_out_fraction(source, settings, keep_splits)
        if 2 * count < target:
            relation = "share a directory with" if settings.group_by else "are near copies of"
            notes.append(
                f"Only {count} of {target} images could be held out: the rest are already training images, or "
                f"{relation} too many others. Add --val."
            )
    return notes


def is_split_automatic(request: RunRequest, declared_splits: set[str]) -> bool:
    return not request.val and "val" not in declared_splits


def count_newly_held_out(listings: dict[SourceOrigin, SourceListing]) -> int:
    """Count the images that were training images in an earlier plan, and are held out from this plan on."""
    source = listings["source"]
    query = "SELECT id FROM past WHERE split = 'train'"
    moved_ids = {image_id for (image_id,) in source.database.execute(f"{query} AND id IN (SELECT id FROM held_out)")}
    if val := listings.get("val"):
        new_ids = val.database.execute("SELECT id FROM held_out WHERE id NOT IN (SELECT id FROM past)")
        moved_ids |= {row[0] for row in new_ids if source.database.execute(f"{query} AND id = ?", row).fetchone()}
    return len(moved_ids)


def require_no_validation_leakage(
    listings: dict[SourceOrigin, SourceListing], split: str, earlier_runs: list[RunStore]
) -> None:
    """A detector from an earlier run must not be scored on the images that it was trained on."""
    evaluated_listing = listings["val"] if "val" in listings and split == "val" else listings["source"]
    query = "SELECT 1 FROM inherited WHERE id = ? AND split = 'train'"
    images = evaluated_listing.database.execute(
        "SELECT id, min(name) FROM files JOIN held_out USING (id) WHERE held_out.split = ? GROUP BY id", (split,)
    )
    leaked_names = [
        name for image_id, name in images if listings["source"].database.execute(query, (image_id,)).fetchone()
    ]
    if leaked_names:
        raise LexidetError(
            f"{len(leaked_names)} of the images to be scored, such as {leaked_names[0]}, are training images of "
            f"{' or '.join(str(run.directory) for run in earlier_runs)}, whose detector this run uses; "
            "give a --val that it has not seen"
        )


def _read_hashes(listing: SourceListing, condition: str) -> tuple[str, np.ndarray]:
    """Return the query for the matching images, and their (N, 63) perceptual hashes in its order."""
    query = f"SELECT id, perceptual_hash FROM files WHERE {condition} GROUP BY id ORDER BY id"
    hashes = (np.frombuffer(value, np.int8) for _, value in listing.database.execute(query))
    return query, np.fromiter(hashes, np.dtype(("i1", HASH_LENGTH)))


def _hold_out_near_duplicates(source: SourceListing, reference: SourceListing, split: str) -> int:
    query, candidates = _read_hashes(source, UNASSIGNED_CONDITION)
    _, references = _read_hashes(reference, "unreadable = '' AND id IN (SELECT id FROM held_out)")
    # Every pair is compared, so the result is cached.
    digests = (hashlib.sha256(hashes).hexdigest()[:16] for hashes in (candidates, references))
    path = source.store.cache_directory / "near-copies" / f"{'-'.join(digests)}.json"
    if path.exists():
        indices = set(read_json(path))
    else:
        indices = set(np.flatnonzero(find_near_duplicates(candidates, references)).tolist())
        if not source.store.dry_run:
            write_json(path, sorted(indices), indent=None)
    duplicates = [(row[0], split) for index, row in enumerate(source.database.execute(query)) if index in indices]
    source.database.executemany("INSERT INTO held_out VALUES (?, ?)", duplicates)
    return len(duplicates)


def _hold_out_fraction(source: SourceListing, settings: IngestSettings, keep_splits: bool) -> tuple[int, int]:
    """Hold out `settings.holdout` of the images. Returns the target count and the actual one."""
    # With one min() in a query, SQLite takes the other columns from that row.
    query = (
        "SELECT id, coalesce(past.split, inherited.split), perceptual_hash, min(name) "
        f"FROM files LEFT JOIN past USING (id) LEFT JOIN inherited USING (id) WHERE {UNASSIGNED_CONDITION} "
        "GROUP BY id ORDER BY id"
    )
    states = {"val": HELD_OUT, "train": TRAINED_ON}
    images = np.fromiter(
        (
            (states.get(split, NEW), np.frombuffer(value, np.int8), zlib.crc32(name.rpartition("/")[0].encode()))
            for _, split, value, name in source.database.execute(query)
        ),
        dtype=[("state", "i1"), ("hash", "i1", HASH_LENGTH), ("directory", "u4")],
    )
    target = min(math.ceil(settings.holdout * len(images)), settings.max_holdout, len(images) - 1)
    directories = images["directory"].copy() if settings.group_by == "folder" else None
    held_out = select_holdout(target, images["state"], PerceptualHashIndex(images["hash"]), directories, keep_splits)
    selected = [
        row[:1] for row, is_held_out in zip(source.database.execute(query), held_out, strict=True) if is_held_out
    ]
    source.database.executemany("INSERT INTO held_out VALUES (?, 'val')", selected)
    return target, len(selected)
