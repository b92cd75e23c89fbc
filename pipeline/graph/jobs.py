"""Every job that a plan calls for, with its fingerprint, and therefore which jobs are done and which are stale."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any

from ...schemas import rows
from ...schemas.io.atomic import write_json
from ...schemas.io.fingerprints import compute_fingerprint
from ...schemas.io.text import read_json
from ...schemas.records import read_kept_rows, read_rows
from ...stages.job import Job
from ..planning.correction_matching import describe_unapplied_corrections
from ..planning.plan import Plan, ShardInfo, StepFingerprint
from ..storage.events import report_progress
from ..storage.result_index import ResultEntry, ResultIndex
from ..storage.run_store import RunStore
from .resolve import get_primary_step, list_dependencies, resolve_enabled_steps
from .step_settings import collect_hashed_values, resolve_settings
from .steps import PIXELS, RUN_SCOPE, StepSpec

SHARD_COUNT_FIELDS = {"val": "val_image_count", "test": "test_image_count", "annotated": "annotated_image_count"}


class JobGraph:
    def __init__(self, store: RunStore, plan: Plan | None = None) -> None:
        self.store, self.plan = store, plan or store.load_plan()
        self.settings = resolve_settings(self.plan)
        self.steps = resolve_enabled_steps(self.plan.request.settings, self.plan.contents)
        self.shards = {shard.name: shard for shard in self.plan.shards}
        self.selected_shards: set[str] | None = None  # those that `--shards` restricts the command to
        self.stale_pinned_stages: set[str] = set()  # those whose images have changed since they were fitted
        self.fingerprints: dict[str, dict[str, str]] = {}  # of each job, by step and shard
        self.content_fingerprints: dict[str, dict[str, str]] = {}  # the same without file names, for later steps
        self.settings_fingerprints: dict[str, StepFingerprint] = {}  # by step
        self._step_fingerprints = dict(self.plan.step_fingerprints)
        self._pinned_fingerprints = dict(self.plan.pinned_fingerprints)
        self._stored_results: dict[str, dict[str, list[Path]]] = {}  # by step and shard, as of the step's first job
        self._control_shards: dict[str, str | None] = {}  # by step: a shard that was finished by then
        self._mined_classes: list[str] = []
        for name, values in collect_hashed_values(self.plan).items():
            step, key = self.steps[name], compute_fingerprint(name, *values)
            current = StepFingerprint(step=name, version=step.version, value=compute_fingerprint(key, step.version))
            self.settings_fingerprints[name] = self._step_fingerprints.setdefault(key, current)
            fingerprints = self.content_fingerprints[name] = self._compute_fingerprints(step)
            self.fingerprints[name] = self._add_paths(fingerprints) if step.stores_paths else fingerprints

    def export_plan(self) -> Plan:
        """Return the plan with the fingerprints that this graph resolved, to be saved."""
        fields = {"step_fingerprints": self._step_fingerprints, "pinned_fingerprints": self._pinned_fingerprints}
        return self.plan.model_copy(update=fields)

    @property
    def classes(self) -> list[str]:
        """The class names. A run that mines them has none until its dictionary is done."""
        if not self.plan.concepts and not self._mined_classes and self.is_done(rows.DICTIONARY):
            self._mined_classes = [row["name"] for row in read_rows(self.get_result_path(rows.DICTIONARY), ["name"])]
        return [concept.name for concept in self.plan.concepts] or self._mined_classes

    def list_shards(self, selector: str) -> list[ShardInfo]:
        """Return the shards of a `ShardSelector`."""
        if selector == "validation":
            selector = self.settings.evaluate.split
        origin = "val" if selector == "val" and "val" in self.plan.roots else "source"
        shards = [shard for shard in self.plan.shards if selector == "all" or shard.origin == origin]
        if selector == "sample":
            starts = accumulate((shard.image_count for shard in shards), initial=0)
            return [
                shard for shard, start in zip(shards, starts, strict=False) if start < self.settings.label.sample_images
            ]
        count_field = SHARD_COUNT_FIELDS.get(selector)
        return [shard for shard in shards if getattr(shard, count_field)] if count_field else shards

    def list_input_shards(self, step: StepSpec, dependency: StepSpec, shard: str) -> list[str]:
        if dependency.scope == RUN_SCOPE:
            return [RUN_SCOPE]
        return [shard.name for shard in self.list_shards(step.input_scope)] if step.scope == RUN_SCOPE else [shard]

    def _compute_fingerprints(self, step: StepSpec) -> dict[str, str]:
        settings_hash = self.settings_fingerprints[step.name].value
        names = [RUN_SCOPE] if step.scope == RUN_SCOPE else [shard.name for shard in self.list_shards(step.scope)]

        def iterate_inputs() -> Iterator[Iterable[Any]]:
            """Yield, for each input, its fingerprint in each of the step's jobs."""
            if rows.LISTING in step.dependencies:
                yield [self.shards[shard].annotation_fingerprint for shard in names]
            for dependency in list_dependencies(step, self.steps):
                upstream = self.content_fingerprints[dependency.name]
                if dependency.name == rows.INGEST and PIXELS in step.dependencies:
                    shards = self.list_input_shards(step, dependency, RUN_SCOPE) if step.scope == RUN_SCOPE else names
                    version = self.settings_fingerprints[dependency.name].version
                    pixels = [(version, self.shards[shard].pixel_fingerprint) for shard in shards]
                    yield [pixels] if step.scope == RUN_SCOPE else pixels
                elif RUN_SCOPE in (step.scope, dependency.scope):
                    yield repeat([upstream[name] for name in self.list_input_shards(step, dependency, RUN_SCOPE)])
                else:
                    yield zip(map(upstream.__getitem__, names))  # a list of one, as JSON

        fingerprints = {
            name: compute_fingerprint(settings_hash, *job_inputs)
            for name, *job_inputs in zip(names, *iterate_inputs(), strict=False)
        }
        return (
            {RUN_SCOPE: self._resolve_pinned_fingerprint(step, settings_hash, fingerprints[RUN_SCOPE])}
            if step.pinned
            else fingerprints
        )

    def _add_paths(self, fingerprints: dict[str, str]) -> dict[str, str]:
        """Extend `fingerprints` by the file names, unless a shard's `annotation_fingerprint` covers them already."""
        paths = {
            name: shard.listing_fingerprint
            for name, shard in self.shards.items()
            if shard.listing_fingerprint != shard.annotation_fingerprint
        }
        paths |= {RUN_SCOPE: compute_fingerprint(paths)} if paths else {}
        return {
            shard: compute_fingerprint(key, paths[shard]) if shard in paths else key
            for shard, key in fingerprints.items()
        }

    def _resolve_pinned_fingerprint(self, step: StepSpec, settings_hash: str, current: str) -> str:
        """Return the fingerprint that `step` was fitted under if only its inputs have changed, or else `current`."""
        pinned_settings_hash, pinned = self._pinned_fingerprints.get(step.name, ("", ""))
        if pinned_settings_hash != settings_hash or not self._has_nonempty_result(step, pinned):
            self._pinned_fingerprints[step.name] = settings_hash, (pinned := current)
        if pinned != current:
            self.stale_pinned_stages.add(step.stage)
        return pinned

    def _has_nonempty_result(self, step: StepSpec, key: str) -> bool:
        """An empty result, caused by too few labels, does not stay pinned."""
        entry = ResultIndex(self.store.get_step_directory(step.name)).get_entry(
            f"{RUN_SCOPE}-{key}", verify_content=False
        )
        return bool(entry and entry.kept)

    def get_result_path(self, step_name: str, shard: str = RUN_SCOPE) -> Path:
        return self.store.get_step_directory(step_name) / f"{shard}-{self.fingerprints[step_name][shard]}.parquet"

    def read_rows[RowType](self, step_name: rows.StepName[RowType], shard: str = RUN_SCOPE) -> list[RowType]:
        """Return the rows that a finished job kept."""
        return read_kept_rows(self.get_result_path(step_name, shard))

    def create_job(self, step: StepSpec, shard: str) -> Job:
        if step.scope == RUN_SCOPE:
            return self._create_base_job(step, shard)
        if step.name not in self._stored_results:
            stored = defaultdict(list)
            for name in sorted(self.store.list_result_names(step.name)):
                stored[name.partition("-")[0]].append(self.store.get_step_directory(step.name) / name)
            finished = (name for name, entry in self.load_result_entries(step).items() if entry.kept)
            self._control_shards[step.name], self._stored_results[step.name] = next(finished, None), dict(stored)
        stored = self._stored_results[step.name]
        control_shard = self._control_shards[step.name]
        return replace(
            self._create_base_job(step, shard),
            # `--shards` asks for every row to be recomputed.
            previous_results=() if self.selected_shards else tuple(stored.get(shard, ())),
            control_job=self._create_base_job(step, control_shard) if control_shard else None,
        )

    def forget_stored_results(self, step: StepSpec) -> None:
        """Make `create_job` see the results that `step` has committed since its first call."""
        self._stored_results.pop(step.name, None)

    def _create_base_job(self, step: StepSpec, shard: str) -> Job:
        inputs = {
            dependency.name: [
                self.get_result_path(dependency.name, name) for name in self.list_input_shards(step, dependency, shard)
            ]
            for dependency in list_dependencies(step, self.steps)
        }
        if rows.LISTING in step.dependencies:
            inputs[rows.LISTING] = [self.store.get_listing_path(self.shards[shard])]
        run_scope_inputs = [
            self.fingerprints[dependency.name]
            for dependency in list_dependencies(step, self.steps)
            if dependency.scope == RUN_SCOPE
        ]
        return Job(
            shard_name=shard,
            image_root=self.plan.roots[self.shards[shard].origin if shard in self.shards else "source"],
            classes=self.classes,
            concepts=self.plan.concepts if step.uses_concepts else [],
            inputs=inputs,
            output_directory=self.get_result_path(step.name, shard).with_suffix(""),
            cache_directory=self.store.cache_directory,
            report_progress=partial(report_progress, self.store.events_path, step.name),
            source_paths=tuple(self.plan.request.paths),
            image_suffix=self.plan.contents.image_suffix,
            evaluation_split=self.settings.evaluate.split,
            step_fingerprint=compute_fingerprint(self.settings_fingerprints[step.name].value, run_scope_inputs),
        )

    def list_missing_shards(self, step: StepSpec) -> list[str]:
        """Return the shards whose job has no result under its current fingerprint."""
        stored = self.store.list_result_names(step.name)
        return [shard for shard, key in self.fingerprints[step.name].items() if f"{shard}-{key}.parquet" not in stored]

    def list_pending_shards(self, step: StepSpec) -> list[str]:
        return [
            shard
            for shard in self.list_missing_shards(step)
            if not self.selected_shards or shard in self.selected_shards or shard == RUN_SCOPE
        ]

    def load_result_entries(self, step: StepSpec) -> dict[str, ResultEntry]:
        """Return the index entries of the intact results, by shard."""
        result_index = ResultIndex(self.store.get_step_directory(step.name))
        return {
            shard: entry
            for shard, job_name in self._iterate_stored_jobs(step)
            if (entry := result_index.get_entry(job_name, verify_content=False))
        }

    def verify_results(self, step: StepSpec) -> list[str]:
        """Return the shards whose result is corrupt. This writes the result index, so it requires the run's lock."""
        result_index = ResultIndex(self.store.get_step_directory(step.name))
        corrupt_shards = [
            shard
            for shard, job_name in self._iterate_stored_jobs(step)
            if not result_index.get_entry(job_name, verify_content=True)
        ]
        result_index.save_entries()
        return corrupt_shards

    def _iterate_stored_jobs(self, step: StepSpec) -> Iterator[tuple[str, str]]:
        stored = self.store.list_result_names(step.name)
        for shard, key in self.fingerprints[step.name].items():
            if f"{shard}-{key}.parquet" in stored:
                yield shard, f"{shard}-{key}"

    def is_done(self, step_name: str) -> bool:
        return step_name in self.steps and not self.list_missing_shards(self.steps[step_name])

    def record_failure(self, step: StepSpec, message: str) -> None:
        write_json(
            self.store.get_failure_path(step.name),
            {"jobs": compute_fingerprint(self.fingerprints[step.name]), "message": message},
        )

    def read_failure(self, step: StepSpec) -> str | None:
        if not (path := self.store.get_failure_path(step.name)).exists():
            return None
        failure = read_json(path)
        return (
            failure["message"]
            if failure["jobs"] == compute_fingerprint(self.fingerprints[step.name]) and self.list_missing_shards(step)
            else None
        )

    def get_status(self) -> dict[str, dict[str, Any]]:
        stages = dict.fromkeys(step.stage for step in self.steps.values())
        return {stage: self.get_stage_status(stage) for stage in stages}

    def get_stage_status(self, stage: str) -> dict[str, Any]:
        steps = [step for step in self.steps.values() if step.stage == stage]
        finished = {step: self.load_result_entries(step) for step in steps}
        missing = {step: self.fingerprints[step.name].keys() - finished[step] for step in steps}
        entries_by_step = {step: list(entries.values()) for step, entries in finished.items()}
        failure = next(filter(None, map(self.read_failure, steps)), None)
        primary_step = get_primary_step(steps)
        primary_entries = entries_by_step[primary_step]
        training_paths = (self.get_result_path(step.name).with_suffix("") for step in steps if step.is_training)
        is_stale = not primary_entries and bool(self.store.list_result_names(primary_step.name))
        if not any(missing.values()):
            state = "done"
        elif failure:
            state = "failed"
        elif (any(entries_by_step.values()) and not is_stale) or any(map(Path.is_dir, training_paths)):
            state = "partial"
        else:
            state = "stale" if any(self.store.list_result_names(step.name) for step in steps) else "pending"
        status: dict[str, Any] = {"state": state} | {
            field: sum(getattr(entry, field) for entry in primary_entries) for field in ("kept", "dropped", "failed")
        }
        status["seconds"] = round(compute_wall_seconds([entry for step in steps for entry in entries_by_step[step]]), 3)
        if stage in self.stale_pinned_stages:
            status["note"] = (
                f"{stage} is pinned: its images have changed, and `lexidet resume --stage {stage}` refits it"
            )
        if stage == rows.INGEST and (trial := self.plan.trial):
            status["note"] = (
                f"This is a trial on {trial.file_count} of {trial.total_file_count} files; "
                "`lexidet resume` does the rest"
            )
        if stage == rows.INGEST and (note := describe_unapplied_corrections(self.store, self.plan)):
            status |= {"state": "stale" if state == "done" else state, "note": note[0].upper() + note[1:]}
        return {**status, "error": failure} if failure else status


def compute_wall_seconds(entries: list[ResultEntry]) -> float:
    """Return the wall time during which at least one of the jobs ran."""
    total = end = 0.0
    for entry in sorted(entries, key=lambda entry: entry.started):
        job_end = entry.started + entry.seconds
        total += max(job_end - max(entry.started, end), 0)
        end = max(end, job_end)
    return total
