"""The time from human input to new labels: importing corrections and resuming, and each page of verdicts.

The photos are copies of one domain's, with distinct bytes. They share its stored vectors, so no model runs on them.
"""

import json
import shutil
import subprocess
import sys
import time
import zipfile
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from common import DATA_ROOT, create_parser, describe_machine, link_images, read_classes, read_human_boxes
from human_input import simulate_verdict
from model_cache import BASE_SETTINGS, run_with_cache

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas import rows
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.records import write_result

CORRECTED_IMAGE_COUNT, PAGE_COUNT = 10, 10


def get_original_name(name: str) -> str:
    return name.rpartition("+")[2]


def create_run(root: Path, directory: Path, photo_count: int) -> Path:
    paths, classes = sorted((root / "val").iterdir()), read_classes(root)
    originals = run_with_cache(link_images(directory / "photos-val", paths), directory / "evidence-val", classes, {})
    source, run = directory / "copies" / "photos", directory / "copies" / "run"
    shutil.rmtree(source.parent, ignore_errors=True)
    source.mkdir(parents=True)
    for index, path in enumerate(islice(cycle(paths), photo_count)):
        (source / f"{index}+{path.name}").write_bytes(path.read_bytes() + str(index).encode())
    settings = {key: BASE_SETTINGS[key] for key in ("ingest.holdout", "caption.enabled")}
    lexidet.run(source, run, classes, until="dictionary", settings=settings | {"ray.executor": "local"}, quiet=True)
    lexidet.resume(run, until="ingest", quiet=True)
    plan = RunStore(run).load_plan()
    job_graph = JobGraph(RunStore(run), plan.model_copy(update={"pinned_models": originals.plan.pinned_models}))
    for step in (rows.PROPOSE, rows.EMBED):
        rows_by_name = {
            image["name"]: row
            for shard in originals.shards
            for image, row in zip(
                originals.read_rows(rows.INGEST, shard), originals.read_rows(step, shard), strict=True
            )
        }
        for shard in job_graph.shards:
            images = job_graph.read_rows(rows.INGEST, shard)
            copies = [rows_by_name[get_original_name(image["name"])] | {"id": image["id"]} for image in images]
            write_result(job_graph.get_result_path(step, shard), copies, 0, 0)
    lexidet.resume(run, until="select", settings={"ray.executor": "auto"}, quiet=True)
    return run


def time_command(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("lexidet"), *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def write_corrections(run: Path, truth: dict[str, Boxes]) -> Path:
    """Export a review batch, and return it as CVAT would with the human boxes."""
    time_command("review", run, "--to", batch := run.with_name("batch"), "--count", CORRECTED_IMAGE_COUNT)
    coco = json.loads(zipfile.ZipFile(batch / "cvat.zip").read("annotations/instances_default.json"))
    job_graph, category_ids = JobGraph(RunStore(run)), {entry["name"]: entry["id"] for entry in coco["categories"]}
    names = {row["id"]: row["name"] for shard in job_graph.shards for row in job_graph.read_rows(rows.INGEST, shard)}
    coco["annotations"] = [
        {"image_id": image["id"], "category_id": category_ids[name], "bbox": bbox}
        for image in coco["images"]
        for boxes in [truth[get_original_name(names[image["file_name"].split("-")[1]])]]
        for name, bbox in zip(boxes.name, boxes.xywh.tolist(), strict=True)
    ]
    (path := run.with_name("corrected.json")).write_text(json.dumps(coco))
    return path


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--domain", default="aquarium")
    parser.add_argument("--photos", type=int, default=1000)
    arguments = parser.parse_args()
    root = DATA_ROOT / "domains" / arguments.domain
    truth = {Path(name).name: boxes for name, boxes in read_human_boxes(root / "instances_val.json").items()}
    run = create_run(root, arguments.work / root.name, arguments.photos)
    idle_seconds = time_command("resume", run, "--until", "label")
    import_seconds = time_command("review", run, "--from", write_corrections(run, truth))
    resume_seconds = time_command("resume", run, "--until", "label")
    print(describe_machine(), f"{arguments.photos} photos", sep="; ")
    print(f"import {import_seconds:.1f} s, relabel {resume_seconds:.1f} s; a resume with no work {idle_seconds:.1f} s")
    verifier, page_seconds, crops = lexidet.Verifier(run), [], []
    for name in islice(cycle(read_classes(root)), PAGE_COUNT + 1):
        start = time.perf_counter()
        verifier.add_verdicts(simulate_verdict(crop, truth[get_original_name(crop.file_name)]) for crop in crops)
        crops, _ = verifier.select_crops(name), verifier.estimate_classes()
        page_seconds.append(time.perf_counter() - start)
    first, *later = page_seconds
    print(f"first page {first:.1f} s; each later one {np.median(later):.1f} s, at most {max(later):.1f} s")


if __name__ == "__main__":
    main()
