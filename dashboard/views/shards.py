"""The Shards page: each shard's statistics with outliers flagged, and histograms of the images and boxes."""

import math
from collections.abc import Callable
from itertools import batched
from typing import Any, Literal

import numpy as np

from ...schemas import rows
from ..data.results import RunResults
from ..data.tables import TableRow
from ..data.watcher import Snapshot
from ..template_filters import build_url
from .common import ChartBar, PagedQuery, TemplateContext
from .samples import build_shard_condition

PAGE_SIZE, MAX_CHART_BARS, BIN_COUNT = 50, 48, 20
MIN_SHARDS_FOR_OUTLIERS = 8
OUTLIER_DEVIATIONS = 5
MAD_TO_STANDARD_DEVIATION = 1.4826  # for a normal distribution
# Lower bounds on the standard deviation. Among nearly equal shards, any difference would otherwise be an outlier.
MIN_RELATIVE_DEVIATION, MIN_DEVIATION = 0.03, 0.02
STATISTIC_TITLES = {
    "image_count": "Images",
    "tar_bytes": "Bytes",
    "mean_box_count": "Boxes per image",
    "empty_fraction": "No box",
    "mean_box_size": "Box size",
    "mean_score": "Score",
    "concept_balance": "Concept balance",
    "mean_word_count": "Caption words",
}

# From a bin's index, and whether it is the last, to its label and the Samples parameters that select it.
BinDescriber = Callable[[int, bool], tuple[str, dict[str, Any]]]


class ShardsQuery(PagedQuery):
    shard: str | None = None  # restricts the histograms to this shard
    sort: Literal[
        "flags", "shard", "image_count", "tar_bytes", "mean_box_count", "empty_fraction", "mean_box_size", "mean_score",
        "concept_balance", "mean_word_count",
    ] = "flags"  # fmt: skip
    ascending: bool = False


def detect_outliers(values: np.ndarray) -> np.ndarray:
    """Return (N,) -1 for each value far below the median, 1 far above it, and otherwise 0, also for NaN."""
    known_values = values[~np.isnan(values)]
    if len(known_values) < MIN_SHARDS_FOR_OUTLIERS:
        return np.zeros(len(values), dtype=int)
    median = np.median(known_values)
    deviation = MAD_TO_STANDARD_DEVIATION * np.median(np.abs(known_values - median))
    margin = OUTLIER_DEVIATIONS * max(deviation, MIN_RELATIVE_DEVIATION * abs(median), MIN_DEVIATION)
    return (values > median + margin).astype(int) - (values < median - margin)


def _get_tar_bytes(results: RunResults, shard: str) -> int | None:
    result_path = results.get_path(rows.SHARD, shard)
    tar_path = result_path and result_path.with_suffix("") / f"{shard}.tar"
    return tar_path.stat().st_size if tar_path and tar_path.exists() else None


def build_context(snapshot: Snapshot, query: ShardsQuery) -> TemplateContext:
    shard_rows = snapshot.index.query_rows("FROM shards ORDER BY shard_index")
    for row in shard_rows:
        row |= {"tar_bytes": _get_tar_bytes(snapshot.results, row["shard"]), "flags": {}}
    for statistic in STATISTIC_TITLES:
        signs = detect_outliers(np.array([row[statistic] for row in shard_rows], dtype=float))
        for row, sign in zip(shard_rows, signs, strict=True):
            row["flags"] |= {statistic: "high" if sign > 0 else "low"} if sign else {}

    def get_sort_key(row: TableRow) -> Any:
        return len(row["flags"]) if query.sort == "flags" else -1 if row[query.sort] is None else row[query.sort]

    return {
        "rows": query.slice_page(sorted(shard_rows, key=get_sort_key, reverse=not query.ascending), PAGE_SIZE),
        "row_count": len(shard_rows),
        "flagged_count": sum(bool(row["flags"]) for row in shard_rows),
        "statistic_titles": STATISTIC_TITLES,
        "page_size": PAGE_SIZE,
        "bars": {
            **{statistic: _build_shard_bars(shard_rows, statistic) for statistic in ("image_count", "tar_bytes")},
            **_build_histograms(snapshot, query.shard),
        },
    }


def _build_shard_bars(shard_rows: list[TableRow], statistic: str) -> list[ChartBar]:
    """Return one bar per shard, or per group of consecutive shards, with the group's mean."""
    bars, group_size = [], max(math.ceil(len(shard_rows) / MAX_CHART_BARS), 1)
    for group in batched(shard_rows, group_size, strict=False):
        first_shard, last_shard = group[0]["shard"], group[-1]["shard"]
        bars.append(
            ChartBar(
                first_shard if len(group) == 1 else f"{first_shard}–{last_shard}",
                float(np.mean([row[statistic] or 0 for row in group])),
                build_url("/samples", shard=first_shard, last_shard=None if len(group) == 1 else last_shard),
                any(statistic in row["flags"] for row in group),
            )
        )
    return bars


def _build_histograms(snapshot: Snapshot, shard: str | None) -> dict[str, list[ChartBar]]:
    index, shard_condition = snapshot.index, build_shard_condition(snapshot.results, shard)

    def build_histogram(
        table_name: str, bin_expression: str, describe_bin: BinDescriber, condition: str = "true"
    ) -> list[ChartBar]:
        bin_rows = index.query_rows(
            f"SELECT least(floor({bin_expression}), {BIN_COUNT - 1})::INT AS bin_index, count(*) AS row_count "
            f"FROM {table_name} WHERE {shard_condition} AND {condition} GROUP BY 1"
        )
        counts = {row["bin_index"]: row["row_count"] for row in bin_rows}
        bins = (describe_bin(bin_index, bin_index == BIN_COUNT - 1) for bin_index in range(BIN_COUNT if counts else 0))
        return [
            ChartBar(label, counts.get(bin_index, 0), build_url("/samples", parameters, shard=shard))
            for bin_index, (label, parameters) in enumerate(bins)
        ]

    def build_count_histogram(column: str, parameter_name: str) -> list[ChartBar]:
        typical_max = index.query_value(
            f"SELECT avg({column}) + 2 * stddev_pop({column}) FROM images WHERE {shard_condition}"
        )
        bin_width = math.ceil(typical_max / BIN_COUNT) if typical_max else 1

        def describe_bin(bin_index: int, is_last: bool) -> tuple[str, dict[str, Any]]:
            low, high = bin_index * bin_width, (bin_index + 1) * bin_width - 1
            label = f"{low}+" if is_last else f"{low}–{high}" if high > low else f"{low}"
            return label, {f"min_{parameter_name}": low, f"max_{parameter_name}": None if is_last else high}

        return build_histogram("images", f"{column} / {bin_width}", describe_bin)

    def build_fraction_histogram(column: str, origin: Literal["model"] | None = None) -> list[ChartBar]:
        def describe_bin(bin_index: int, is_last: bool) -> tuple[str, dict[str, Any]]:
            low, high = bin_index / BIN_COUNT, (bin_index + 1) / BIN_COUNT
            parameters = {f"min_{column}": low, f"max_{column}": None if is_last else high, "origin": origin}
            return f"{low:.2f}–{high:.2f}", parameters

        condition = "origin != 'human'" if origin else "true"
        return build_histogram("labels", f"{column} * {BIN_COUNT}", describe_bin, condition)

    shard_counts_sql = f"SELECT name, count(*) AS label_count FROM labels WHERE {shard_condition} GROUP BY 1"
    concept_rows = index.query_rows(
        f"SELECT name, sum(label_count) AS label_count FROM ({shard_counts_sql if shard else 'FROM concepts'}) "
        f"GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {MAX_CHART_BARS}"
    )
    return {
        "box_count": build_count_histogram("label_count", "boxes"),
        "word_count": build_count_histogram("word_count", "words"),
        "box_size": build_fraction_histogram("size"),
        "score": build_fraction_histogram("score", "model"),
        "concept": [
            ChartBar(row["name"], row["label_count"], build_url("/samples", concept=row["name"], shard=shard))
            for row in concept_rows
        ],
    }
