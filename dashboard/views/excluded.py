"""The page of the images that one stage dropped or failed on."""

from ..data.watcher import Snapshot
from .common import PagedQuery, TemplateContext

PAGE_SIZE = 24
EXCLUSIONS_SQL = "FROM exclusions WHERE stage = ? AND coalesce(status = ?, true) AND coalesce(category = ?, true)"


class ExcludedQuery(PagedQuery):
    stage: str
    status: str | None = None
    category: str | None = None


def build_context(snapshot: Snapshot, query: ExcludedQuery) -> TemplateContext:
    parameters = query.stage, query.status, query.category
    page_sql = f"{EXCLUSIONS_SQL} ORDER BY shard, file_name LIMIT {PAGE_SIZE} OFFSET ?"
    return {
        "row_count": snapshot.index.query_value(f"SELECT count(*) {EXCLUSIONS_SQL}", *parameters),
        "images": snapshot.index.query_rows(page_sql, *parameters, query.get_offset(PAGE_SIZE)),
        "page_size": PAGE_SIZE,
    }
