"""The shard plan. An image keeps its shard and split, even through an edit or absence; new images make new shards."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from ...schemas.corrections import Correction
from ...schemas.errors import LexidetError
from ...schemas.io.atomic import atomic_write
from ...schemas.io.disk_dict import create_scratch_database
from ...schemas.io.fingerprints import compute_fingerprint
from ...schemas.io.text import read_lines
from ...schemas.records import Row, read_rows, write_rows
from ...schemas.samples import Sample, Source
from ..storage.run_store import RunStore
from .content_ids import identify_files
from .plan import ShardInfo, SourceOrigin

EXCLUDED_SPLIT = "excluded"  # the split of a near copy of one of the source's own validation or test images
PATH_COLUMNS = ("name", "copies", "member")
DATABASE_SCHEMA = """
CREATE TABLE files (
    id TEXT, in_tar INT, name TEXT, unreadable TEXT, split TEXT, perceptual_hash BLOB, PRIMARY KEY (id, in_tar, name)
) WITHOUT ROWID;
CREATE TABLE past (id TEXT PRIMARY KEY, shard TEXT, split TEXT) WITHOUT ROWID; -- every image that the run has had
CREATE TABLE absent (name TEXT PRIMARY KEY, id TEXT, is_planned INT) WITHOUT ROWID; -- those that no file holds now
CREATE TABLE inherited (id TEXT PRIMARY KEY, split TEXT) WITHOUT ROWID; -- of the runs whose detectors this one uses
CREATE TABLE held_out (id TEXT PRIMARY KEY, split TEXT) WITHOUT ROWID;
CREATE TABLE assignments (shard TEXT, id TEXT, PRIMARY KEY (shard, id)) WITHOUT ROWID;
"""


class SourceListing:
    """A source's distinct images, in temporary tables. Exact copies pool their annotations under the first name."""

    def __init__(
        self, store: RunStore, origin: SourceOrigin, source: Source, shards: list[ShardInfo], with_hashes: bool
    ) -> None:
        self.store, self.source = store, source
        self.origin: SourceOrigin = origin
        self.previous_shards = {shard.name: shard for shard in shards if shard.origin == origin}
        self.database = create_scratch_database(DATABASE_SCHEMA)
        self.database.executemany(
            "INSERT INTO files VALUES (?, ?, ?, ?, ?, ?)",
            (
                (
                    identity.id,
                    bool(sample.member),
                    sample.name,
                    identity.unreadable,
                    sample.split,
                    identity.perceptual_hash,
                )
                for sample, identity in identify_files(store, source, with_hashes)
            ),
        )
        self.lost_annotation_names: list[str] = []  # filled by `make_shards`
        self.edited_ids: dict[str, str] = {}  # from an edited file's former id to its current one
        self.missing_names: list[str] = []  # of the previous plan's images that no file holds or replaces
        self._load_history()
        self.crash_reasons = store.read_crash_reasons()
        self.database.executemany("UPDATE files SET unreadable = ?2 WHERE id = ?1", self.crash_reasons.items())

    def _load_history(self) -> None:
        previous_assignments = read_assignments(self.store, self.origin, list(self.previous_shards.values()))
        self.database.executemany("INSERT INTO past VALUES (?, ?, ?)", previous_assignments)
        query = "SELECT shard, id FROM past WHERE id NOT IN (SELECT id FROM files) ORDER BY shard"
        for shard, rows in groupby(self.database.execute(query), itemgetter(0)):
            if (path := self.store.get_listing_path(self.previous_shards[shard])).exists():
                absent = read_rows(path, ["id", "name", "unreadable"], ids={image_id for _, image_id in rows})
                self.database.executemany(
                    "INSERT OR IGNORE INTO absent VALUES (:name, :id, 1)",
                    (row for row in absent if not row["unreadable"]),
                )
        retired = read_retired_images(self.store, self.origin)
        self.database.executemany("INSERT OR IGNORE INTO past VALUES (:id, :shard, :split)", retired)
        self.database.executemany(
            "INSERT OR IGNORE INTO absent SELECT :name, :id, 0 WHERE :name != '' AND :id NOT IN (SELECT id FROM files)",
            retired,
        )
        replaced_clause = "FROM files JOIN absent USING (name) WHERE unreadable = ''"
        self.edited_ids = dict(self.database.execute(f"SELECT absent.id, files.id {replaced_clause}"))
        self.database.executemany(
            "INSERT OR IGNORE INTO past SELECT ?2, shard, split FROM past WHERE id = ?1", self.edited_ids.items()
        )
        missing = self.database.execute(
            f"SELECT name FROM absent WHERE is_planned EXCEPT SELECT name {replaced_clause}"
        )
        self.missing_names = [name for (name,) in missing]

    def inherit_splits(self, earlier_run: RunStore) -> None:
        """Learn which images another run trained on, and which it held out. Training in any run takes precedence."""
        shards = [shard for shard in earlier_run.load_plan().shards if shard.origin == "source"]
        retired = map(itemgetter("id", "shard", "split"), read_retired_images(earlier_run, "source"))
        for rows in (read_assignments(earlier_run, "source", shards), retired):
            self.database.executemany(
                "INSERT INTO inherited VALUES (?, ?) ON CONFLICT DO UPDATE SET split = 'train' "
                "WHERE excluded.split = 'train'",
                ((image_id, split) for image_id, _, split in rows),
            )

    def count_images(self, condition: str) -> int:
        return self.database.execute(f"SELECT count(DISTINCT id) FROM files WHERE {condition}").fetchone()[0]

    def require_readable_images(self, path: Path) -> None:
        if not self.count_images("unreadable = ''"):
            name, reason = self.database.execute("SELECT name, unreadable FROM files ORDER BY name").fetchone()
            raise LexidetError(f"{path} holds no readable image ({name}: {reason})")

    def has_training_images(self) -> bool:
        return self.count_images("unreadable = '' AND id NOT IN (SELECT id FROM held_out)") > 0

    def is_mostly_replaced(self) -> bool:
        """Whether more than half of the previous plan's images are gone or edited."""
        (absent_count,) = self.database.execute("SELECT count(*) FROM absent WHERE is_planned").fetchone()
        return 2 * absent_count > sum(shard.image_count for shard in self.previous_shards.values())

    def make_shards(
        self, resolve_name: Callable[[str], str], corrections: Mapping[str, Correction], shard_size: int | None
    ) -> list[ShardInfo]:
        self._assign_shards(shard_size)
        files = self.database.execute(
            "SELECT shard, id, name, unreadable, coalesce(held_out.split, 'train') "
            "FROM assignments CROSS JOIN files USING (id) LEFT JOIN held_out USING (id) "
            "ORDER BY shard, id, in_tar, name"
        )
        shards, stored_names = [], self.store.list_result_names("listing")
        for name, members in groupby(files, itemgetter(0)):
            copies = (list(group) for _, group in groupby(members, itemgetter(1)))
            rows = [self._make_row(group, resolve_name, corrections) for group in copies]
            shards.append(shard := self._describe_shard(name, rows))
            if (
                previous := self.previous_shards.get(name)
            ) and previous.annotation_fingerprint != shard.annotation_fingerprint:
                self.lost_annotation_names += self._list_lost_annotations(previous, rows)
            if not self.store.dry_run and shard.listing_file_name not in stored_names:
                write_rows(self.store.get_listing_path(shard), rows)
        return shards

    def _describe_shard(self, name: str, rows: list[Row]) -> ShardInfo:
        excluded_ids = [row["id"] for row in rows if row["id"] in self.crash_reasons or row["split"] == EXCLUDED_SPLIT]
        with_paths, without_paths = _hash_rows(rows)
        previous = self.previous_shards.get(name)
        is_unchanged = previous and (
            previous.content_fingerprint == without_paths or previous.listing_fingerprint == with_paths
        )
        return ShardInfo(
            name=name,
            origin=self.origin,
            image_count=len(rows),
            val_image_count=sum(row["split"] == "val" for row in rows),
            test_image_count=sum(row["split"] == "test" for row in rows),
            annotated_image_count=sum(
                row["split"] == "train" and bool(row["complete"] or "correction" in row) for row in rows
            ),
            pixel_fingerprint=compute_fingerprint([row["id"] for row in rows], *excluded_ids),
            annotation_fingerprint=previous.annotation_fingerprint if previous and is_unchanged else without_paths,
            listing_fingerprint=with_paths,
            content_fingerprint=without_paths,
        )

    def _list_lost_annotations(self, previous: ShardInfo, rows: list[Row]) -> list[str]:
        """Name the images that had boxes or texts and now have none, as when an annotation file is missing."""
        if not (path := self.store.get_listing_path(previous)).exists():
            return []
        previous_rows = {row["id"]: row for row in read_rows(path, ["id", "boxes", "texts"])}
        return [
            row["name"]
            for row in rows
            if (previous_row := previous_rows.get(row["id"]))
            and (
                (previous_row["boxes"] and not (row["boxes"] or row["complete"]))
                or (previous_row["texts"] and not row["texts"])
            )
        ]

    def _assign_shards(self, shard_size: int | None) -> None:
        prefix = "val" if self.origin == "val" else ""
        used_names = [
            *self.previous_shards,
            *(name for (name,) in self.database.execute("SELECT DISTINCT shard FROM past")),
        ]
        first_index = max((int(name.removeprefix(prefix)) + 1 for name in used_names), default=0)
        size = shard_size or min(max(math.ceil(self.count_images("1") / 16), 4), 512)
        self.database.execute("INSERT INTO assignments SELECT DISTINCT shard, id FROM past JOIN files USING (id)")
        # Ids are hashes, so every shard is a fair sample.
        is_new = "id NOT IN (SELECT id FROM past)"
        new_ids = self.database.execute(f"SELECT DISTINCT id FROM files WHERE {is_new} ORDER BY id")
        image_count = self.count_images(is_new)
        shard_count = math.ceil(image_count / size)  # filled evenly, so that no tar is a small remainder
        self.database.executemany(
            "INSERT INTO assignments VALUES (?, ?)",
            (
                (f"{prefix}{first_index + index * shard_count // image_count:05d}", image_id)
                for index, (image_id,) in enumerate(new_ids)
            ),
        )

    def _make_row(
        self, copies: list[tuple], resolve_name: Callable[[str], str], corrections: Mapping[str, Correction]
    ) -> Row:
        _, image_id, _, unreadable, split = copies[0]
        sample = reduce(
            Sample.merge_with, (self.source.samples[copy[2]].rename_classes(resolve_name) for copy in copies)
        )
        optional_columns = {
            "phrases": list(sample.phrases),
            "member": sample.member,
            "frequencies": list(map(list, sample.frequencies)),
            "correction": image_id in corrections and corrections[image_id].to_column(resolve_name),
            "excluded": split == EXCLUDED_SPLIT and "near copy of a validation or test image",
        }
        return {
            "id": image_id,
            "name": sample.name,
            "copies": [copy[2] for copy in copies[1:]],
            "unreadable": unreadable,
            "split": split,
            "size": sample.size,
            "has_normalized_boxes": sample.is_normalized,
            "texts": sample.texts,
            "complete": list(sample.complete),
            "boxes": sample.boxes,
            # Omitted when empty, which keeps the fingerprints of stored runs.
            **{column: value for column, value in optional_columns.items() if value},
        }

    def save_history(self, shards: list[ShardInfo]) -> None:
        """Record the shard and split of every image that has left the plan, and cache those of the rest."""
        cursor = self.database.execute(
            "SELECT id, shard, split, coalesce(min(name), '') FROM past LEFT JOIN absent USING (id) "
            "WHERE id NOT IN (SELECT id FROM files) GROUP BY id ORDER BY id"
        )
        retired: list[Row] = [dict(zip(("id", "shard", "split", "name"), row, strict=True)) for row in cursor]
        if retired != read_retired_images(self.store, self.origin):
            write_rows(_get_retired_path(self.store, self.origin), retired)
        if (path := _get_assignments_path(self.store, self.origin, shards)).exists():
            return
        rows = self.database.execute(
            "SELECT id, shard, coalesce(split, 'train') FROM assignments LEFT JOIN held_out USING (id)"
        )
        with atomic_write(path) as temporary_path, open(temporary_path, "w") as file:
            file.writelines("\t".join(row) + "\n" for row in rows)
        self.store.remove_paths(
            [other_path for other_path in path.parent.glob(f"{self.origin}-*") if other_path != path]
        )


def _get_assignments_path(store: RunStore, origin: SourceOrigin, shards: list[ShardInfo]) -> Path:
    return (
        store.cache_directory
        / "places"
        / f"{origin}-{compute_fingerprint([(shard.name, shard.annotation_fingerprint) for shard in shards])}.tsv"
    )


def _get_retired_path(store: RunStore, origin: SourceOrigin) -> Path:
    return store.get_step_directory("listing") / f"retired-{origin}.parquet"


def read_retired_images(store: RunStore, origin: SourceOrigin) -> list[Row]:
    return read_rows(path) if (path := _get_retired_path(store, origin)).exists() else []


def read_assignments(store: RunStore, origin: SourceOrigin, shards: list[ShardInfo]) -> Iterator[Sequence[str]]:
    """Yield each planned image's id, shard and split: from one cached file if it is whole, else from the listings."""
    path, image_count = _get_assignments_path(store, origin, shards), sum(shard.image_count for shard in shards)
    if path.exists() and sum(line.endswith("\n") for line in read_lines(path)) == image_count:
        yield from map(str.split, read_lines(path))
        return
    for shard in shards:
        if store.get_listing_path(shard).exists():
            rows = read_rows(store.get_listing_path(shard), ["id", "split"])
            yield from ((row["id"], shard.name, row["split"]) for row in rows)


def _hash_rows(rows: Iterable[Row]) -> tuple[str, str]:
    """Fingerprint a listing with its `PATH_COLUMNS`, and without them."""
    with_paths, without_paths = hashlib.sha256(), hashlib.sha256()
    for row in rows:
        boxes = row["boxes"]
        arrays = boxes.xyxy.tobytes() + boxes.crowd.tobytes() + boxes.area.tobytes() + "".join(boxes.mask).encode()
        for digest, omitted in ((with_paths, ("boxes",)), (without_paths, ("boxes", *PATH_COLUMNS))):
            values = [*(value for column, value in row.items() if column not in omitted), list(boxes.name)]
            digest.update(repr(values).encode() + arrays)
    return with_paths.hexdigest()[:16], without_paths.hexdigest()[:16]
