"""The data card: a data set's sources, models, settings and counts. It contains no timestamp and no local path."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from ...schemas import migrations, rows
from ...schemas.io.atomic import write_json, write_text
from ...schemas.io.fingerprints import compute_fingerprint
from ...schemas.io.format_version import PUBLIC_FORMAT_VERSION
from ...schemas.io.text import read_json
from ...schemas.run_layout import get_published_name
from ..graph.jobs import JobGraph
from ..graph.resolve import list_required_steps


def write_data_card(job_graph: JobGraph) -> list[Path]:
    """Write the Markdown and JSON cards, the tar checksums and the `datasets` configuration. Return their paths."""
    provenance = {
        "sources": _describe_sources(job_graph),
        "models": _describe_models(job_graph),
        "settings": _collect_settings(job_graph),
    }
    cache_key = compute_fingerprint(job_graph.fingerprints[rows.INDEX], provenance)
    directory = job_graph.store.cache_directory / "card" / cache_key
    file_names = "DATACARD.md", "datacard.json", "SHA256SUMS", ".huggingface.yaml"
    files = markdown_path, json_path, checksums_path, config_path = [directory / name for name in file_names]
    if not all(file.exists() for file in files):
        tar_statistics = {
            get_published_name(path.name.replace(".stats.json", ".tar")): migrations.upgrade_tar_statistics(
                read_json(path)
            )
            for shard in job_graph.fingerprints[rows.SHARD]
            for path in sorted(job_graph.get_result_path(rows.SHARD, shard).with_suffix("").glob("*.stats.json"))
        }
        card = {
            "format": PUBLIC_FORMAT_VERSION,
            **provenance,
            "counts": _aggregate_counts(job_graph, list(tar_statistics.values())),
        }
        write_text(markdown_path, _render_markdown(card))
        write_json(json_path, card)
        write_text(
            checksums_path, "".join(f"{tar['sha256']}  {name}\n" for name, tar in sorted(tar_statistics.items()))
        )
        write_text(config_path, _make_hugging_face_config(tar_statistics.keys(), job_graph.plan.contents.image_suffix))
    return files


def _make_hugging_face_config(tar_paths: Iterable[str], image_suffix: str) -> str:
    """Return the splits and column types for `datasets.load_dataset`, which would infer them from five samples."""
    directories = {str(PurePosixPath(path).parent) for path in tar_paths}
    data_files = [
        {"split": split, "path": str(PurePosixPath(directory, "[0-9]" * 5 + ".tar"))}
        for directory, split in ((".", "train"), ("val", "validation"), ("test", "test"))
        if directory in directories
    ]
    types = {image_suffix: "image", "json": "json", "txt": "string", "__key__": "string", "__url__": "string"}
    return yaml.safe_dump(
        {
            "configs": [{"config_name": "default", "data_files": data_files}],
            "dataset_info": {"features": [{"name": name, "dtype": dtype} for name, dtype in types.items()]},
        }
    )


def _describe_sources(job_graph: JobGraph) -> dict[str, Any]:
    shards = job_graph.list_shards("source")
    return {
        "names": [path.name for path in job_graph.plan.request.paths],
        "distinct_files": sum(shard.image_count for shard in shards),
        "images_fingerprint": compute_fingerprint([shard.pixel_fingerprint for shard in shards]),
        "annotations_fingerprint": compute_fingerprint([shard.annotation_fingerprint for shard in shards]),
    }


def _describe_models(job_graph: JobGraph) -> dict[str, dict[str, str | None]]:
    """Return each model's name and revision, by setting. The revision of a model on a remote server is unknown."""
    models = {}
    for step in list_required_steps(rows.SHARD, job_graph.steps):
        for setting in step.models or (["caption.model"] if step.uses_remote_server else []):
            for index, model in enumerate(job_graph.settings.list_models(setting)):
                name, _, revision = model.rpartition("@")
                key = f"{setting}.{index + 1}" if index else setting
                models[key] = {"name": _redact_paths(name or revision), "revision": revision if name else None}
    return models


def _collect_settings(job_graph: JobGraph) -> dict[str, Any]:
    """Return the settings that determine the content of the tars, by `section.key`."""
    values = {}
    for path in (
        "ingest",
        *(path for step in list_required_steps(rows.SHARD, job_graph.steps) for path in step.settings),
    ):
        name, _, key = path.partition(".")
        section = getattr(job_graph.settings, name)
        for field_name, value in section.model_dump(mode="json").items():
            if field_name == key or not (key or field_name in section.not_fingerprinted or field_name == "model"):
                values[f"{name}.{field_name}"] = _redact_paths(value)
    return dict(sorted(values.items()))


def _redact_paths(value: Any) -> Any:
    """Return `value` with each absolute path reduced to its last component, since cards are shared."""
    if isinstance(value, list):
        return [_redact_paths(item) for item in value]
    if isinstance(value, dict):
        return {key: _redact_paths(item) for key, item in value.items()}
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def _aggregate_counts(job_graph: JobGraph, tars: list[dict[str, Any]]) -> dict[str, Any]:
    totals = {key: sum(tar[key] for tar in tars) for key in ("images", "bytes", "boxes", "images_without_boxes")}
    word_count = sum(tar["mean_caption_words"] * tar["images"] for tar in tars)
    counters = {key: Counter() for key in ("images_by_split", "captions", "boxes_by_origin", "boxes_by_class")}
    for tar in tars:
        counters["images_by_split"][tar["split"]] += tar["images"]
        for key, counter in counters.items():
            counter.update(tar.get(key, {}))
    stages = [
        step.name
        for step in list_required_steps(rows.SHARD, job_graph.steps)
        if step.name == step.stage and step.scope != "run"
    ]
    status = job_graph.get_status()
    return {
        "tars": len(tars),
        **totals,
        "mean_caption_words": round(word_count / max(totals["images"], 1), 1),
        **{key: dict(counter.most_common()) for key, counter in counters.items()},
        "stages": {stage: {key: status[stage][key] for key in ("kept", "dropped", "failed")} for stage in stages},
    }


def _render_markdown(card: dict[str, Any]) -> str:
    counts = dict(card["counts"])
    tables = {
        "Sources": card["sources"],
        "Images, by split": counts.pop("images_by_split"),
        "Images, by stage": counts.pop("stages"),
        "Captions": counts.pop("captions"),
        "Boxes, by origin": counts.pop("boxes_by_origin"),
        "Models": card["models"],
        "Settings": card["settings"],
        "Boxes, by class": counts.pop("boxes_by_class"),
    }
    lines = [
        "# Data card",
        "",
        "WebDataset tars of (image, grounding text, boxes, caption), made by Lexidet. Boxes whose origin is not",
        "`human` are model-labelled, and so are captions whose origin is `model`. The images, and the source's own",
        "boxes and texts, keep their authors' licences. `sha256sum --check SHA256SUMS` verifies the tars.",
    ]
    for title, values in {"Totals": counts, **tables}.items():
        # An indented code block, so that no name or prompt is interpreted as Markdown or HTML.
        entries = (f"    {' '.join(key.split())}: {json.dumps(values[key], ensure_ascii=False)}" for key in values)
        lines += ["", f"## {title}", "", *entries]
    return "\n".join(lines) + "\n"
