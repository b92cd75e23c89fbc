"""The `shard` stage: a WebDataset tar with statistics for each split of a shard, and one index of all the tars."""

import hashlib
import json
import tarfile
from collections import Counter
from operator import itemgetter
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ..schemas import rows
from ..schemas.boxes import HUMAN, Boxes
from ..schemas.images.decoding import encode_portable_image
from ..schemas.io.atomic import atomic_write, write_json
from ..schemas.io.format_version import PUBLIC_FORMAT_VERSION
from ..schemas.io.local_paths import PublicNameMapper
from ..schemas.quadruples import build_grounding
from ..schemas.records import to_table
from ..schemas.run_layout import get_published_name
from ..schemas.settings import Settings
from ..schemas.writers.tars import add_member
from .job import Job

# Columns of a `shard` result that index.parquet leaves out.
INTERNAL_COLUMNS = ("status", "reason", "classes", "human_classes", "masked", "human_masked")


class ShardStep:
    name = rows.SHARD

    def __init__(self, settings: Settings) -> None:
        pass

    def run(self, job: Job) -> list[rows.ShardRow]:
        selected_rows = job.read_rows_by_id(rows.SELECT)
        captions = job.read_rows_by_id(rows.POSTPROCESS_CAPTIONS) if rows.POSTPROCESS_CAPTIONS in job.inputs else {}
        images = [image for image in job.read_rows(rows.INGEST) if image["id"] in selected_rows]
        images.sort(key=itemgetter("id"))  # ids are hashes, so this is a deterministic shuffle
        shard_rows = []
        for split in sorted({image["split"] for image in images}):
            stem = job.shard_name if split == "train" else f"{job.shard_name}.{split}"
            split_images = [image for image in images if image["split"] == split]
            shard_rows += write_tar(job, stem, split_images, selected_rows, captions)
        return sorted(shard_rows, key=itemgetter("id"))


def write_tar(
    job: Job,
    stem: str,
    images: list[rows.IngestRow],
    selected_rows: dict[str, rows.BoxesRow],
    captions: dict[str, rows.CleanedCaptionRow],
) -> list[rows.ShardRow]:
    """Write `STEM.tar` and `STEM.stats.json`, and return the samples' index entries."""
    path, shard_rows = job.output_directory / f"{stem}.tar", []
    class_counts, origin_counts, caption_counts = Counter(), Counter(), Counter()
    public_names = PublicNameMapper(job.image_root, job.source_paths)
    with atomic_write(path) as temporary_path, tarfile.open(temporary_path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for source_image, image_bytes in job.iterate_prefetched(images, lambda row: read_image_member(job, row)):
            image = source_image.copy()
            image["name"] = public_names.get_name(image["name"])
            key, boxes = image["id"], selected_rows[image["id"]]["boxes"]
            labels, caption_fields = boxes[boxes.confident], build_caption_fields(image, captions.get(key))
            image_offset, image_size = add_member(tar, f"{key}.{job.image_suffix}", image_bytes)
            record_offset, record_size = add_member(tar, f"{key}.json", encode_record(image, boxes, caption_fields))
            add_member(tar, f"{key}.txt", caption_fields["caption"].encode())
            row: rows.ShardRow = {
                "id": key,
                "tar": path.name,
                "name": image["name"],
                "width": image["width"],
                "height": image["height"],
                "split": image["split"],
                "image_offset": image_offset,
                "image_size": image_size,
                "record_offset": record_offset,
                "record_size": record_size,
                "annotated": bool(image["complete"] or len(image["boxes"])),
                "box_count": len(labels),
                "caption": caption_fields["caption"],
                # With these columns, training counts classes without reading every record.
                "classes": sorted(set(labels.name)),
                "human_classes": sorted(set(labels.name[labels.origin == HUMAN])),
                "masked": any(boxes.mask),
                "human_masked": any(boxes.mask[boxes.origin == HUMAN]),
            }
            shard_rows.append(row)
            caption_counts.update(count_caption_flags(caption_fields))
            class_counts.update(labels.name)
            origin_counts.update(labels.origin)
    with open(path, "rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    statistics = {
        "format": PUBLIC_FORMAT_VERSION,
        "split": images[0]["split"],
        "images": len(shard_rows),
        "bytes": path.stat().st_size,
        "sha256": checksum,
        "boxes": class_counts.total(),
        "images_without_boxes": sum(not row["box_count"] for row in shard_rows),
        "mean_caption_words": sum(len(row["caption"].split()) for row in shard_rows) / len(shard_rows),
        "captions": dict(sorted((+caption_counts).items())),
        "boxes_by_origin": dict(origin_counts.most_common()),
        "boxes_by_class": dict(class_counts.most_common()),
    }
    write_json(job.output_directory / f"{stem}.stats.json", statistics)
    return shard_rows


def read_image_member(job: Job, image: rows.IngestRow) -> bytes:
    return encode_portable_image(job.read_image_bytes(image), image["format"], image["is_upright_rgb"])[1]


def build_caption_fields(image: rows.IngestRow, caption_row: rows.CaptionRow | None) -> dict[str, Any]:
    """Return the `caption` and `caption_*` fields of a tar record. The default caption is the image's first text."""
    if not caption_row:
        return {"caption": next(iter(image["texts"]), ""), "caption_origin": "source"}
    metadata_keys = ("origin", "truncated", "attempts", "fault", "words_removed", "similarity")
    return {"caption": caption_row["caption"]} | {
        f"caption_{key}": value for key in metadata_keys if (value := caption_row.get(key)) not in (None, "")
    }


def count_caption_flags(fields: dict[str, Any]) -> dict[str, int]:
    return {
        f"from_{fields['caption_origin']}" if fields["caption"] else "missing": 1,
        "truncated": int(fields.get("caption_truncated", False)),
        "regenerated": int(fields.get("caption_attempts", 0) > 1),
        "cleaned": int(fields.get("caption_words_removed", 0) > 0),
    }


def encode_record(image: rows.IngestRow, boxes: Boxes, caption_fields: dict[str, Any]) -> bytes:
    labels = boxes[boxes.confident]
    return msgspec.json.encode(
        {
            "format": PUBLIC_FORMAT_VERSION,
            **{field: image[field] for field in ("id", "name", "width", "height", "split", "texts", "complete")},
            **caption_fields,
            "grounding": build_grounding(image, labels),
            "boxes": labels.to_records(msgspec.Raw),
            "candidates": boxes[~boxes.confident].to_records(msgspec.Raw),
        }
    )


class IndexStep:
    name = rows.INDEX

    def __init__(self, settings: Settings) -> None:
        pass

    def run(self, job: Job) -> list[rows.ResultRow]:
        tables = (build_index_table(table) for table in map(pq.read_table, job.inputs[rows.SHARD]) if len(table))
        first_table = next(tables, to_table([]))
        schema = first_table.schema.with_metadata({"lexidet": json.dumps({"format": PUBLIC_FORMAT_VERSION})})
        with (
            atomic_write(job.output_directory / "index.parquet") as temporary_path,
            pq.ParquetWriter(temporary_path, schema) as writer,
        ):
            writer.write_table(first_table)
            for table in tables:
                writer.write_table(table)
        write_json(job.output_directory / "classes.json", job.classes)
        return []


def build_index_table(shard_result: pa.Table) -> pa.Table:
    """Return a shard's rows of index.parquet, whose `tar` is a path relative to the published data set."""
    table = shard_result.select([name for name in shard_result.column_names if name not in INTERNAL_COLUMNS])
    tar_paths = pa.array([get_published_name(name) for name in table["tar"].to_pylist()])
    return table.set_column(table.column_names.index("tar"), "tar", tar_paths)
