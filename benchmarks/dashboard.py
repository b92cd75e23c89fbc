"""Latency of each dashboard page on synthetic runs of 1,000,000 and 10,000 samples."""

import re
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import psutil
from common import COCO_ROOT, create_parser, read_classes

from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.planning.plan import Plan, RunRequest, ShardInfo, SourceContents
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.concepts import Concept
from lexidet.schemas.images.decoding import open_image
from lexidet.schemas.io.atomic import write_json
from lexidet.schemas.io.fingerprints import compute_content_id
from lexidet.schemas.records import DROPPED, Row, read_rows, write_result
from lexidet.schemas.settings import Settings
from lexidet.stages.evaluation.evaluate import EvaluateStep
from lexidet.stages.training.scalar_writer import ScalarWriter

SHARD_SIZE, VALIDATION_SHARD_COUNT, DISTINCT_SHARD_COUNT, TRAINING_STEP_COUNT, ROUND_COUNT = 512, 500, 8, 20_000, 3
# Per image: the boxes that score 0.1 or more in a default run on COCO.
MEAN_LABEL_COUNT, MEAN_CANDIDATE_COUNT = 6, 12
PAGES = {
    "Stages": "/",
    "Excluded images": "/excluded?stage=select",
    "Shards": "/shards",
    "Concepts": "/concepts",
    "Crops of the most frequent concept": "/concept?name=person",
    "Its crops below the threshold": "/concept?name=person&gallery=below_threshold",
    "Samples": "/samples",
    "Samples by concept, origin and score": "/samples?concept=person&origin=model&min_score=0.5&sort=uncertainty",
    "Samples with boxes below the threshold, page 100": "/samples?boxes=candidates&sort=boxes&page=100",
    "One sample": "/sample?shard=00001&id={id}",
    "One image": "/thumbnail?shard=00001&id={id}",
    "Thresholds": "/thresholds",
    "Evaluation": "/evaluation",
    "Errors": "/errors",
}


def generate_boxes(image: Row, classes: list[str], generator: np.random.Generator) -> Boxes:
    label_count, candidate_count = generator.poisson([MEAN_LABEL_COUNT, MEAN_CANDIDATE_COUNT])
    score = np.sort(
        np.hstack([generator.uniform(0.35, 1, label_count), generator.uniform(0.1, 0.35, candidate_count)])
    )[::-1].round(6)
    corners = np.sort(generator.random((len(score), 2, 2)), axis=1) * [image["width"], image["height"]]
    class_weights = 1 / np.arange(1, len(classes) + 1)
    names = generator.choice(classes, len(score), p=class_weights / class_weights.sum())
    return Boxes.from_xyxy(corners.round(2), name=names, score=score, confident=score >= 0.35, origin="label")


def generate_shard_rows(
    source_images: list[Row], classes: list[str], has_validation: bool, seed: int
) -> dict[str, list[Row]]:
    """Return each step's rows. The first image has human boxes and may be held out. `select` drops 1% of images."""
    generator = np.random.default_rng(seed)
    ids = [{"id": image["id"]} for image in source_images]
    labels = [{"id": image["id"], "boxes": generate_boxes(image, classes, generator)} for image in source_images]
    images = [
        {**image, "split": "train", "texts": [], "boxes": Boxes.from_xyxy(), "complete": []} for image in source_images
    ]
    human_boxes = labels[0]["boxes"][::2]
    images[0] |= {
        "split": "val" if has_validation else "train",
        "complete": classes,
        "boxes": Boxes.from_xyxy(human_boxes.xyxy, name=human_boxes.name),
    }
    dropped = {"status": DROPPED, "reason": "caption and boxes fit the image poorly (0.05)"}
    return {
        **dict.fromkeys(("propose", "embed", "caption", "shard"), ids),
        **dict.fromkeys(("label", "ground"), labels),
        "ingest": images,
        "postprocess_captions": [
            {**row, "caption": "word " * generator.integers(40, 120), "origin": "model"} for row in ids
        ],
        "select": [row | (dropped if index % 100 == 99 else {}) for index, row in enumerate(labels)],
        "detect": labels[:1],
        "benchmark_latency": [],
    }


def write_run(directory: Path, sample_count: int) -> None:
    """Write a synthetic run. Most shards are hard links to a few distinct ones, but the dashboard indexes each."""
    classes, shard_count, store = read_classes(), round(sample_count / SHARD_SIZE), RunStore(directory)
    source_images = [
        {"id": compute_content_id(path.read_bytes()), "name": path.name}
        | dict(zip(("width", "height"), open_image(path, 8).size, strict=True))
        for path in sorted((COCO_ROOT / "train").iterdir())[:SHARD_SIZE]
    ]
    validation_flags = [index % max(shard_count // VALIDATION_SHARD_COUNT, 1) == 0 for index in range(shard_count)]
    shards = [
        ShardInfo(
            name=f"{index:05d}",
            origin="source",
            image_count=SHARD_SIZE,
            val_image_count=int(has_validation),
            test_image_count=0,
            annotated_image_count=int(not has_validation),
            pixel_fingerprint="",
            listing_fingerprint="",
            content_fingerprint="",
            annotation_fingerprint="",
        )
        for index, has_validation in enumerate(validation_flags)
    ]
    plan = Plan(
        request=RunRequest(source=COCO_ROOT / "train", settings=Settings(), recipe_settings=Settings()),
        contents=SourceContents(has_classes=True, has_texts=False, has_boxes=True),
        concepts=[Concept(name=name) for name in classes],
        requested_concepts_fingerprint="",
        vocabulary_fingerprint="",
        roots={"source": COCO_ROOT / "train"},
        shards=shards,
        pinned_models={},
        local_models={},
        wordnet=None,
        step_fingerprints={},
        pinned_fingerprints={},
        notes=[],
        trial=None,
        correction_files=[],
        correction_aliases={},
        automatic_split=True,
    )
    store.initialize_directory()
    store.save_plan(plan)
    job_graph, first_shards = JobGraph(store), {}
    for index, (shard, has_validation) in enumerate(zip(job_graph.shards, validation_flags, strict=True)):
        steps = [step for step in job_graph.steps if shard in job_graph.fingerprints[step]]
        if (template_shard := first_shards.setdefault((index % DISTINCT_SHARD_COUNT, has_validation), shard)) == shard:
            rows = generate_shard_rows(source_images, classes, has_validation, index)
            for step in steps:
                write_result(job_graph.get_result_path(step, shard), rows[step], time.time(), 1)
        else:
            for step in steps:
                job_graph.get_result_path(step, shard).hardlink_to(job_graph.get_result_path(step, template_shard))
    for step in job_graph.steps.values():
        if step.scope == "run":
            write_result(job_graph.get_result_path(step.name), [], time.time(), 1)
    with closing(ScalarWriter(job_graph.get_result_path("train").with_suffix(""), 0)) as writer:
        for step in range(TRAINING_STEP_COUNT):
            writer.write_scalars(step, {"loss/box": 1 / (1 + step / 999)})
    rows = generate_shard_rows(source_images, classes, True, 0)
    predictions = dict.fromkeys(("labels", "detector"), {source_images[0]["id"]: rows["detect"][0]["boxes"]})
    report = EvaluateStep(job_graph.settings).build_report(rows["ingest"][:1], predictions, classes, [])
    write_json(job_graph.get_result_path("evaluate").with_suffix("") / "report.json", report)


def measure_pages(directory: Path, pause_seconds: float) -> dict[str, str]:
    """Return the slowest of `ROUND_COUNT` responses to each page, including the first. Reuse an existing index."""
    image_id = read_rows(JobGraph(RunStore(directory)).get_result_path("ingest", "00001"), ["id"])[1]["id"]
    command = [Path(sys.executable).with_name("lexidet"), "dashboard", directory, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            server, indexing_times = psutil.Process(process.pid), [(0.0, 0.0)]
            address = re.search(r"http://\S+", process.stdout.readline())[0]  # with the token, which sets a cookie
            client = httpx.Client(base_url=address.partition("/?")[0], timeout=600)

            def time_request(path: str) -> tuple[float, float]:
                """Return the wall seconds of one request, and the server's CPU seconds over all threads."""
                initial_cpu_seconds, response = sum(server.cpu_times()[:2]), client.get(path.format(id=image_id))
                return response.raise_for_status().elapsed.total_seconds(), sum(
                    server.cpu_times()[:2]
                ) - initial_cpu_seconds

            def format_slowest(times: list[tuple[float, float]]) -> str:
                return "{:.2f} s, CPU {:.2f} s".format(*np.max(times, axis=0))

            while client.get(address).is_error:
                time.sleep(0.2)
            measurements = {"From the command to the first page": f"{time.time() - server.create_time():.1f} s"}
            while "Reading the run" in client.get("/evaluation").text:
                time.sleep(pause_seconds)
                indexing_times.append(time_request([*PAGES.values()][len(indexing_times) % len(PAGES)]))
            measurements["CPU time until the index is complete"] = f"{sum(server.cpu_times()[:2]):.0f} s"
            measurements["Slowest page until then"] = format_slowest(indexing_times)
            measurements |= {
                title: format_slowest([time_request(path) for _ in range(ROUND_COUNT)]) for title, path in PAGES.items()
            }
            index_bytes = sum(path.stat().st_size for path in (directory / "cache").rglob("*.parquet"))
            memory = server.memory_info().rss
            return measurements | {"Index on disk": f"{index_bytes / 1e6:.0f} MB", "Memory": f"{memory / 1e6:.0f} MB"}
        finally:
            process.terminate()


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--pause", type=float, default=5, help="seconds between pages while the index is built")
    arguments, columns = parser.parse_args(), {}
    for sample_count in (arguments.samples // 100, arguments.samples):
        if not (run_directory := arguments.work / "dashboard" / str(sample_count)).exists():
            write_run(run_directory, sample_count)
        columns[f"{sample_count:,}"] = measure_pages(run_directory, arguments.pause)
    print("|", " | ".join(["Samples", *columns]), "|")
    for title in next(iter(columns.values())):
        print("|", " | ".join([title, *(column[title] for column in columns.values())]), "|")
