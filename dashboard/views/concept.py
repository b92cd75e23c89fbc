"""The page of one concept: its definition, and galleries of its crops."""

from typing import Literal

from ...schemas.errors import LexidetError
from ..data.watcher import Snapshot
from .common import PagedQuery, TemplateContext
from .concepts import query_concept_totals

PAGE_SIZE = 30
GALLERY_QUERIES = {  # the table, the WHERE condition and the ORDER BY expression
    "highest_score": ("labels", "origin != 'human'", "score DESC"),
    "lowest_score": ("labels", "origin != 'human'", "score"),
    "below_threshold": ("candidates", "true", "score DESC"),
    "human": ("labels", "origin = 'human'", "image_index"),
}


class ConceptQuery(PagedQuery):
    name: str
    gallery: Literal["highest_score", "lowest_score", "below_threshold", "human"] | None = None


def build_context(snapshot: Snapshot, query: ConceptQuery) -> TemplateContext:
    if not (totals := query_concept_totals(snapshot).get(query.name)):
        raise LexidetError(f"This run has no concept called {query.name}")
    human_count, model_count = totals["human_count"], totals["label_count"] - totals["human_count"]
    gallery = query.gallery or ("highest_score" if model_count else "human" if human_count else "below_threshold")
    table_name, condition, order = GALLERY_QUERIES[gallery]
    boxes = snapshot.index.query_rows(
        f"FROM {table_name} WHERE name = ? AND {condition} "
        f"ORDER BY {order}, image_index, x1 LIMIT {PAGE_SIZE} OFFSET ?",
        query.name,
        query.get_offset(PAGE_SIZE),
    )
    image_rows = snapshot.index.query_image_rows("images", [box["image_index"] for box in boxes])
    images = {row["image_index"]: row for row in image_rows}
    return {
        **totals,
        "gallery": gallery,
        "gallery_sizes": {
            "highest_score": model_count,
            "lowest_score": model_count,
            "below_threshold": totals["candidate_count"],
            "human": human_count,
        },
        "boxes": [images[box["image_index"]] | box for box in boxes],
        "page_size": PAGE_SIZE,
    }
