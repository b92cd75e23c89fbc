"""A job: the inputs that a step is given for one shard or for the whole run, and where it may write."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from ..schemas.concepts import Concept
from ..schemas.images.decoding import decode_image, read_verified_bytes
from ..schemas.records import Row, read_kept_rows
from ..schemas.rows import ImageRow, StepName

MAX_BATCH_PIXELS = 100_000_000  # 300 MB decoded; two batches are in memory at once
MIN_READER_THREADS = 4  # a thread that reads from a bucket mostly waits


def ignore_progress(advance: int, total: int | None = None) -> None:
    pass


def ignore_batch(*_: Any) -> None:
    pass


class ProgressCallback(Protocol):
    def __call__(self, advance: int, total: int | None = None) -> None:
        """Count finished images or training steps. With `total`, restart the count at `advance`."""


@dataclass(frozen=True)
class Job:
    shard_name: str  # "run" for a job on the whole run
    image_root: Path  # the directory that image names are relative to
    classes: list[str]
    concepts: list[Concept]  # as the user gave them; empty if the run mines its own
    inputs: dict[str, list[Path]]  # the result files of each dependency
    output_directory: Path  # for files other than rows, such as tars, weights and reports; it survives a kill
    cache_directory: Path  # for files that only save time; shared by all jobs of the run
    report_progress: ProgressCallback = ignore_progress
    thread_count: int = 1
    source_paths: tuple[Path, ...] = ()
    image_suffix: str = "jpg"  # of every image in the tars
    evaluation_split: str = "val"
    step_fingerprint: str = ""  # of the step's settings and whole-run inputs
    previous_results: tuple[Path, ...] = ()  # this shard's results for other inputs or settings
    control_job: Job | None = None  # a finished job of the same step, whose images are known to pass
    # Takes a batch's `ingest` rows, decoded pixels and new rows, for the next step, which then decodes none of them.
    share_batch: Callable[[list[Any], list[Any], list[Any]], None] = ignore_batch
    shared_rows: Mapping[str, Row] = field(default_factory=dict)  # by id: what this step computed from such batches

    @property
    def shard_inputs(self) -> dict[str, Path]:
        """The input files that hold rows for this shard's images."""
        prefix = f"{self.shard_name}-"
        return {step: paths[0] for step, paths in self.inputs.items() if paths and paths[0].name.startswith(prefix)}

    def read_rows[RowType](self, step: StepName[RowType]) -> list[RowType]:
        """Return the rows that `step` kept."""
        return [row for path in self.inputs[step] for row in read_kept_rows(path)]

    def read_rows_by_id[RowType: ImageRow](self, step: StepName[RowType]) -> dict[str, RowType]:
        return {row["id"]: row for row in self.read_rows(step)}

    def list_input_directories(self, step: str) -> list[Path]:
        """Return the `output_directory` of each of the jobs of `step` that this job reads."""
        return [path.with_suffix("") for path in self.inputs[step]]

    def read_image_bytes(self, image: Row) -> bytes:
        return read_verified_bytes(self.image_root, image)

    def load_image(self, image: Row, min_size: int | None = None) -> Image.Image:
        return decode_image(self.read_image_bytes(image), min_size).pixels

    def iterate_prefetched[RowType: Row, Prepared](
        self, images: Iterable[RowType], prepare: Callable[[RowType], Prepared]
    ) -> Iterator[tuple[RowType, Prepared]]:
        """Yield each image with `prepare(image)`, which runs one image ahead in a thread. Reports progress."""
        with ThreadPoolExecutor(1) as pool:
            for pair in pool.map(lambda image: (image, prepare(image)), images, buffersize=1):
                yield pair
                self.report_progress(1)

    def iterate_batches[RowType: Row, Prepared](
        self, images: list[RowType], prepare: Callable[[RowType], Prepared], batch_size: int
    ) -> Iterator[tuple[list[RowType], list[Prepared]]]:
        """As `iterate_prefetched`, a batch ahead. Images are sorted by aspect ratio, so that batches share a shape."""
        if batch_size > 1:
            images = sorted(images, key=lambda image: image["width"] / image["height"])
        with ThreadPoolExecutor(min(batch_size, max(self.thread_count, MIN_READER_THREADS))) as pool:
            submitted = ((batch, pool.map(prepare, batch)) for batch in split_batches(images, batch_size))
            for (batch, prepared), _ in pairwise(chain(submitted, [([], iter(()))])):
                yield batch, list(prepared)
                self.report_progress(len(batch))


def split_batches[RowType: Row](images: list[RowType], batch_size: int) -> Iterator[list[RowType]]:
    """Yield runs of at most `batch_size` images and `MAX_BATCH_PIXELS` pixels. A larger image is yielded alone."""
    batch, pixel_count = [], 0
    for image in images:
        area = image["width"] * image["height"]
        if batch and (len(batch) == batch_size or pixel_count + area > MAX_BATCH_PIXELS):
            yield batch
            batch, pixel_count = [], 0
        batch.append(image)
        pixel_count += area
    if batch:
        yield batch
