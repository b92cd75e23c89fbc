"""Formatting metrics and evaluation reports as text and Markdown."""

import re
from collections.abc import Iterator
from typing import Any

RESULT_TITLES = {
    "labels": "labels, every candidate",
    "confident_labels": "labels, confident only",
    "grounder": "grounder",
    "fused_labels": "fused labels",
    "detector": "detector",
}
SUMMARY_METRICS = ("AP50", "AP", "APr", "AP50_novel", "AP50_base", "c-mAP", "c-mAP_novel")
Metrics = dict[str, Any]  # the metrics of one protocol, and under "fixed" and "conditioned" those of others


def format_heading(report: dict[str, Any]) -> str:
    split = "test" if report.get("split") == "test" else "held-out"
    counts_text = f"{report['images']} {split} images, {report['boxes']} boxes"
    if not report["results"]:
        return f"Nothing to score ({counts_text}). Give --val with human boxes to measure the labels"
    if report["measure"] == "accuracy":
        return f"Accuracy against human boxes ({counts_text})"
    return f"Agreement with the labeller ({counts_text}); there are no human boxes to score against"


def format_percent(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{100 * value:{sign}.1f}"


def _format_metric(metrics: Metrics, metric_name: str, sign: str = "") -> str:
    interval = metrics.get("intervals", {}).get(metric_name)
    interval_text = f" [{format_percent(interval[0], sign)}, {format_percent(interval[1], sign)}]" if interval else ""
    return format_percent(metrics[metric_name], sign) + interval_text


def _list_metric_names(metrics: Metrics) -> list[str]:
    return [name for name, value in metrics.items() if not isinstance(value, str | dict)]


def _list_protocol_metrics(metrics: Metrics) -> list[Metrics]:
    return [metrics, *(metrics[name] for name in ("fixed", "conditioned") if name in metrics)]


def _format_protocol_title(metrics: Metrics) -> str:
    intervals = ", with 95% intervals" if any(metrics.get("intervals", {}).values()) else ""
    return f"{metrics['protocol']}, in percent{intervals}"


def format_metric_lines(metrics: Metrics, sign: str = "") -> Iterator[str]:
    """Yield two lines for each protocol: its title and its metrics."""
    for protocol_metrics in _list_protocol_metrics(metrics):
        yield _format_protocol_title(protocol_metrics)
        yield "  ".join(
            f"{metric_name} {_format_metric(protocol_metrics, metric_name, sign)}"
            for metric_name in _list_metric_names(protocol_metrics)
        )


def _group_by_protocol(report: dict[str, Any], section: str) -> Iterator[tuple[Metrics, dict[str, Metrics]]]:
    """Yield, for each protocol, the first result's metrics, and every result's metrics by title."""
    results = report.get(section, {})
    for columns in zip(
        *(_list_protocol_metrics({"protocol": report["protocol"], **metrics}) for metrics in results.values()),
        strict=True,
    ):
        yield columns[0], dict(zip(map(RESULT_TITLES.__getitem__, results), columns, strict=True))


def format_summary_lines(report: dict[str, Any]) -> Iterator[str]:
    yield format_heading(report)
    for first_metrics, results in _group_by_protocol(report, "results"):
        yield _format_protocol_title(first_metrics)
        for title, metrics in results.items():
            cells = (
                f"{metric_name} {_format_metric(metrics, metric_name):>5}"
                for metric_name in SUMMARY_METRICS
                if metric_name in metrics
            )
            yield f"  {title:<25} {'   '.join(cells)}"
    yield from format_comparison_lines(report)


def format_comparison_lines(report: dict[str, Any]) -> Iterator[str]:
    """Yield lines on the detector's latency and AP50 relative to its labeller, its mask AP, and its forgetting."""
    if (seconds := report.get("seconds_an_image")) and "detector" in (results := report["results"]):
        detector_seconds, labeler_seconds = seconds["detector"], seconds["labeller"]
        text = (
            f"The detector takes {detector_seconds:.3f} s per image and its labeller {labeler_seconds:.3f} s: "
            f"{labeler_seconds / detector_seconds:.1f}x the speed"
        )
        if labels := results.get("fused_labels", results.get("labels")):
            detector_ap50, labels_ap50 = format_percent(results["detector"]["AP50"]), format_percent(labels["AP50"])
            text += f", at an AP50 of {detector_ap50} against {labels_ap50}"
        yield text + "."
    if masks := report.get("masks"):
        mask_ap, mask_ap50 = format_percent(masks["AP"]), format_percent(masks["AP50"])
        yield f"Masks, on {masks['images']} images: AP {mask_ap}, AP50 {mask_ap50}."
    if forgetting := report.get("forgetting"):
        reference = "human boxes" if forgetting["measure"] == "accuracy" else "the earlier detector's own boxes"
        yield (
            f"Fine-tuning changed AP50 on the earlier classes from {format_percent(forgetting['before'])} to "
            f"{format_percent(forgetting['after'])}, against {reference}. "
            f"These images contain {forgetting['classes']} of the {forgetting['of']} earlier classes."
        )


def format_markdown_report(report: dict[str, Any]) -> str:
    results = report["results"]
    text = f"# Evaluation\n\n{format_heading(report)}.\n"
    text += "".join(f"\n{line}\n" for line in format_comparison_lines(report))
    if not results:
        return text
    if report.get("novel"):
        text += f"\nNovel classes: {', '.join(map(_escape_markdown, report['novel']))}.\n"
    text += _format_metric_tables(report, "results")
    if report.get("differences"):
        text += f"\n## Paired differences from the labels\n{_format_metric_tables(report, 'differences', sign='+')}"
    by_class = [metrics["AP50_by_class"] for metrics in results.values()]
    classes = [[_escape_markdown(name), *(format_percent(column[name]) for column in by_class)] for name in by_class[0]]
    table = _format_table(["class", *(RESULT_TITLES[name] for name in results)], classes)
    return f"{text}\n## AP50 by class\n\nProtocol: {report['protocol']}, in percent.\n\n{table}"


def _format_metric_tables(report: dict[str, Any], section: str, sign: str = "") -> str:
    text = ""
    for first_metrics, results in _group_by_protocol(report, section):
        rows = [
            [f"`{metric_name}`", *(_format_metric(metrics, metric_name, sign) for metrics in results.values())]
            for metric_name in _list_metric_names(first_metrics)
        ]
        text += f"\nProtocol: {_format_protocol_title(first_metrics)}.\n\n{_format_table(['', *results], rows)}"
    return text


def _escape_markdown(name: str) -> str:
    return re.sub(r"([^\w\s-]|_)", r"\\\1", " ".join(name.split()))


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
