"""The `shard` step, beside `tar` and a plain `webdataset.ShardWriter` loop that decodes and encodes. One core each."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import webdataset
from common import COCO_ROOT, create_parser
from PIL import Image

import lexidet
from lexidet.pipeline.execution.local_executor import LocalExecutor
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.records import read_kept_rows, write_result

CANDIDATE_COUNT = 100  # synthetic boxes per image, so that no model has to run
ROUND_COUNT = 3


def prepare_run(directory: Path) -> JobGraph:
    """Ingest coco/val, and write `select` results that hold its human boxes and synthetic candidates."""
    settings = {"caption.enabled": False, "ingest.shard_size": 250}
    lexidet.run(COCO_ROOT / "instances_val.json", directory, until="ingest", settings=settings, quiet=True)
    job_graph, generator = JobGraph(RunStore(directory)), np.random.default_rng(0)
    for shard in job_graph.shards:
        rows = []
        for image in read_kept_rows(job_graph.get_result_path("ingest", shard)):
            scores = dict(
                zip(("score", "objectness", "name_score"), generator.random((3, CANDIDATE_COUNT)).round(6), strict=True)
            )
            corners = (400 * generator.random((CANDIDATE_COUNT, 4))).round(2)
            candidates = Boxes.from_xyxy(corners, name="person", origin="label", confident=False, **scores)
            rows.append({"id": image["id"], "boxes": Boxes.concatenate([image["boxes"], candidates])})
        write_result(job_graph.get_result_path("select", shard), rows, 0, 0)
    return job_graph


def main(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    job_graph = prepare_run(directory / "run")
    step, root = job_graph.steps["shard"], job_graph.plan.roots["source"]
    images = [
        image for shard in job_graph.shards for image in read_kept_rows(job_graph.get_result_path("ingest", shard))
    ]
    boxes = {
        row["id"]: row["boxes"]
        for shard in job_graph.shards
        for row in read_kept_rows(job_graph.get_result_path("select", shard))
    }
    records = {key: value.to_records() for key, value in boxes.items()}

    def run_shard_step() -> None:
        LocalExecutor(job_graph, [step]).run_step(step)

    def run_shard_writer() -> None:
        with webdataset.ShardWriter(str(directory / "plain-%05d.tar"), maxcount=250, verbose=0) as writer:
            for image in images:
                pixels = Image.open(root / image["name"]).convert("RGB")
                writer.write({"__key__": image["id"], "jpg": pixels, "json": records[image["id"]], "txt": ""})

    def run_tar() -> None:
        subprocess.run(
            ["tar", "-cf", directory / "plain.tar", "-C", root, *(image["name"] for image in images)], check=True
        )

    def time_call(function: Callable[[], None]) -> float:
        shutil.rmtree(job_graph.store.get_step_directory(step.name), ignore_errors=True)  # makes every job pending
        os.sync()  # so that no timing includes an earlier one's writes
        start_time = time.perf_counter()
        function()
        return time.perf_counter() - start_time

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    seconds = np.array(
        [[time_call(function) for function in (run_shard_step, run_shard_writer, run_tar)] for _ in range(ROUND_COUNT)]
    )
    for title, column in zip(("shard", "ShardWriter loop", "tar"), seconds.T, strict=True):
        ratios = column / seconds[:, 0]
        print(
            f"{title}: {len(images) / np.median(column):.0f} images/s; takes {np.median(ratios):.2f}x shard's time "
            f"({ratios.min():.2f} to {ratios.max():.2f})"
        )


if __name__ == "__main__":
    main(create_parser(__doc__).parse_args().work / "shard")
