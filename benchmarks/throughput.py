"""Shared by the speed benchmarks: large sources made of a few JPEGs, and the timing of `lexidet run` on them."""

import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore


def write_copies(directory: Path, files: Sequence[bytes], count: int) -> list[Path]:
    """Write `count` JPEGs that cycle through `files`. Bytes after its end give each copy an id of its own."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        if not path.exists():
            path.write_bytes(files[index % len(files)] + str(index).encode())
    return paths


def time_command(
    source: Path, run: Path, classes: list[str], settings: Mapping[str, Any], *options: str, **process_options: Any
) -> tuple[float, JobGraph]:
    """Return the seconds, from start to exit, in which the command labels `source` and writes its tars."""
    shutil.rmtree(run, ignore_errors=True)
    command = [sys.executable, "-c", "import sys; from lexidet.cli.main import main; sys.exit(main())", "run", source]
    command += ["--out", run, "--classes", ",".join(classes), "--until=shard", "--set=caption.enabled=false", *options]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    start_time = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **process_options)
    return time.perf_counter() - start_time, JobGraph(RunStore(run))


def print_step_times(job_graph: JobGraph, image_count: int) -> None:
    """Print the time that each step's workers spent on an image, and when they were active."""
    jobs = {name: job_graph.load_result_entries(step).values() for name, step in job_graph.steps.items()}
    origin = min(job.started for entries in jobs.values() for job in entries)
    for name, entries in jobs.items():
        if entries:
            start, end = min(job.started for job in entries), max(job.started + job.seconds for job in entries)
            milliseconds = 1000 * sum(job.seconds for job in entries) / image_count
            print(f"  {name:<12}{milliseconds:9.2f} ms an image, from {start - origin:.0f} to {end - origin:.0f} s")


def compute_sustained_rate(job_graph: JobGraph) -> float:
    """Return the images a second that reached a tar, after the first quarter of the shards had been labelled."""
    labelled, written = (job_graph.load_result_entries(job_graph.steps[name]).values() for name in ("embed", "shard"))
    jobs = sorted(labelled, key=lambda job: job.started + job.seconds)
    last_skipped, counted = jobs[len(jobs) // 4], jobs[len(jobs) // 4 + 1 :]
    end_time = max(job.started + job.seconds for job in written)
    return sum(job.kept for job in counted) / (end_time - last_skipped.started - last_skipped.seconds)
