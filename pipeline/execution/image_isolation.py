"""Find the images that make a job raise, so that they alone are excluded."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ...schemas.errors import AllImagesFailedError, LexidetError, summarize_error
from ...schemas.images.decoding import BadImageError
from ...schemas.records import copy_rows, read_kept_rows, read_rows
from ...schemas.rows import INGEST, LISTING
from ...stages.job import Job

MAX_UNCONFIRMED_FAILURES = 8  # images that may fail before any image is known to pass


def may_be_image_error(error: Exception) -> bool:
    """Return whether an image could have caused `error`. Storage, server and out-of-memory errors do not count."""
    return isinstance(error, BadImageError) or not isinstance(error, LexidetError | OSError | ImportError)


def list_image_ids(job: Job) -> list[str]:
    """Return the ids of the images that a job on one shard is given."""
    inputs = job.shard_inputs
    if LISTING in inputs:
        return [row["id"] for row in read_rows(inputs[LISTING], ["id"])]
    return [row["id"] for row in read_kept_rows(inputs.get(INGEST) or next(iter(inputs.values())))]


@contextmanager
def restrict_job(job: Job, image_ids: Collection[str]) -> Iterator[Job]:
    """Yield `job` with only `image_ids` in its inputs, and a temporary output directory."""
    with TemporaryDirectory() as directory:
        inputs = dict(job.inputs)
        for name, path in job.shard_inputs.items():
            inputs[name] = [Path(directory, name, path.name)]
            copy_rows(path, inputs[name][0], image_ids)
            inputs[name][0].with_suffix("").symlink_to(path.with_suffix(""))
        yield replace(job, inputs=inputs, output_directory=Path(directory, "result"))


def isolate_failures[RowType](
    run_images: Callable[[Sequence[str]], list[RowType]], image_ids: Sequence[str], run_control: Callable[[], bool]
) -> tuple[list[RowType], dict[str, str]]:
    """Bisect `image_ids`, on which `run_images` raises. Return the passing images' rows and the others' errors by id.

    `run_control` reruns an image that has passed before, to rule out a broken model or device. It returns False if
    there is no such image.
    """
    rows, errors, stack = [], {}, [image_ids]

    def require_control() -> None:
        if not run_control():
            raise AllImagesFailedError(next(iter(errors.values())))

    while stack:
        ids = stack.pop()
        if len(ids) == 1 or ids is not image_ids:
            try:
                rows += run_images(ids)
                continue
            except Exception as error:
                if not may_be_image_error(error):
                    raise
                if len(ids) == 1:
                    logging.exception("image %s raised", ids[0])
                    errors[ids[0]] = f"{type(error).__name__}: {summarize_error(error)}"
                    if len(errors) % MAX_UNCONFIRMED_FAILURES == 0:
                        require_control()
                    continue
        stack += [ids[len(ids) // 2 :], ids[: len(ids) // 2]]
    if errors:
        require_control()
    return rows, errors
