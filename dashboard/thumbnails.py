"""Thumbnails and crops. A URL names an image by shard and id, never by path, and gets a newly encoded JPEG."""

import io
import math
from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

from ..schemas import rows
from ..schemas.errors import LexidetError
from ..schemas.images.decoding import decode_image, read_verified_bytes
from .data.results import RunResults

Fraction = Annotated[float, Field(ge=0, le=1)]


class ThumbnailQuery(BaseModel):
    shard: str
    id: str
    max_size: int = Field(480, ge=32, le=2048)  # of the longer side, in pixels
    x1: Fraction = 0
    y1: Fraction = 0
    x2: Fraction = 1
    y2: Fraction = 1

    @model_validator(mode="after")
    def require_area(self) -> Self:
        if min(self.x2 - self.x1, self.y2 - self.y1) < 1e-4:
            raise ValueError("the region is empty")
        return self


def encode_thumbnail(results: RunResults, query: ThumbnailQuery) -> bytes:
    if not (image := results.read_kept_rows(rows.INGEST, query.shard, {query.id}).get(query.id)):
        raise LexidetError(f"Shard {query.shard} has no such image")
    # The bytes must hash to the image's id, so a file that was replaced by a symlink is not served.
    job_graph = results.job_graph
    image_bytes = read_verified_bytes(job_graph.plan.roots[job_graph.shards[query.shard].origin], image)
    longer_side = max((query.x2 - query.x1) * image["width"], (query.y2 - query.y1) * image["height"])
    min_decoded_size = math.ceil(query.max_size / longer_side * min(image["width"], image["height"]))
    pixels = decode_image(image_bytes, min_decoded_size).pixels
    width, height = pixels.size
    left, top = min(round(query.x1 * width), width - 1), min(round(query.y1 * height), height - 1)
    pixels = pixels.crop((left, top, max(round(query.x2 * width), left + 1), max(round(query.y2 * height), top + 1)))
    pixels.thumbnail((query.max_size, query.max_size))
    pixels.save(buffer := io.BytesIO(), "JPEG", quality=86)
    return buffer.getvalue()
