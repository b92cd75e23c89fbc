"""The texts that the `dictionary` stage reads for each image."""

from collections.abc import Iterator

from ...schemas import rows
from ...schemas.records import KEPT, read_kept_rows, read_rows
from ..job import Job
from .concept_mining import remove_non_visible_mentions


def iterate_image_texts(job: Job) -> Iterator[tuple[str, list[str]]]:
    """Yield each image's id with its source texts, or with its generated caption if `job` depends on captions."""
    if rows.POSTPROCESS_CAPTIONS in job.inputs:
        for path in job.inputs[rows.POSTPROCESS_CAPTIONS]:
            captions: list[rows.CleanedCaptionRow] = read_kept_rows(path)
            yield from ((row["id"], [remove_non_visible_mentions(row["caption"])]) for row in captions)
        return
    for path in job.inputs[rows.INGEST]:
        images = read_rows(path, ["id", "status", "texts"])
        yield from ((image["id"], image["texts"]) for image in images if image["status"] == KEPT)
