"""The run directory, whose files are the only record of a run: its paths, its plan and its locks."""

import os
import secrets
import shutil
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...schemas import migrations, rows
from ...schemas.errors import LexidetError, RunLockedError
from ...schemas.io import object_store
from ...schemas.io.atomic import TEMPORARY_FILE_PATTERN, write_json, write_text
from ...schemas.io.directory_index import RUN_FILE
from ...schemas.io.fingerprints import compute_fingerprint
from ...schemas.io.format_version import FORMAT_VERSION, require_format_version
from ...schemas.io.object_mirror import sync_mirror
from ...schemas.io.text import read_json, read_text
from ..graph.step_settings import collect_hashed_values
from ..planning.plan import Plan, ShardInfo, StepFingerprint
from ..recipe import load_builtin_recipes
from .lease import Lease


class RunStore:
    def __init__(self, directory: str | Path, dry_run: bool = False) -> None:
        """With `dry_run`, planning writes nothing to the store."""
        self.directory, self.dry_run = object_store.resolve_location(directory).resolve(), dry_run
        self.in_bucket, self.is_refreshed, self.lease = object_store.is_bucket_path(self.directory), False, None
        # For a run in a bucket, the cache and logs stay on this machine.
        self.local_directory = self.directory
        if self.in_bucket:
            self.local_directory = (
                object_store.get_cache_directory()
                / "runs"
                / f"{self.directory.name}-{compute_fingerprint(object_store.parse_object_address(self.directory))}"
            )
        self.cache_directory = self.local_directory / "cache"
        self.log_path = self.local_directory / "log.txt"
        self.events_path = self.local_directory / "progress.jsonl"
        self.concept_file = self.directory / "concepts.yaml"
        self.crash_file = self.directory / "crashes.json"

    def refresh_mirror(self, step_name: str | None = None) -> None:
        """Synchronize the local mirror with the run's bucket, if it has one: for the whole run, or for one step."""
        sync_mirror(
            self.get_step_directory(step_name) if step_name else self.directory,
            lambda name: name.endswith((".json", ".yaml")),
        )
        self.is_refreshed |= not step_name

    def is_initialized(self) -> bool:
        if not self.is_refreshed:
            self.refresh_mirror()
        return (self.directory / RUN_FILE).is_file()

    def initialize_directory(self) -> None:
        """Mark the directory as a run, unless it already holds other files."""
        if self.is_initialized():
            return
        existing_paths = (path for path in self.directory.rglob("*") if not (self.in_bucket and path.is_dir()))
        if self.directory.is_file() or any(not path.match(TEMPORARY_FILE_PATTERN) for path in existing_paths):
            raise LexidetError(f"{self.directory} is not empty and is not a Lexidet run; choose another --out")
        if not self.dry_run:
            write_json(self.directory / RUN_FILE, {"format": FORMAT_VERSION})

    def find_plan(self) -> Plan | None:
        """Return the saved plan, or None if the directory is not a run or has not been planned."""
        if not self.is_initialized():
            return None
        plan_json = read_json(self.directory / RUN_FILE)
        require_format_version(plan_json.get("format"), self.directory)
        if "request" not in plan_json:
            return None
        return self._upgrade_plan(plan_json) if plan_json["format"] == 1 else Plan.model_validate(plan_json)

    def _upgrade_plan(self, plan_json: dict[str, Any]) -> Plan:
        recipes = [recipe.model_dump(mode="json") for recipe in load_builtin_recipes()]
        plan = Plan.model_validate(migrations.upgrade_plan(plan_json, self.directory, recipes))
        for name, values in collect_hashed_values(plan).items():
            stored = migrations.upgrade_step_fingerprint(plan_json, name, *values)
            plan.step_fingerprints[compute_fingerprint(name, *values)] = StepFingerprint.model_validate(stored)
        return plan

    def load_plan(self) -> Plan:
        if not self.is_initialized():
            raise LexidetError(f"{self.directory} is not a Lexidet run")
        if plan := self.find_plan():
            return plan
        raise LexidetError(f"{self.directory} stopped before it was planned; repeat its `lexidet run` command")

    def save_plan(self, plan: Plan) -> None:
        self.require_lock()
        write_text(self.directory / RUN_FILE, plan.model_dump_json(indent=2) + "\n")

    def read_crash_reasons(self) -> dict[str, str]:
        """Return, by image id, why each image that raised or crashed a worker is excluded."""
        return read_json(self.crash_file) if self.is_initialized() and self.crash_file.exists() else {}

    def get_step_directory(self, step_name: str) -> Path:
        return migrations.find_step_directory(self.directory / "stages", step_name)

    def list_result_names(self, step_name: str) -> set[str]:
        directory = self.get_step_directory(step_name)
        return {name for name in os.listdir(directory) if name.endswith(".parquet")} if directory.is_dir() else set()  # noqa: PTH208

    def get_listing_path(self, shard: ShardInfo) -> Path:
        return self.get_step_directory(rows.LISTING) / shard.listing_file_name

    def get_failure_path(self, step_name: str) -> Path:
        return self.get_step_directory(step_name) / "failure.json"

    @contextmanager
    def acquire_command_lock(self) -> Iterator[None]:
        """Allow one command at a time. The operating system releases the lock when its holder exits in any way."""
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.local_directory / ".command.lock", timeout=0))
            except Timeout as error:
                raise RunLockedError(f"{self.directory} is busy: another command is working on it") from error
            if self.in_bucket:
                if not (holder_path := self.local_directory / ".holder").exists():
                    write_text(holder_path, secrets.token_hex(16))
                self.lease = stack.enter_context(
                    Lease(self.directory / ".lock", socket.gethostname() + read_text(holder_path))
                )
                stack.callback(setattr, self, "lease", None)
                self.refresh_mirror()
            yield

    def require_lock(self) -> None:
        """Raise if the lease on a run in a bucket has been lost."""
        if self.lease:
            self.lease.require_held()

    def get_worker_lock(self) -> FileLock:
        """Return the lock held while workers may write. It blocks, since a killed command's workers exit late."""
        return FileLock(self.local_directory / ".workers.lock")

    def list_partial_files(self) -> list[Path]:
        return [
            path
            for directory in {self.directory, self.local_directory}
            for path in directory.rglob(TEMPORARY_FILE_PATTERN)
        ]

    def compute_size(self, paths: Iterable[Path]) -> int:
        """Return the bytes in these files and directories."""
        return sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")) if file.is_file())

    def remove_paths(self, paths: list[Path]) -> int:
        """Delete files and directories, in order. Returns the bytes freed."""
        size = self.compute_size(paths)
        for path in paths:
            self.require_lock()
            for file in filter(Path.is_file, (path, *path.rglob("*"))) if object_store.is_bucket_path(path) else ():
                object_store.delete_object(file)
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        return size
