"""The text that commands print about a run."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from ..schemas.io.object_store import replace_mirror_paths
from ..schemas.scoring.reports import format_summary_lines

if TYPE_CHECKING:
    from ..flows.api import Result


def print_stage_statuses(stages: dict[str, dict[str, Any]]) -> None:
    row_format = "{stage:<16}{state:<9}{kept:>9}{dropped:>9}{failed:>9}{seconds:>10}"
    print(
        row_format.format(**{column: column for column in ("stage", "state", "kept", "dropped", "failed", "seconds")})
    )
    for stage, status in stages.items():
        print(row_format.format(**{**status, "stage": stage, "seconds": f"{status['seconds']:.1f}"}))
    for status in stages.values():
        for message_key in status.keys() & {"error", "note"}:
            print(replace_mirror_paths(status[message_key]))


def print_dry_run(stages: dict[str, dict[str, Any]]) -> None:
    for stage, jobs in stages.items():
        pending_summary = f"{jobs['to_do']} of {jobs['jobs']} to do: {'; '.join(jobs['reasons'])}"
        print(f"{stage:<16}{pending_summary if jobs['to_do'] else 'up to date'}")


def print_estimate(stages: dict[str, dict[str, float]]) -> None:
    total = {resource: sum(stage[resource] for stage in stages.values()) for resource in ("seconds", "bytes")}
    print(f"\nAn estimate for the whole source, on this hardware:\n{'stage':<16}{'time':>20}{'disk':>12}")
    for stage, cost in {**stages, "total": total}.items():
        print(f"{stage:<16}{timedelta(seconds=round(cost['seconds']))!s:>20}{decimal(int(cost['bytes'])):>12}")


def print_freed_bytes(freed_bytes: dict[str, int], dry_run: bool) -> None:
    for name, size in freed_bytes.items():
        print(f"{name:<18}{decimal(size):>12}")
    print(
        f"{'Would remove' if dry_run else 'Removed'} {decimal(sum(freed_bytes.values()))}"
        if freed_bytes
        else "Nothing to remove"
    )


def print_notes(notes: list[str]) -> None:
    if notes:
        print("", *map(replace_mirror_paths, notes), sep="\n")


def print_result(result: Result) -> None:
    if result.changes:
        print(*map(replace_mirror_paths, result.changes), "", sep="\n")
    if result.forecast is not None:
        print_dry_run(result.forecast)
        print_notes(result.notes)
        return
    print_stage_statuses(result.stages)
    if result.summary:
        print("", *result.summary.format_lines(), sep="\n")
    if result.estimate:
        print_estimate(result.estimate)
    print_notes(result.notes)
    if result.report:
        print("", *format_summary_lines(result.report), sep="\n")
    print()
    if result.samples:
        print(f"{'sample boxes':<14}{replace_mirror_paths(str(result.samples))}")
    for stage, name in (
        ("dictionary", "concepts.yaml"),
        ("shard", "dataset"),
        ("train", "detector"),
        ("evaluate", "report"),
    ):
        if result.stages.get(stage, {}).get("state") == "done":
            print(f"{name.partition('.')[0]:<14}{replace_mirror_paths(str(result.folder / name))}")
