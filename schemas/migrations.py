"""Upgrades of runs from format 1, the first release's. Other modules see only the current format.

Stored files are upgraded in memory as they are read, so that opening a run never modifies it.
"""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .corrections import list_correction_files, read_corrections
from .io.directory_index import RUN_FILE
from .io.fingerprints import compute_fingerprint
from .io.object_store import is_bucket_path, open_bytes, read_bytes

type JsonObject = dict[str, Any]

# Each table maps format 1's name to the current one.
STEP_NAMES = {
    "fit": "calibrate",
    "review": "postprocess_captions",
    "taught": "list_base_classes",
    "pace": "benchmark_latency",
    "former": "predict_previous_classes",
}
PLAN_FIELDS = {
    "given": "requested_concepts_fingerprint",
    "words": "vocabulary_fingerprint",
    "fitted": "pinned_fingerprints",
    "pinned": "pinned_models",
    "remarks": "notes",
}
SHARD_FIELDS = {
    "images": "image_count",
    "validation_images": "val_image_count",
    "annotated_images": "annotated_image_count",
    "pixels": "pixel_fingerprint",
    "annotations": "annotation_fingerprint",
}
CONTENTS_FIELDS = {
    "classes": "has_classes",
    "texts": "has_texts",
    "boxes": "has_boxes",
    "detector": "is_native_detector",
}
TRIAL_FIELDS = {"files": "file_count", "all_files": "total_file_count"}
COLUMNS = {
    "kin": "related_class_ids",
    "owner": "class_index",
    "handicap": "logit_penalty",
    "trust": "class_weights",
    "plain": "is_upright_rgb",
    "capped": "is_saturated",
    "fractions": "has_normalized_boxes",
    "look": "perceptual_hash",
    "labeller": "labeler_seconds",
    "detector": "detector_seconds",
}

# Format 1 left these settings out of a fingerprint while they had these values.
TRAINING_DEFAULTS = {"backbone_learning_rate": 0.0, "human_share": None}
UNHASHED_DEFAULTS: dict[str, JsonObject] = {
    "train_rpn": TRAINING_DEFAULTS | {"background_weight": 0.25, "open_world": True},
    "train_grounder": TRAINING_DEFAULTS,
    "ground": {"concepts": "auto", "one_box": False, "sizes": []},
    "caption": {"attempts": 3, "image_size": 512, "min_words": 30, "use_existing": False},
    "select": {"ground_corners": 0.0, "ground_weight": 0.25}
    | {"masks": False, "mask_model": "facebook/sam2.1-hiera-tiny", "tighten": True},
    "propose": {"detectors": [], "grounders": []},
    "label": {"sample_images": 512},
    "train": TRAINING_DEFAULTS
    | {"head": "dense", "pseudo_labels": True, "encoder_weight": 0.0, "conditional_share": 0.0, "start_from": None}
    | {"mosaic": 0.5, "text_gates": True, "image_pooling": True, "dictionary_negatives": True}
    | {"text_learning_rate": 0.0, "text_layers": 1, "texts_a_step": 16}
    | {"box_loss_from": ["detection", "grounding", "labels"]},
    "evaluate": {"conditioned_k": 20, "intervals": True, "novel": None, "split": "val"},
}
# The settings that a step's fingerprint has gained since.
ADDED_SETTINGS = {
    "dictionary": ("embed.size", "embed.views", "embed.view_gain", "embed.view_size", "propose.detectors"),
    "shard": ("image_suffix",),
    "detect": ("llmdet.detector",),
}
# The publishing group of each file that was generated outside a step.
GENERATED_FILES = {"samples.jpg": "samples", "set-aside.json": "set-aside"} | dict.fromkeys(
    ("dataset/datacard.json", "dataset/SHA256SUMS", "dataset/DATACARD.md"), "card"
)


def _rename_keys(mapping: Mapping[str, Any], names: Mapping[str, str]) -> JsonObject:
    return {names.get(key, key): value for key, value in mapping.items()}


def _get_format_1_name(step_name: str) -> str:
    return next((old for old, new in STEP_NAMES.items() if new == step_name), step_name)


# Plans


def upgrade_plan(plan: JsonObject, run_directory: Path, recipes: Iterable[JsonObject]) -> JsonObject:
    """Return a format-1 plan in the current format, except for `upgrade_step_fingerprint`.

    `recipes` are the settings of the built-in recipes. The run's own was not stored, so the nearest stands for it.
    """
    settings = plan["request"]["settings"]
    # The default recipe has gained detectors, and another encoder. A stored run keeps its labellers.
    labellers = {"detectors": [], "grounders": []}
    stored_settings = settings | {"propose": settings["propose"] | labellers}

    def restore_labellers(recipe: JsonObject) -> JsonObject:
        encoder = recipe["embed"]["model"].replace("siglip2-base", "siglip-base")
        restored = {"propose": labellers, "embed": {"model": encoder}, "train_grounder": {"enabled": True}}
        return {section: values | restored.get(section, {}) for section, values in recipe.items()}

    def count_differences(recipe: JsonObject) -> int:
        return sum(recipe[section][key] != value for section in settings for key, value in settings[section].items())

    request = _rename_keys(plan["request"], {"more_sources": "additional_sources"})
    listings = [
        run_directory / f"stages/listing/{shard['name']}-{shard['annotations']}.parquet" for shard in plan["shards"]
    ]
    has_corrections = _includes_all_corrections(listings, run_directory)
    fields = {key: value for key, value in plan.items() if key not in ("format", "versions")}
    return _rename_keys(fields, PLAN_FIELDS) | {
        "notes": plan.get("remarks", []),
        "request": request
        | {"settings": stored_settings, "recipe_settings": min(map(restore_labellers, recipes), key=count_differences)},
        "contents": _rename_keys(plan["contents"], CONTENTS_FIELDS)
        | {"has_examples": any(concept.get("examples") for concept in plan["concepts"])},
        "shards": [
            _rename_keys(shard, SHARD_FIELDS)
            | {"test_image_count": 0, "listing_fingerprint": shard["annotations"], "content_fingerprint": None}
            for shard in plan["shards"]
        ],
        "trial": plan.get("trial") and _rename_keys(plan["trial"], TRIAL_FIELDS),
        "local_models": {},
        "step_fingerprints": {},
        "correction_files": list_correction_files(run_directory) if has_corrections else [],
        "correction_aliases": {},
        "automatic_split": not request["val"] and _has_automatic_split(plan, listings),
    }


def upgrade_step_fingerprint(
    plan: JsonObject, step_name: str, values: JsonObject, vocabulary: str | None
) -> JsonObject:
    """Return the version and fingerprint under which the format-1 `plan` stored a step whose settings are `values`."""
    old_name, old_values = _get_format_1_name(step_name), {}
    for path, value in values.items():
        if step_name == "calibrate":
            old_values = {"label": plan["request"]["settings"]["label"]}
        elif path == "llmdet" and not (value["image_weight"] or value["region_weight"]):
            old_values |= {"llmdet.enabled": True, "llmdet.detector_learning_rate": value["detector_learning_rate"]}
        elif defaults := UNHASHED_DEFAULTS.get(path):
            changed = {key: item for key, item in value.items() if (key, item) not in defaults.items()}
            old_values |= {path: changed} if changed else {}
        elif path not in ADDED_SETTINGS.get(step_name, ()):
            old_values[path] = value
    version = plan.get("versions", {}).get(old_name, 1)
    return {
        "step": step_name,
        "version": version,
        "value": compute_fingerprint(old_name, version, old_values, vocabulary),
    }


def find_step_directory(stages_directory: Path, step_name: str) -> Path:
    """Return a step's result directory, which keeps its format-1 name in a run that has it."""
    old_name = _get_format_1_name(step_name)
    has_old_name = old_name != step_name and (stages_directory / old_name).is_dir()
    return stages_directory / (old_name if has_old_name else step_name)


def _read_parquet(path: Path, columns: list[str]) -> list[JsonObject]:
    """Return those of `columns` that the file has."""
    with open_bytes(path) as source, pq.ParquetFile(source) as file:
        return file.read(columns, use_threads=False).to_pylist()


def _has_automatic_split(plan: JsonObject, listings: list[Path]) -> bool:
    """`ingest.holdout` took images in order of id, whereas a source's own split is unrelated to the ids."""
    validation_count = sum(shard["validation_images"] for shard in plan["shards"])
    if not validation_count or not listings[0].exists():
        return True
    splits = [row["split"] for row in _read_parquet(listings[0], ["split", "unreadable"]) if not row["unreadable"]]
    first_splits = set(splits[: min(3, math.ceil(validation_count / 2))])
    return plan["request"]["settings"]["ingest"]["holdout"] > 0 and first_splits == {"val"}


def _includes_all_corrections(listings: list[Path], run_directory: Path) -> bool:
    corrections = read_corrections(run_directory)
    for path in listings:
        for row in _read_parquet(path, ["id", "correction"]) if corrections and path.exists() else ():
            if expected := corrections.get(row["id"]):
                listed = row.get("correction") or {"complete": [], "boxes": []}
                corners = [tuple(box["xyxy"]) for box in listed["boxes"]]
                if len(listed["complete"]) != len(expected.complete) or corners != [box.xyxy for box in expected.boxes]:
                    return False
    return True


def find_model_identity(model_directory: Path, pinned_models: Mapping[str, str], run_directory: Path) -> str | None:
    """Return the `path@revision` that a format-1 run's fingerprints use for this local model, even if it has moved.

    The revision was a fingerprint of the name, size and modification time of every file in the directory.
    """
    files = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in model_directory.iterdir())
    plan_path = run_directory / RUN_FILE
    plan_time = plan_path.stat().st_mtime_ns if plan_path.exists() else 0
    revisions = compute_fingerprint(files), compute_fingerprint([file for file in files if file[2] <= plan_time])
    return next((name for name in pinned_models.values() if name.rpartition("@")[2] in revisions), None)


# Results and published files


def add_format_1_columns(columns: Iterable[str]) -> list[str]:
    """Return `columns` with the names that format 1 had for them."""
    columns = list(columns)
    return columns + [old for old, new in COLUMNS.items() if new in columns]


def upgrade_table(table: pa.Table) -> pa.Table:
    """Rename the columns, and fill in those that the earliest results lack. A missing box field takes its default."""
    if "trust" in table.column_names:
        weights = [
            entries and [_rename_keys(entry, {"trust": "weight"}) for entry in entries]
            for entries in table["trust"].to_pylist()
        ]
        table = table.set_column(table.column_names.index("trust"), "trust", pa.array(weights))
    if {"caption", "truncated"} <= set(table.column_names) and "origin" not in table.column_names:
        table = table.append_column("origin", pa.repeat("model", len(table)))
        table = table.append_column("attempts", pa.repeat(1, len(table)))
    renamed = table.rename_columns([COLUMNS.get(name, name) for name in table.column_names])
    return renamed.replace_schema_metadata(table.schema.metadata)


def upgrade_tar_statistics(statistics: JsonObject) -> JsonObject:
    """Format 1 had no tar per split."""
    return {"split": "mixed", **statistics}


def get_orientation(ingest_row: Mapping[str, Any], decode_orientation: Callable[[], int]) -> int:
    """Return an image's EXIF orientation, which format 1 did not store."""
    return ingest_row.get("orientation") or decode_orientation()


def read_tar_image(shard_results: Path, image_id: str) -> bytes | None:
    """Return an image's bytes from the run's tars: the reference for a correction that has no `pixel_hash`."""
    for result in shard_results.glob("*.parquet"):
        for row in _read_parquet(result, ["id", "tar", "image_offset", "image_size"]):
            if row["id"] == image_id:
                split, _, name = row["tar"].rpartition("/")
                tar = result.with_suffix("") / (name.replace(".", f".{split}.") if split else name)
                return read_bytes(tar, row["image_offset"], row["image_size"])
    return None


def list_unrecorded_files(run_directory: Path, directories: Mapping[str, str]) -> Iterator[tuple[str, str, list[Path]]]:
    """Yield the group and name of each file published without a manifest, and the files that it may be a copy of.

    `directories` maps each publishing step to the directory that it publishes to.
    """
    for step_name, directory in directories.items():
        originals: dict[str, list[Path]] = {}
        for path in find_step_directory(run_directory / "stages", step_name).glob("*/[!.]*"):
            if path.is_file() and path.parent.with_suffix(".parquet").exists():
                originals.setdefault(f"{directory}/{path.name}", []).append(path)
        yield from ((step_name, name, paths) for name, paths in originals.items())
    # These were hard links into the cache, so no unedited copy remains. The card's page was written before its JSON.
    page, card = (run_directory / "dataset" / name for name in ("DATACARD.md", "datacard.json"))
    is_page_edited = is_bucket_path(page) or (
        page.exists() and card.exists() and page.stat().st_mtime_ns > card.stat().st_mtime_ns
    )
    for name, group in GENERATED_FILES.items():
        if not (run_directory / name == page and is_page_edited):
            yield group, name, [run_directory / name]


def read_event_file_losses(training_directory: Path) -> Iterator[tuple[str, int, float]]:
    """Yield the tag, step and value of each scalar of a format-1 training, which logged only TensorBoard events."""
    for path in sorted(training_directory.glob("curves/events.out.tfevents.*")):
        from google.protobuf.message import DecodeError
        from tensorboardX.proto import event_pb2

        # A record is its length in 8 bytes, a checksum in 4, the event, and another checksum.
        data, start = path.read_bytes(), 12
        while start <= len(data) and (end := start + struct.unpack_from("<Q", data, start - 12)[0]) <= len(data):
            try:
                event = event_pb2.Event.FromString(data[start:end])  # pyright: ignore[reportAttributeAccessIssue]
            except DecodeError:  # truncated by a kill
                break
            yield from ((value.tag, event.step, value.simple_value) for value in event.summary.value)
            start = end + 16
