"""`samples.jpg`: a grid of source images with their final boxes."""

from itertools import islice
from pathlib import Path

from ...schemas import rows
from ...schemas.images.decoding import decode_image, read_verified_bytes
from ...schemas.images.grid import draw_image_grid
from ...schemas.io.atomic import atomic_write
from ...schemas.io.fingerprints import compute_fingerprint
from ..graph.jobs import JobGraph
from ..storage.publishing import ALTERNATIVE_SUFFIX, publish_files
from .labels import find_labeling_step, iterate_labeled_images

SAMPLES_FILE = "samples.jpg"
SAMPLE_IMAGE_COUNT = 9
MIN_DECODED_SIZE = 480  # pixels


def draw_samples(job_graph: JobGraph) -> Path | None:
    """Publish the grid, preferring images with boxes. Return its path, or None if there are no labelled images."""
    if not (step := find_labeling_step(job_graph)) or not job_graph.is_done(rows.INGEST):
        return None
    store, fingerprints = job_graph.store, job_graph.fingerprints
    cache_key = compute_fingerprint(fingerprints[rows.SELECT], fingerprints[step], job_graph.is_done(rows.LABEL))
    cached_path = store.cache_directory / "samples" / cache_key / SAMPLES_FILE
    if not cached_path.exists():
        candidates = islice(iterate_labeled_images(job_graph), 10 * SAMPLE_IMAGE_COUNT)
        images = sorted(candidates, key=lambda image: not image["boxes"])[:SAMPLE_IMAGE_COUNT]
        if not images:
            return None
        root = job_graph.plan.roots["source"]
        tiles = [
            (
                decode_image(read_verified_bytes(root, image), MIN_DECODED_SIZE).pixels,
                image["boxes"],
                (image["width"], image["height"]),
            )
            for image in images
        ]
        with atomic_write(cached_path) as temporary_path:
            draw_image_grid(tiles).save(temporary_path, "JPEG", quality=88)
    has_name_conflict = publish_files(store, "samples", {SAMPLES_FILE: cached_path})
    alternative_path = store.directory / (SAMPLES_FILE + ALTERNATIVE_SUFFIX)
    return alternative_path if has_name_conflict and alternative_path.exists() else store.directory / SAMPLES_FILE
