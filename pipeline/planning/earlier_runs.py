"""A second round: a new run that uses an earlier run's detector, and reuses its results and corrections."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ...models.hub import is_lexidet_checkpoint
from ...schemas import corrections
from ...schemas.errors import LexidetError
from ...schemas.io import object_store
from ...schemas.io.atomic import atomic_write, list_visible_files
from ...schemas.settings import Settings
from ..graph.jobs import JobGraph
from ..storage.run_store import RunStore


def find_earlier_runs(store: RunStore, settings: Settings) -> list[RunStore]:
    """Return the runs that hold the detectors which `settings` name."""
    runs = {}
    for key in ("ground.model", "train.start_from"):
        if not is_lexidet_checkpoint(model := settings.get_value(key)):
            continue
        if Path(model).parent == store.directory:
            raise LexidetError(f"{key} names this run's own detector, which would be replaced; choose a new --out")
        if (run := RunStore(Path(model).parent)).is_initialized():
            runs[run.directory] = run
    return list(runs.values())


def inherit_corrections(store: RunStore, earlier_run: RunStore) -> None:
    """Copy the earlier run's correction files, which the run's own take precedence over."""
    for name in corrections.list_correction_files(earlier_run.directory):
        target = store.directory / corrections.CORRECTIONS_DIRECTORY / corrections.INHERITED_DIRECTORY / name
        if not target.exists():
            with atomic_write(target) as temporary_path:
                shutil.copyfile(earlier_run.directory / corrections.CORRECTIONS_DIRECTORY / name, temporary_path)


def reuse_results(job_graph: JobGraph, earlier_run: RunStore) -> None:
    """Link each result that has the fingerprint that this run needs, and the cached features."""
    for step in job_graph.steps.values():
        for target in (job_graph.get_result_path(step.name, shard) for shard in job_graph.list_missing_shards(step)):
            if (result := earlier_run.get_step_directory(step.name) / target.name).exists():
                _link_files(list_visible_files(result.with_suffix("")), target.with_suffix(""))
                _link_files([result], target.parent)  # last, since it marks the job as done
    for directory in (earlier_run.cache_directory / "features").glob("*"):
        target = job_graph.store.cache_directory / "features" / directory.name
        _link_files([path for path in directory.glob("*.safetensors") if not (target / path.name).exists()], target)


def _link_files(paths: list[Path], directory: Path) -> None:
    """Stored results are never modified in place, so runs can share them."""
    for path in paths:
        with atomic_write(directory / path.name) as temporary_path:
            if not object_store.is_bucket_path(directory):  # an upload sets the file's modification time
                with suppress(OSError):  # another file system, or one without hard links
                    os.link(path, temporary_path)
            if not temporary_path.exists():
                shutil.copyfile(path, temporary_path)
