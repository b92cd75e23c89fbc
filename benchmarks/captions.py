"""Captioning on a vLLM server: throughput against plain requests, and the effect of cleaning on the captions."""

import base64
import io
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from common import (
    COCO_ROOT,
    create_parser,
    format_interval,
    link_images,
    read_classes,
    read_human_boxes,
    sample_images,
)
from PIL import Image

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.captions import REPETITION_PENALTY
from lexidet.schemas.concepts import Concept
from lexidet.schemas.records import KEPT, Row, read_job_statistics, read_rows
from lexidet.schemas.settings import CaptionSettings, Settings
from lexidet.stages.captioning.validation import count_words
from lexidet.stages.dictionary.concept_mining import MentionFinder, remove_non_visible_mentions
from lexidet.stages.dictionary.lexicon import ConceptLexicon


def measure_plain_requests(settings: CaptionSettings, image_paths: list[Path], concurrency: int) -> tuple[float, float]:
    """Return captions and tokens per second, for requests whose bodies are built before timing starts."""
    bodies = []
    for path in image_paths:
        image = Image.open(path).convert("RGB")
        image.thumbnail((settings.image_size,) * 2)
        image.save(encoded := io.BytesIO(), "JPEG", quality=92)
        url = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": settings.prompt}]
        sampling = {"temperature": 0, "max_tokens": settings.max_tokens, "repetition_penalty": REPETITION_PENALTY}
        bodies.append({"model": settings.model, "messages": [{"role": "user", "content": content}], **sampling})
    with httpx.Client(base_url=settings.servers[0], timeout=900) as client, ThreadPoolExecutor(concurrency) as pool:
        start_time = time.perf_counter()
        responses = list(pool.map(lambda body: client.post("chat/completions", json=body).raise_for_status(), bodies))
        seconds = time.perf_counter() - start_time
    return len(image_paths) / seconds, sum(
        response.json()["usage"]["completion_tokens"] for response in responses
    ) / seconds


def run_captioning(image_paths: list[Path], directory: Path, settings: dict[str, Any]) -> JobGraph:
    source = link_images(directory / "photos", image_paths)
    lexidet.run(source, directory / "run", read_classes(), until="caption", settings=settings, quiet=True)
    return JobGraph(RunStore(directory / "run"))


def benchmark_speed(overrides: dict[str, Any], image_paths: list[Path], directory: Path) -> None:
    """Compare throughput at one request per image. The server must not cache prefixes or images."""
    settings = Settings().apply_overrides(overrides).caption
    measure_plain_requests(settings, image_paths[:1], 1)  # warm-up
    shutil.rmtree(directory, ignore_errors=True)
    job_graph = run_captioning(
        image_paths, directory, {**overrides, "caption.attempts": 1, "caption.similarity": False}
    )
    job_statistics = [read_job_statistics(job_graph.get_result_path("caption", shard)) for shard in job_graph.shards]
    step_rate = len(image_paths) / (
        max(job.started + job.seconds for job in job_statistics) - min(job.started for job in job_statistics)
    )
    print(
        f"lexidet, {len(job_graph.shards)} shards, "
        f"{settings.concurrency} concurrent requests: {step_rate:.3f} captions/s"
    )
    for title, paths, concurrency in [
        ("all at once", image_paths, len(image_paths)),
        ("one at a time", image_paths[:8], 1),
    ]:
        rate, token_rate = measure_plain_requests(settings, paths, concurrency)
        print(
            f"plain requests, {title}: {rate:.3f} captions/s, "
            f"{token_rate:.0f} tokens/s; lexidet is {step_rate / rate:.2f}x"
        )


def benchmark_quality(overrides: dict[str, Any], image_paths: list[Path], directory: Path) -> None:
    job_graph, classes = run_captioning(image_paths, directory, overrides), read_classes()

    def read_step_rows(step: str) -> dict[str, Row]:
        return {
            row["id"]: row for shard in job_graph.shards for row in read_rows(job_graph.get_result_path(step, shard))
        }

    images = read_step_rows("ingest")
    generated = read_step_rows("caption")
    cleaned = read_step_rows("postprocess_captions")
    kept = [row for row in cleaned.values() if row["status"] == KEPT]
    flags_by_title = {
        "truncated": [row["truncated"] for row in generated.values()],
        "regenerated": [row["attempts"] > 1 for row in generated.values()],
        "still faulty": [bool(row["fault"]) for row in generated.values()],
        "cleaned of speculation": [row["words_removed"] > 0 for row in cleaned.values()],
    }
    print(f"{len(kept)} of {len(images)} images have a caption")
    print(", ".join(f"{title} {np.mean(flags):.1%}" for title, flags in flags_by_title.items()))
    print(f"mean similarity {np.mean([row['similarity'] for row in kept]):.3f}")

    ground_truth = read_human_boxes(COCO_ROOT / "instances_val.json")
    coco = json.loads((COCO_ROOT / "captions_val.json").read_text())
    captions_by_id = {entry["image_id"]: entry["caption"] for entry in coco["annotations"]}
    human_captions = {image["file_name"]: captions_by_id[image["id"]] for image in coco["images"]}
    lexicon = ConceptLexicon.from_settings(job_graph.settings.dictionary)
    find_mentions = MentionFinder(lexicon, lexicon.add_definitions([Concept(name=name) for name in classes]))
    sample_indices = np.random.default_rng(0).integers(len(images), size=(2000, len(images)))  # shared, so paired
    precision_draws = {}
    for title, texts in {
        "before cleaning": {key: row["first_reply"] for key, row in generated.items()},
        "after cleaning": {key: cleaned.get(key, {}).get("caption", "") for key in images},
        "one human caption": {key: human_captions[image["name"]] for key, image in images.items()},
    }.items():
        mentioned = [
            {classes[index] for index in find_mentions([remove_non_visible_mentions(texts[key])])} for key in images
        ]
        present = [set(ground_truth[image["name"]].name) for image in images.values()]
        correct_counts = np.array([len(actual & expected) for actual, expected in zip(mentioned, present, strict=True)])
        mention_counts = np.array(list(map(len, mentioned)))
        precision_draws[title] = 100 * correct_counts[sample_indices].sum(1) / mention_counts[sample_indices].sum(1)
        print(
            f"{title}: {np.mean([count_words(text) for text in texts.values()]):.0f} words; "
            f"{mention_counts.sum()} objects mentioned, "
            f"{correct_counts.sum() / mention_counts.sum():.1%} {format_interval(precision_draws[title])} precision; "
            f"{correct_counts.sum() / sum(map(len, present)):.1%} recall"
        )
    change = precision_draws["after cleaning"] - precision_draws["before cleaning"]
    print(f"cleaning changes precision by {change.mean():+.1f} {format_interval(change, '+')} points")


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("measure", choices=["speed", "quality"])
    parser.add_argument("server", help="the address of a vLLM server with the default caption.model")
    parser.add_argument("--photos", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=CaptionSettings().max_tokens)
    arguments = parser.parse_args()
    image_paths = [
        COCO_ROOT / "val" / name
        for name in sample_images(read_human_boxes(COCO_ROOT / "instances_val.json"), arguments.photos)
    ]
    benchmark = benchmark_speed if arguments.measure == "speed" else benchmark_quality
    overrides = {"caption.servers": arguments.server, "caption.max_tokens": arguments.max_tokens}
    benchmark(overrides, image_paths, arguments.work / f"captions-{arguments.measure}-{len(image_paths)}")
