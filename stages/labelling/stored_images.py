"""Read each image's stored rows: its size and human boxes, its proposals and their vectors."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...schemas import rows
from ...schemas.records import read_kept_rows, read_rows
from ..job import Job


class StoredImage(NamedTuple):
    image: rows.IngestRow
    proposals: rows.ProposeRow
    embeddings: rows.EmbedRow
    mentions: dict[str, rows.MentionsRow]  # by image id


def iterate_stored_images(
    job: Job, is_selected: Callable[[rows.IngestRow], bool] = lambda _: True
) -> Iterator[StoredImage]:
    """Yield the rows of the images of `job` that pass `is_selected`, reading one shard at a time."""
    for index, ingest_path in enumerate(job.inputs[rows.INGEST]):
        images = list(filter(is_selected, read_kept_rows(ingest_path)))
        ids = {image["id"] for image in images}
        proposals, embeddings, mentions = (
            {row["id"]: row for row in read_rows(job.inputs[step][index], ids=ids)} if step in job.inputs else {}
            for step in (rows.PROPOSE, rows.EMBED, rows.MENTIONS)
        )
        for image in images:
            yield StoredImage(image, proposals[image["id"]], embeddings[image["id"]], mentions)
