"""The flat tables that the pages query, built from a batch of shards at a time.

An `image_index` is the shard's index in the plan, shifted by `SHARD_INDEX_SHIFT` bits, plus the image's index in the
shard. Box coordinates are fractions of the image's size.
"""

import re
from collections.abc import Sequence
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from ...pipeline.outputs.review_selection import MIN_CANDIDATE_SCORE, compute_uncertainty
from ...schemas import rows
from ...schemas.boxes import Boxes
from ...schemas.records import KEPT, read_job_statistics, read_rows
from .results import RunResults

TableRow = dict[str, Any]

SHARD_INDEX_SHIFT = 32
XYXY_COLUMNS = ("x1", "y1", "x2", "y2")
THUMBNAIL_COLUMNS = {
    "shard": pa.string(),
    "id": pa.string(),
    "file_name": pa.string(),
    "width": pa.int32(),
    "height": pa.int32(),
}
IMAGE_SCHEMA = pa.schema(
    {
        "image_index": pa.int64(),
        **THUMBNAIL_COLUMNS,
        "split": pa.string(),
        "label_count": pa.int32(),
        "word_count": pa.int32(),
        "uncertainty": pa.float32(),
    }
)
EXCLUSION_SCHEMA = pa.schema(
    {"stage": pa.string(), **THUMBNAIL_COLUMNS, "status": pa.string(), "category": pa.string(), "reason": pa.string()}
)
# The part of a reason that is specific to one image. The remainder is its `category`.
REASON_DETAIL_PATTERN = re.compile(r"(?<=^exact copy) of .*| \([^()]*\)$", re.DOTALL)
AGGREGATE_QUERIES = {
    "shards": f"""
        SELECT * FROM (
            SELECT image_index >> {SHARD_INDEX_SHIFT} AS shard_index, any_value(shard) AS shard,
                count(*) AS image_count, avg(label_count) AS mean_box_count,
                avg((label_count = 0)::INT) AS empty_fraction, avg(word_count) AS mean_word_count
            FROM images GROUP BY 1
        ) LEFT JOIN (
            SELECT image_index >> {SHARD_INDEX_SHIFT} AS shard_index, avg(size) AS mean_box_size,
                pow(2, entropy(name)) AS concept_balance, avg(score) FILTER (origin != 'human') AS mean_score
            FROM labels GROUP BY 1
        ) USING (shard_index)""",
    "concepts": """
        SELECT name, count(*) FILTER (confident) AS label_count, count(*) FILTER (origin = 'human') AS human_count,
            count(DISTINCT image_index) FILTER (confident) AS image_count,
            count(*) FILTER (NOT confident) AS candidate_count,
            sum(score) FILTER (confident AND origin != 'human') AS score_sum
        FROM (FROM labels UNION ALL FROM candidates) GROUP BY name""",
}


def build_box_columns(boxes: Boxes, image_sizes: np.ndarray) -> dict[str, pa.Array]:
    """Return the columns of a box table. `image_sizes` is (N, 2) or (2,): the width and height of each box's image."""
    xyxy = (boxes.xyxy / np.tile(image_sizes, 2)).astype(np.float32)
    return {
        "name": pa.array(boxes.name, pa.string()),
        "origin": pa.array(boxes.origin, pa.string()),
        "confident": pa.array(boxes.confident, pa.bool_()),
        "score": pa.array(boxes.score, pa.float64()),
        "size": pa.array(np.sqrt((xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1).clip(0)), pa.float32()),
        **{name: pa.array(values, pa.float32()) for name, values in zip(XYXY_COLUMNS, xyxy.T, strict=True)},
    }


def build_label_tables(results: RunResults, shard_indices: Sequence[int]) -> dict[str, pa.Table]:
    """Return these source shards' `images`, `labels` and `candidates`, and the aggregates by shard and by concept."""
    image_rows, box_tables = [], [_build_box_table([])]
    for shard_index in shard_indices:
        shard = results.source_shards[shard_index]
        images = [image for image in results.read_labeled_images(shard) if not image["drop_reason"]]
        for image_index, image in enumerate(images, shard_index << SHARD_INDEX_SHIFT):
            image |= {
                "image_index": image_index,
                "label_count": int(image["boxes"].confident.sum()),
                "word_count": len(image["caption"].split()),
                "uncertainty": compute_uncertainty(image["boxes"]),
            }
        image_rows += [{column: image[column] for column in IMAGE_SCHEMA.names} for image in images]
        box_tables.append(_build_box_table(images))
    box_table = pa.concat_tables(box_tables).combine_chunks()
    is_confident = box_table["confident"].to_numpy()
    tables = {
        "images": pa.Table.from_pylist(image_rows, IMAGE_SCHEMA),
        "labels": box_table.filter(is_confident),
        "candidates": box_table.filter(~is_confident),
    }
    with duckdb.connect() as connection:
        for name, table in tables.items():
            connection.register(name, table)
        return tables | {name: connection.sql(sql).to_arrow_table() for name, sql in AGGREGATE_QUERIES.items()}


def _build_box_table(images: list[TableRow]) -> pa.Table:
    """Return the labels of `images`, and their candidates that score at least `MIN_CANDIDATE_SCORE`."""
    boxes = Boxes.concatenate([image["boxes"] for image in images])
    keep_mask = boxes.confident | (boxes.score >= MIN_CANDIDATE_SCORE)
    image_fields = np.array([(image["image_index"], image["width"], image["height"]) for image in images], np.int64)
    image_fields = image_fields.reshape(-1, 3).repeat([len(image["boxes"]) for image in images], axis=0)[keep_mask]
    return pa.table({"image_index": image_fields[:, 0], **build_box_columns(boxes[keep_mask], image_fields[:, 1:])})


def build_exclusion_table(results: RunResults, shards: Sequence[str]) -> dict[str, pa.Table]:
    """Return `exclusions`: every image of `shards` that a step dropped or failed on."""
    exclusions = []
    for shard in shards:
        for step_name, paths in results.current_paths.items():
            if shard not in paths or not ((counts := read_job_statistics(paths[shard])).dropped or counts.failed):
                continue
            columns = None if step_name == rows.INGEST else ["id", "status", "reason"]
            excluded_rows = [row for row in read_rows(paths[shard], columns) if row["status"] != KEPT]
            images = results.read_kept_rows(rows.INGEST, shard, {row["id"] for row in excluded_rows})
            for row in excluded_rows:
                image = images.get(row["id"], {})
                exclusions.append(
                    {
                        **image,
                        **{column: row[column] for column in ("id", "status", "reason")},
                        "stage": results.job_graph.steps[step_name].stage,
                        "shard": shard,
                        "file_name": row.get("name") or image.get("name"),
                        "category": REASON_DETAIL_PATTERN.sub("", row["reason"]),
                    }
                )
    return {"exclusions": pa.Table.from_pylist(exclusions, EXCLUSION_SCHEMA)}
