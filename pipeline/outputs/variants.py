"""The evaluated variants of a run: each stored report, with the settings and trainings that it came from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...schemas import rows
from ...schemas.io.atomic import write_json
from ...schemas.io.text import read_json
from ..graph.jobs import JobGraph
from ..storage.run_store import RunStore

VARIANT_FILE_NAME = ".variant.json"  # hidden, so that it is not published with the report


@dataclass(frozen=True)
class RunVariant:
    directory: Path
    timestamp: float
    settings: dict[str, Any]  # by `stage.key`; empty if the report has not been published
    training_directories: dict[str, Path]  # by training step

    @property
    def report(self) -> dict[str, Any]:
        return read_json(self.directory / "report.json")


def flatten_settings(job_graph: JobGraph) -> dict[str, Any]:
    sections = job_graph.plan.request.settings.model_dump(mode="json")
    return {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}


def get_training_directories(job_graph: JobGraph) -> dict[str, Path]:
    return {
        step.name: job_graph.get_result_path(step.name).with_suffix("")
        for step in job_graph.steps.values()
        if step.is_training
    }


def record_variant(job_graph: JobGraph) -> None:
    """Store the settings beside the current report, since they cannot be recovered from its fingerprint."""
    if not job_graph.is_done(rows.EVALUATE):
        return
    path = job_graph.get_result_path(rows.EVALUATE).with_suffix("") / VARIANT_FILE_NAME
    if not path.exists():
        directory_names = {step: directory.name for step, directory in get_training_directories(job_graph).items()}
        write_json(path, {"settings": flatten_settings(job_graph), "trainings": directory_names})


def list_variants(store: RunStore) -> list[RunVariant]:
    """Return the variants, newest first."""
    variants = []
    for result in store.get_step_directory(rows.EVALUATE).glob("run-*.parquet"):
        directory = result.with_suffix("")
        record_path = directory / VARIANT_FILE_NAME
        record = read_json(record_path) if record_path.exists() else {"settings": {}, "trainings": {}}
        training_directories = {
            step: store.get_step_directory(step) / name for step, name in record["trainings"].items()
        }
        variants.append(RunVariant(directory, result.stat().st_mtime, record["settings"], training_directories))
    return sorted(variants, key=lambda variant: -variant.timestamp)
