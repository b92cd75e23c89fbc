"""The Concepts page: the distribution of boxes over concepts, and each concept's counts."""

import numpy as np

from ..data.tables import TableRow
from ..data.watcher import Snapshot
from ..template_filters import build_url
from .common import ChartBar, PagedQuery, TemplateContext

PAGE_SIZE, MAX_CHART_BARS = 100, 160
TOTALS_SQL = """
    SELECT name, sum(label_count) AS label_count, sum(human_count) AS human_count, sum(image_count) AS image_count,
        sum(candidate_count) AS candidate_count,
        sum(score_sum) / nullif(sum(label_count - human_count), 0) AS mean_score
    FROM concepts GROUP BY name"""
EMPTY_TOTALS = {"label_count": 0, "human_count": 0, "image_count": 0, "candidate_count": 0, "mean_score": None}


class ConceptsQuery(PagedQuery):
    search: str = ""
    undetected: bool = False  # list only the concepts with no label


def query_concept_totals(snapshot: Snapshot) -> dict[str, TableRow]:
    """Return each concept's counts and `Concept`, by name."""
    totals = {row["name"]: row for row in snapshot.index.query_rows(TOTALS_SQL)}
    return {
        name: {**totals.get(name, EMPTY_TOTALS), "name": name, "concept": concept}
        for name, concept in snapshot.results.concepts.items()
    }


def build_context(snapshot: Snapshot, query: ConceptsQuery) -> TemplateContext:
    rows = sorted(query_concept_totals(snapshot).values(), key=lambda row: -row["label_count"])
    bar_indices = np.unique(np.linspace(0, len(rows) - 1, min(len(rows), MAX_CHART_BARS)).round().astype(int))
    undetected_rows = [row for row in rows if not row["label_count"]]
    matching_rows = [
        row
        for row in (undetected_rows if query.undetected else rows)
        if query.search.casefold() in row["name"].casefold()
    ]
    return {
        "frequency_bars": [
            ChartBar(row["name"], row["label_count"], build_url("/concept", name=row["name"]), not row["label_count"])
            for row in map(rows.__getitem__, bar_indices)
        ],
        "concept_count": len(rows),
        "undetected_rows": undetected_rows,
        "rows": query.slice_page(matching_rows, PAGE_SIZE),
        "row_count": len(matching_rows),
        "page_size": PAGE_SIZE,
    }
