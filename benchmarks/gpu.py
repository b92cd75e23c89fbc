"""Default labelling through the command on this machine's best device, beside a bare loop and the stock loop.

The models have the default ones' shapes and random weights, so nothing is downloaded.
"""

import io
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import create_parser, describe_machine
from random_models import generate_images, save_detector, save_models
from stock_loop import StockLoop, time_per_image
from throughput import compute_sustained_rate, print_step_times, time_command, write_copies

from lexidet.models.runtime.adaptive_batch import get_image_batch_size
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.schemas import rows
from lexidet.stages.labelling.embed import EmbedStep
from lexidet.stages.labelling.propose import ProposeStep
from lexidet.stages.labelling.tensors import load_view

CLASS_NAMES = [f"w{index}" for index in range(80)]
# Image sizes, at approximately their frequencies in COCO.
IMAGE_SIZES = [(640, 480)] * 6 + [(640, 427)] * 8 + [(480, 640)] * 2 + [(427, 640)] * 2 + [(612, 612), (640, 360)]
DISTINCT_IMAGE_COUNT = 200
STOCK_CROP_COUNT = 7  # the boxes in an average COCO photo


def encode_images(count: int) -> list[bytes]:
    files = []
    for image in generate_images(count, *IMAGE_SIZES):
        image.save(buffer := io.BytesIO(), "JPEG", quality=90)
        files.append(buffer.getvalue())
    return files


def time_bare_loop(job_graph: JobGraph) -> float:
    """Return the seconds per image of the networks alone, on inputs of one shard that are already on the device."""
    proposer, embedder = ProposeStep(job_graph.settings), EmbedStep(job_graph.settings)
    job = job_graph.create_job(job_graph.steps[rows.PROPOSE], next(iter(job_graph.shards)))
    images, finder, calls = job.read_rows(rows.INGEST), proposer.candidate_finder, list[Callable[[], Any]]()
    view_counts = {}

    def record_calls(owner: Any, name: str, title: str) -> None:
        function, view_counts[title] = getattr(owner, name), 0

        def call_and_record(views: Any) -> Any:
            calls.append(partial(function, views))
            view_counts[title] += len(views) / len(images)
            return function(views)

        setattr(owner, name, call_and_record)

    record_calls(proposer.proposer, "_decode_queries", "DETR")
    record_calls(finder.detectors[0].grounder, "_encode_pixels", "OWL")
    record_calls(embedder.encoder.dual_encoder.patch_encoder, "encode_patches", "SigLIP")
    load_pixels = partial(load_view, job, settings=proposer.settings, device=proposer.device)
    for batch, views in job.iterate_batches(images, load_pixels, get_image_batch_size(proposer.device)):
        embedder.run_batch(batch, views, proposer.propose_boxes(job, batch, views, finder.list_prompts(job), None))
    print("Views an image:", ", ".join(f"{title} {count:.1f}" for title, count in view_counts.items()))
    synchronize = torch.cuda.synchronize if proposer.device.type == "cuda" else lambda: None
    with torch.inference_mode():
        synchronize()
        start_time = time.perf_counter()
        for call in calls:
            call()
        synchronize()
    return (time.perf_counter() - start_time) / len(images)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--photos", type=int, default=20_480)
    parser.add_argument("--tiny", action="store_true", help="tiny models, to test the benchmark itself")
    parser.add_argument("--set", action="append", default=[], metavar="stage.key=value")
    arguments = parser.parse_args()
    directory: Path = arguments.work / "gpu"
    shutil.rmtree(directory, ignore_errors=True)
    settings = save_models(directory / "models", arguments.tiny) | save_detector(directory / "models", arguments.tiny)
    settings["ray.executor"] = "processes"
    paths = write_copies(
        directory / "photos", encode_images(min(arguments.photos, DISTINCT_IMAGE_COUNT)), arguments.photos
    )
    print(f"{describe_machine()}; torch {torch.__version__}; {'tiny' if arguments.tiny else 'full-size'} models")
    options = (f"--set={assignment}" for assignment in arguments.set)
    seconds, job_graph = time_command(directory / "photos", directory / "run", CLASS_NAMES, settings, *options)
    print_step_times(job_graph, len(paths))
    bare_rate, stock_loop = 1 / time_bare_loop(job_graph), StockLoop(job_graph.settings, CLASS_NAMES, STOCK_CROP_COUNT)
    stock_rate = 1 / time_per_image(stock_loop.label_image, paths[: len(paths) // 200 + 1])
    print(f"bare loop: {bare_rate:.1f} images a second; stock loop: {stock_rate:.1f}")
    for title, rate in (("from start to exit", len(paths) / seconds), ("sustained", compute_sustained_rate(job_graph))):
        print(
            f"{title}: {rate:.1f} images a second, {rate / bare_rate:.0%} of the bare loop, "
            f"{rate / stock_rate:.1f}x the stock loop"
        )


if __name__ == "__main__":
    main()
