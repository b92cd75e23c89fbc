"""The Samples page: a gallery of the images that match a filter."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ...schemas.errors import LexidetError
from ..data.results import RunResults
from ..data.tables import SHARD_INDEX_SHIFT
from ..data.watcher import Snapshot
from .common import PagedQuery, TemplateContext

PAGE_SIZE = 24
MAX_BOXES_PER_THUMBNAIL = 100
SORT_EXPRESSIONS = {
    "shuffled": "image_index",
    "uncertainty": "uncertainty DESC, image_index",
    "boxes": "label_count DESC, image_index",
    "words": "word_count DESC, image_index",
}
# The SQL condition of each query parameter. An image matches if one of its boxes satisfies all the box conditions.
BOX_CONDITIONS = {
    "concept": "name = ?",
    "origin": "? IN (origin, if(origin = 'human', '', 'model'))",
    "min_score": "score >= ?",
    "max_score": "score < ?",
    "min_size": "size >= ?",
    "max_size": "size < ?",
}
IMAGE_CONDITIONS = {
    "split": "split = ?",
    "file": "contains(lower(file_name), lower(?))",
    "min_boxes": "label_count >= ?",
    "max_boxes": "label_count <= ?",
    "min_words": "word_count >= ?",
    "max_words": "word_count <= ?",
}
OptionalFraction = Annotated[float, Field(ge=0, le=1)] | None
OptionalCount = Annotated[int, Field(ge=0, lt=2**31)] | None


class SamplesQuery(PagedQuery):
    boxes: Literal["labels", "candidates"] = "labels"
    sort: Literal["shuffled", "uncertainty", "boxes", "words"] = "shuffled"
    concept: str | None = None
    origin: str | None = None
    min_score: OptionalFraction = None
    max_score: OptionalFraction = None
    min_size: OptionalFraction = None
    max_size: OptionalFraction = None
    split: Literal["train", "val", "test"] | None = None
    file: str | None = None
    min_boxes: OptionalCount = None
    max_boxes: OptionalCount = None
    min_words: OptionalCount = None
    max_words: OptionalCount = None
    shard: str | None = None
    last_shard: str | None = None

    def build_condition(self, conditions: dict[str, str]) -> tuple[str, list[Any]]:
        """Return the conjunction of those `conditions` whose field is set, and its SQL parameters."""
        values = {name: value for name in conditions if (value := getattr(self, name)) is not None}
        return " AND ".join(["true", *map(conditions.__getitem__, values)]), list(values.values())


def build_shard_condition(results: RunResults, first_shard: str | None, last_shard: str | None = None) -> str:
    """Return the SQL condition for the images of one shard, of an inclusive range of shards, or of all."""
    if not first_shard:
        return "true"
    shards = first_shard, last_shard or first_shard
    if unknown_shards := set(shards) - set(results.source_shards):
        raise LexidetError(f"The source has no shard {unknown_shards.pop()}")
    first_index, last_index = map(results.source_shards.index, shards)
    return (
        f"image_index >= {first_index << SHARD_INDEX_SHIFT} AND image_index < {(last_index + 1) << SHARD_INDEX_SHIFT}"
    )


def build_context(snapshot: Snapshot, query: SamplesQuery) -> TemplateContext:
    index, shard_condition = snapshot.index, build_shard_condition(snapshot.results, query.shard, query.last_shard)
    box_condition, box_parameters = query.build_condition(BOX_CONDITIONS)
    image_condition, image_parameters = query.build_condition(IMAGE_CONDITIONS)
    if box_parameters or query.boxes == "candidates":
        subquery = f"SELECT DISTINCT image_index FROM {query.boxes} WHERE {shard_condition} AND {box_condition}"
        image_condition += f" AND image_index IN ({subquery})"
    page_rows = index.query_rows(
        f"SELECT image_index, count(*) OVER () AS row_count FROM images WHERE {shard_condition} AND {image_condition} "
        f"ORDER BY {SORT_EXPRESSIONS[query.sort]} LIMIT {PAGE_SIZE} OFFSET ?",
        *image_parameters,
        *box_parameters,
        query.get_offset(PAGE_SIZE),
    )
    image_indices = [row["image_index"] for row in page_rows]
    images = {row["image_index"]: row | {"boxes": []} for row in index.query_image_rows("images", image_indices)}
    boxes = index.query_image_rows(query.boxes, image_indices, box_condition, *box_parameters)
    for box in sorted(boxes, key=lambda box: -box["score"]):
        if len(image_boxes := images[box["image_index"]]["boxes"]) < MAX_BOXES_PER_THUMBNAIL:
            image_boxes.append(box)
    return {
        "images": [images[image_index] for image_index in image_indices],
        "row_count": page_rows[0]["row_count"] if page_rows else 0,
        "page_size": PAGE_SIZE,
    }
