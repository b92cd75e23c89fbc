"""A training's loss curves, from the `curves/losses.jsonl` in its directory."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np

from ...schemas.migrations import read_event_file_losses

MAX_READ_BYTES = 2**20  # a larger file is sampled,
SAMPLED_LINE_COUNT = 3000  # at this many evenly spaced offsets
MAX_CURVE_POINTS = 150

Scalar = tuple[str, int, float]  # a tag, a step and a value


def read_loss_curves(training_directory: Path) -> dict[str, np.ndarray]:
    """Return each tag's (step, value) points, (N, 2), averaged over windows so that N <= `MAX_CURVE_POINTS`."""
    file_stats = [path.stat() for path in sorted(training_directory.glob("curves/*"))]
    return _read_cached_curves(training_directory, tuple((stat.st_size, stat.st_mtime_ns) for stat in file_stats))


@lru_cache(32)
def _read_cached_curves(training_directory: Path, _file_stamps: tuple) -> dict[str, np.ndarray]:
    path = training_directory / "curves" / "losses.jsonl"
    if not path.exists():
        return _average_scalars(read_event_file_losses(training_directory))
    scalars = list(_parse_scalars(_sample_lines(path)))
    first_step = min((step for _, step, _ in scalars), default=0)
    return _average_scalars([*_read_earlier_scalars(training_directory, first_step), *scalars])


@lru_cache(8)
def _read_earlier_scalars(training_directory: Path, first_step: int) -> list[Scalar]:
    """Return a sample of the scalars before `first_step`, which a training logged only as TensorBoard events."""
    scalars = read_event_file_losses(training_directory) if first_step else ()
    stride = max(first_step // SAMPLED_LINE_COUNT, 1)
    return [(tag, step, value) for tag, step, value in scalars if step < first_step and step % stride == 0]


def _sample_lines(path: Path) -> Iterator[bytes]:
    size = path.stat().st_size
    with open(path, "rb", buffering=4096) as file:
        if size <= MAX_READ_BYTES:
            yield from file
            return
        for offset in range(0, size, size // SAMPLED_LINE_COUNT):
            if offset > file.tell():
                file.seek(offset)
                file.readline()  # skip to the start of a line
            yield file.readline()


def _parse_scalars(lines: Iterable[bytes]) -> Iterator[Scalar]:
    for line in lines:
        try:
            record = json.loads(line)
        except ValueError:  # truncated by a kill, or still being written
            continue
        yield from ((tag, record["step"], value) for tag, value in record["values"].items())


def _average_scalars(scalars: Iterable[Scalar]) -> dict[str, np.ndarray]:
    values_by_tag: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for tag, step, value in scalars:
        values_by_tag[tag][step] = value  # a resumed training repeats steps, and the last value counts
    curves = {}
    for tag, values_by_step in sorted(values_by_tag.items()):
        points = np.array(sorted(values_by_step.items()))
        windows = np.array_split(points, min(len(points), MAX_CURVE_POINTS))
        curves[tag] = np.array([window.mean(0) for window in windows])
    return curves
