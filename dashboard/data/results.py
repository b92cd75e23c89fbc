"""The stored result to show for each job, and the rows in it."""

import os
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

from ...pipeline.graph.jobs import JobGraph
from ...pipeline.graph.steps import RUN_SCOPE
from ...pipeline.outputs.labels import LABELING_STEPS, compute_selection
from ...schemas import rows
from ...schemas.concepts import Concept
from ...schemas.records import KEPT, read_rows
from ...schemas.samples import NO_BOXES
from ...stages.labelling.select import merge_human_boxes
from ...stages.shard import build_caption_fields

ImageIds = Collection[str] | None  # None selects every image


class RunResults:
    """A job with no current result falls back to its newest stale one, so a changed threshold blanks no page."""

    def __init__(self, job_graph: JobGraph) -> None:
        self.job_graph, self.stage_statuses = job_graph, job_graph.get_status()
        self.source_shards = [shard.name for shard in job_graph.list_shards("source")]
        self.current_paths: dict[str, dict[str, Path]] = {}  # by step and shard
        self.stale_paths: dict[str, dict[str, Path]] = {}
        for name, step in job_graph.steps.items():
            missing_shards, directory = (
                set(job_graph.list_missing_shards(step)),
                job_graph.store.get_step_directory(name),
            )
            self.current_paths[name] = {
                shard: job_graph.get_result_path(name, shard)
                for shard in job_graph.fingerprints[name]
                if shard not in missing_shards
            }
            stored_paths = sorted(directory.glob("[!.]*.parquet"), key=os.path.getmtime) if missing_shards else []
            self.stale_paths[name] = {
                shard: path for path in stored_paths if (shard := path.name.partition("-")[0]) in missing_shards
            }

    def get_path(self, step_name: str | None, shard: str = RUN_SCOPE) -> Path | None:
        if step_name not in self.current_paths:
            return None
        return self.current_paths[step_name].get(shard) or self.stale_paths[step_name].get(shard)

    def is_stale(self, step_name: str | None, shard: str = RUN_SCOPE) -> bool:
        return step_name in self.stale_paths and shard in self.stale_paths[step_name]

    def find_labeling_step(self, shard: str) -> rows.StepName[rows.BoxesRow] | None:
        """Return the latest labelling step with a result for `shard`, preferring current results to stale ones."""
        step_names = [
            step_name
            for paths in (self.current_paths, self.stale_paths)
            for step_name in LABELING_STEPS
            if shard in paths.get(step_name, ())
        ]
        # `ground` stores only one of the two inputs of fusion, so it is the last choice.
        return rows.StepName(min(step_names, key=lambda name: name == rows.GROUND)) if step_names else None

    @cached_property
    def has_stale_labels(self) -> bool:
        return any(self.is_stale(self.find_labeling_step(shard), shard) for shard in self.source_shards)

    @cached_property
    def concepts(self) -> dict[str, Concept]:
        stored = {row["name"]: Concept.model_validate_json(row["concept"]) for row in self.read_rows(rows.DICTIONARY)}
        return {concept.name: stored.get(concept.name, concept) for concept in self.job_graph.plan.concepts} or stored

    @cached_property
    def label_thresholds(self) -> dict[str, float]:
        """Each class's `label` threshold under the current settings."""
        settings = self.job_graph.settings.label
        class_rows = self.read_rows(rows.CALIBRATE) or self.read_rows(rows.ADAPT)
        class_rows = class_rows[:-1] if settings.threshold is None else []
        fitted = {
            name: row["threshold"] for name, row in zip(self.concepts, class_rows, strict=False) if "threshold" in row
        }
        return dict.fromkeys(self.concepts, settings.default_threshold) | fitted

    def read_rows[RowType](
        self, step_name: rows.StepName[RowType] | None, shard: str = RUN_SCOPE, image_ids: ImageIds = None
    ) -> list[RowType]:
        return read_rows(path, ids=image_ids) if (path := self.get_path(step_name, shard)) else []

    def read_kept_rows[RowType: rows.ImageRow](
        self, step_name: rows.StepName[RowType], shard: str, image_ids: ImageIds = None
    ) -> dict[str, RowType]:
        """Return the kept rows by image id."""
        return {row["id"]: row for row in self.read_rows(step_name, shard, image_ids) if row.get("status") == KEPT}

    def read_labeled_images(self, shard: str, image_ids: ImageIds = None) -> list[dict[str, Any]]:
        """Return `ingest` rows with all `boxes`, the `human_boxes`, the `caption`, and any `drop_reason`."""
        step_name, classes, images = self.find_labeling_step(shard), list(self.concepts), []
        # Until `select` has run, show the rows that it will store, as exports do.
        is_computed = (
            step_name == rows.LABEL
            and shard in self.job_graph.fingerprints[rows.SELECT]
            and all(shard in self.current_paths[name] for name in (rows.INGEST, rows.LABEL))
        )
        includes_human_boxes = is_computed or step_name in (rows.MINE, rows.SELECT)
        box_rows = (
            compute_selection(self.job_graph, shard) if is_computed else self.read_rows(step_name, shard, image_ids)
        )
        box_rows_by_id = {row["id"]: row for row in box_rows}
        caption_rows = self.read_kept_rows(rows.POSTPROCESS_CAPTIONS, shard, image_ids)
        for image_id, image in self.read_kept_rows(rows.INGEST, shard, image_ids).items():
            box_row = box_rows_by_id.get(image_id, {})
            boxes = box_row.get("boxes", NO_BOXES)
            if not includes_human_boxes:
                boxes = merge_human_boxes(image, boxes, classes)
            was_dropped_by_select = step_name == rows.MINE and not box_row
            images.append(
                {
                    **image,
                    "shard": shard,
                    "file_name": image["name"],
                    "boxes": boxes,
                    "human_boxes": image["boxes"],
                    **build_caption_fields(image, caption_rows.get(image_id)),
                    "drop_reason": box_row.get("reason") or ("select dropped it" if was_dropped_by_select else ""),
                }
            )
        return images
