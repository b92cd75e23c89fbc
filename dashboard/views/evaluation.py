"""The Evaluation page: the metrics and loss curves of the current variant, alone or beside another."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import numpy as np

from ...pipeline.outputs.variants import RunVariant, get_training_directories, list_variants
from ...pipeline.storage.run_store import RunStore
from ...schemas import rows
from ...schemas.errors import LexidetError
from ...schemas.scoring.reports import RESULT_TITLES, SUMMARY_METRICS, format_comparison_lines, format_heading
from ..data.loss_curves import read_loss_curves
from ..data.watcher import Snapshot
from .common import PagedQuery, TemplateContext

PAGE_SIZE = 120  # classes

JsonObject = dict[str, Any]


class EvaluationQuery(PagedQuery):
    against: str | None = None  # the key of the variant to compare with


def build_context(snapshot: Snapshot, query: EvaluationQuery, other_stores: Sequence[RunStore]) -> TemplateContext:
    job_graph, result_path = snapshot.results.job_graph, snapshot.results.get_path(rows.EVALUATE)
    is_stale = snapshot.results.is_stale(rows.EVALUATE)
    variants = {
        f"{store_index}-{variant.directory.name}": (store, variant)
        for store_index, store in enumerate([job_graph.store, *other_stores])
        for variant in list_variants(store)
    }
    current_variant = variants.pop(f"0-{result_path.stem}", (None, None))[1] if result_path else None
    if query.against and query.against not in variants:
        raise LexidetError("That variant is no longer stored")
    other_variant = variants[query.against][1] if query.against else None
    reports = [variant.report for variant in (current_variant, other_variant) if current_variant and variant]
    training_directories = get_training_directories(job_graph)
    if current_variant and is_stale:  # show the stale report's trainings until newer ones have started
        training_directories |= {
            step_name: directory
            for step_name, directory in current_variant.training_directories.items()
            if not training_directories.get(step_name, directory).exists()
        }
    trainings = []
    for step_name, directory in reversed(training_directories.items()):
        other_directory = other_variant.training_directories.get(step_name) if other_variant else None
        if charts := _build_charts([read_loss_curves(path) for path in (directory, other_directory) if path]):
            trainings.append((job_graph.steps[step_name].stage, charts))
    class_rows = _build_class_rows(reports)
    return {
        "reports": reports,
        "is_live": any(step_name in snapshot.progress.read_running_steps() for step_name in training_directories),
        "headings": [format_heading(report) for report in reports],
        "comparison_lines": [list(format_comparison_lines(report)) for report in reports],
        "is_stale": is_stale,
        "result_titles": RESULT_TITLES,
        "metric_names": [
            name
            for name in SUMMARY_METRICS
            if any(name in metrics for report in reports for metrics in report["results"].values())
        ],
        "variant_titles": {
            key: _format_variant_title(variant, current_variant, None if store is job_graph.store else store)
            for key, (store, variant) in variants.items()
        },
        "setting_differences": _compare_settings(current_variant, other_variant),
        "series_titles": [title for title, _ in _select_series(reports)],
        "class_rows": query.slice_page(class_rows, PAGE_SIZE),
        "row_count": len(class_rows),
        "page_size": PAGE_SIZE,
        "trainings": trainings,
    }


def _compare_settings(variant: RunVariant | None, other_variant: RunVariant | None) -> dict[str, tuple[Any, Any]]:
    """Return both values of each setting that both variants record and that differs."""
    if not variant or not other_variant:
        return {}
    return {
        key: (value, other_variant.settings[key])
        for key, value in variant.settings.items()
        if other_variant.settings.get(key, value) != value
    }


def _format_variant_title(variant: RunVariant, current_variant: RunVariant | None, other_store: RunStore | None) -> str:
    changes = [f"{key}={value}" for key, (_, value) in _compare_settings(current_variant, variant).items()]
    run_names = [other_store.directory.name] if other_store else []
    timestamp = datetime.fromtimestamp(variant.timestamp).strftime("%d %b %H:%M")
    return " · ".join([*run_names, timestamp, *changes[:2], *["…"] * (len(changes) > 2)])


def _select_series(reports: list[JsonObject]) -> list[tuple[str, JsonObject]]:
    """Return titles and metrics: one report's labeller and detector, or the latest predictor that two reports share."""
    if len(reports) == 2:
        shared_names = [
            name
            for name in ("detector", "fused_labels", "labels")
            if all(name in report["results"] for report in reports)
        ]
        return [
            (f"{prefix}: {RESULT_TITLES[name]}", report["results"][name])
            for name in shared_names[:1]
            for prefix, report in zip(("This", "Other"), reports, strict=True)
        ]
    results = reports[0]["results"] if reports else {}
    names = ("fused_labels" if "fused_labels" in results else "labels", "detector")
    return [(RESULT_TITLES[name], results[name]) for name in names if name in results]


def _build_class_rows(reports: list[JsonObject]) -> list[JsonObject]:
    """Return each class's AP50 in each series, highest first. A class without ground truth has no AP, and no row."""
    columns = [metrics["AP50_by_class"] for _, metrics in _select_series(reports)]
    class_rows = [
        {
            "name": name,
            "is_novel": name in reports[0].get("novel", ()),
            "ap50_values": [column.get(name) for column in columns],
        }
        for name in dict.fromkeys(name for column in columns for name, value in column.items() if value is not None)
    ]
    return sorted(class_rows, key=lambda row: -(row["ap50_values"][0] or 0))


def _build_charts(curves_by_variant: list[dict[str, np.ndarray]]) -> list[dict[str, Any]]:
    charts = []
    for tag in dict.fromkeys(tag for curves in curves_by_variant for tag in curves):
        lines = [curves.get(tag, np.zeros((0, 2))) for curves in curves_by_variant]
        steps, values = np.vstack(lines).T
        ranges = {"x_range": (0, max(steps.max(), 1)), "y_range": (values.min(), values.max())}
        charts.append({"title": tag.replace("/", ": "), "lines": lines, **ranges})
    return charts
