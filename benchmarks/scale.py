"""Orchestration overhead, with tiny models: scaling with the image count, 10,000 shards, and a second worker."""

import multiprocessing
import os
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import create_parser, describe_machine
from costs import measure_command, remove_directory
from PIL import Image
from random_models import generate_images, save_models

from lexidet.models.encoders.region_encoder import ImageTextEncoder, Regions
from lexidet.models.proposers.base import load_proposer
from lexidet.models.runtime.views import to_view
from lexidet.pipeline.graph.jobs import JobGraph, compute_wall_seconds
from lexidet.pipeline.planning.plan import RunRequest
from lexidet.pipeline.planning.planner import make_plan, read_inputs
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.images.decoding import open_image
from lexidet.schemas.records import write_result
from lexidet.schemas.settings import Settings

SMALL_SETTINGS = {
    "propose.size": 64,
    "embed.size": 64,
    "embed.views": 0,
    "caption.enabled": False,
    "ground.enabled": False,
}


def write_noise_images(root: Path, count: int) -> Path:
    """Return a directory of `count` distinct 32-pixel JPEGs, 1,000 per subdirectory."""
    directory, generator = root / f"noise-{count}", np.random.default_rng(0)
    if not (last_path := directory / f"{(count - 1) // 1000}/{count - 1}.jpg").exists():
        for index in range(count):
            (directory / str(index // 1000)).mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(generator.integers(0, 256, (32, 32, 3), np.uint8))
            image.save(directory / f"{index // 1000}/{index}.jpg")
    return last_path.parents[1]


def benchmark_growth(arguments: Namespace, settings: dict[str, Any]) -> None:
    costs = []
    for count in (arguments.images, 10 * arguments.images):
        run_directory = remove_directory(arguments.work / "growth")
        command = (
            "run",
            write_noise_images(arguments.work, count),
            "--classes",
            "cat,dog",
            "--out",
            run_directory,
            "--until",
            arguments.until,
        )
        costs.append(cost := measure_command(*command, settings=settings | {"ingest.shard_size": 512}))
        print(f"{count} images, until {arguments.until}: {cost.seconds:.0f} s; {cost.cpu_seconds.total():.0f} CPU s")
        for role, seconds in cost.cpu_seconds.items():
            print(f"  {role}: {seconds:.1f} CPU s, {cost.peak_memory[role] / 1e6:.0f} MB")
    small_cost, large_cost = costs
    driver_memory = [cost.peak_memory["command"] + cost.peak_memory["driver"] for cost in costs]
    print(
        f"ten times the images: {large_cost.seconds / small_cost.seconds:.1f}x the time, "
        f"{large_cost.cpu_seconds.total() / small_cost.cpu_seconds.total():.1f}x"
    )
    print(f"the CPU time, and {driver_memory[1] / driver_memory[0]:.2f}x the memory of the command and its driver")


def benchmark_shards(arguments: Namespace, settings: dict[str, Any]) -> None:
    """Time `status` and a dry run on 10,000 shards, whose results are hard links to one empty result."""
    store = RunStore(remove_directory(arguments.work / "shards"))
    run_settings = Settings().apply_overrides(settings | {"ingest.shard_size": 1})
    request = RunRequest(
        source=write_noise_images(arguments.work, 10_000),
        class_names=["cat"],
        settings=run_settings,
        recipe_settings=run_settings,
    )
    store.initialize_directory()
    store.save_plan(make_plan(store, request, read_inputs(store, request, []), [], allow_missing=False))
    job_graph = JobGraph(store)
    for step in job_graph.steps.values():
        first, *others = (job_graph.get_result_path(step.name, shard) for shard in job_graph.fingerprints[step.name])
        write_result(first, [], 0, 0)
        for result in others:
            os.link(first, result)
        job_graph.verify_results(step)
    print(f"{len(job_graph.shards)} shards, {sum(map(len, job_graph.fingerprints.values()))} results")
    for command in (("status", store.directory), ("resume", store.directory, "--dry-run")):
        costs = sorted((measure_command(*command) for _ in range(3)), key=lambda cost: cost.seconds)
        print(f"  {' '.join([command[0], *command[2:]])}: {costs[1].seconds:.2f} s, the median of three")


def benchmark_workers(arguments: Namespace, settings: dict[str, Any]) -> None:
    directory, size_overrides = arguments.work / "crops", {"propose.size": 640}
    if not (directory / "999.jpg").exists():
        directory.mkdir(exist_ok=True)
        for index, image in enumerate(generate_images(1000, (640, 480))):
            image.save(directory / f"{index}.jpg", quality=90)

    def time_workers(actors: int) -> float:
        run_directory = remove_directory(arguments.work / "workers")
        overrides = {"ray.actors": actors, "ray.cpus": 1, **size_overrides}
        command = "run", directory, "--classes", "cat", "--out", run_directory, "--until", "embed"
        measure_command(*command, settings=settings | overrides, pin_workers=True)
        job_graph = JobGraph(RunStore(run_directory))
        return compute_wall_seconds(
            [
                job
                for name in ("propose", "embed")
                for job in job_graph.load_result_entries(job_graph.steps[name]).values()
            ]
        )

    def measure_bare_rate(process_count: int) -> float:
        loops = [
            (core, directory, settings | size_overrides) for core in sorted(os.sched_getaffinity(0))[:process_count]
        ]
        with multiprocessing.get_context("spawn").Pool(process_count) as pool:
            return sum(1 / seconds for seconds in pool.starmap(time_pinned_loop, loops))

    rounds = [
        (time_workers(1) / time_workers(2), measure_bare_rate(2) / measure_bare_rate(1)) for _ in range(7)
    ]  # single rounds differ by 10%
    print("propose and embed on 1,000 images: the throughput ratio of two processes to one")
    for title, ratios in zip(
        ("one-core workers", "bare loops, with no Ray or Prefect"), np.array(rounds).T, strict=True
    ):
        print(f"  {title}: median {np.median(ratios):.2f}x of {np.sort(ratios).round(2)}")


def time_pinned_loop(core: int, directory: Path, settings: dict[str, Any]) -> float:
    os.sched_setaffinity(0, [core])
    torch.set_num_threads(1)
    resolved = Settings().apply_overrides(settings)
    proposer, encoder = load_proposer(resolved.propose.model or "", resolved.propose), ImageTextEncoder(resolved.embed)
    views = [to_view(open_image(path).pixels, encoder.device) for path in sorted(directory.iterdir())[:500]]
    start_time = time.perf_counter()
    for view in views:
        ((boxes, objectness),) = proposer.propose_batch([view])
        encoder.embed_regions([Regions(view, boxes.numpy(), objectness.numpy())])
    return (time.perf_counter() - start_time) / len(views)


def main() -> None:
    benchmarks = {"growth": benchmark_growth, "shards": benchmark_shards, "workers": benchmark_workers}
    parser = create_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--images", type=int, default=20_000, help="the smaller of the two sources")
    parser.add_argument("--until", default="shard", metavar="STAGE")
    arguments = parser.parse_args()
    settings = SMALL_SETTINGS | save_models(arguments.work / "tiny-models", tiny=True)
    print(describe_machine())
    for name in arguments.parts:
        benchmarks[name](arguments, settings)


if __name__ == "__main__":
    main()
