"""The implementation of `lexidet predict`: a trained detector's boxes on any source, written as a COCO file."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import Any

from rich.console import Console
from rich.progress import track

from ..pipeline.execution.allocator import configure_malloc
from ..schemas.concepts import read_classes
from ..schemas.errors import LexidetError
from ..schemas.images.decoding import BadImageError, decode_image, read_image_bytes, stat_image_file
from ..schemas.images.orientation import convert_to_stored_pixels, get_unapplied_orientation
from ..schemas.io.disk_dict import DiskDict
from ..schemas.io.local_paths import PublicNameMapper, describe_image_root
from ..schemas.io.object_mirror import fetch_model
from ..schemas.io.overwrite_guard import require_replaceable, resolve_output_path, write_with_checksum
from ..schemas.records import Row
from ..schemas.samples import Sample
from ..schemas.settings import IngestSettings
from ..schemas.sources.loader import read_sources
from ..schemas.writers.coco_writer import iterate_coco_json


def predict_to_file(arguments: Namespace) -> tuple[int, int]:
    """Write the predictions to `arguments.to`, and return the image count and the box count."""
    model_path = fetch_model(arguments.model)
    require_replaceable(output_path := resolve_output_path(arguments.to))
    source = read_sources(arguments.source, IngestSettings(images=arguments.images))
    class_names = None if arguments.classes is None else read_classes(arguments.classes)

    # These import torch, which is slow, so the arguments are validated first.
    from ..models.detectors.loader import load_detector
    from ..models.detectors.native import DEFAULT_MIN_SCORE

    configure_malloc()
    detector = load_detector(model_path, conditioned=arguments.conditioned)
    images, console, box_count = DiskDict[Row](), Console(stderr=True), 0
    min_score = DEFAULT_MIN_SCORE if arguments.min_score is None else arguments.min_score
    class_names, public_names = class_names or detector.classes, PublicNameMapper(source.root, arguments.source)

    def preprocess_sample(sample: Sample) -> tuple[Sample, tuple[Any, tuple[int, int], int] | Exception]:
        """Return `sample` with its pixels, size and orientation, or with the error, which would end `map`."""
        try:
            if sample.read_error:
                raise BadImageError(sample.read_error)
            stat_image_file(source.root, sample.name, sample.member)
            image = decode_image(read_image_bytes(source.root, sample.name, sample.member), detector.size)
            orientation = get_unapplied_orientation(image.format, image.orientation)
            return sample, (detector.preprocess_image(image.pixels)[0], image.size, orientation)
        except (BadImageError, OSError) as error:
            return sample, error

    def iterate_readable(pool: ThreadPoolExecutor) -> Iterator[tuple[Sample, tuple[Any, tuple[int, int], int]]]:
        prefetched_samples = pool.map(preprocess_sample, source.samples.values(), buffersize=batch_size)
        for sample, preprocessed in track(
            prefetched_samples, "predict", len(source.samples), console=console, disable=not console.is_terminal
        ):
            if isinstance(preprocessed, Exception):
                print(f"Skipped {source.root / sample.name}: {preprocessed}", file=sys.stderr)
            else:
                yield sample, preprocessed

    batch_size = detector.batch_runner.batch_size
    with ThreadPoolExecutor(min(batch_size, os.process_cpu_count() or 1)) as pool:
        for batch in batched(iterate_readable(pool), batch_size, strict=False):
            predictions = detector.detect_batch([preprocessed[:2] for _, preprocessed in batch], class_names, min_score)
            for (sample, (_, (width, height), orientation)), boxes in zip(batch, predictions, strict=True):
                row = {"name": public_names.get_name(sample.name), "width": width, "height": height, "boxes": boxes}
                images[sample.name] = convert_to_stored_pixels(row | {"complete": []}, orientation)
                box_count += len(boxes)
    if not len(images):
        raise LexidetError(f"{arguments.source[0]} holds no readable image")
    require_replaceable(output_path)  # again, since it may have been edited during inference
    write_with_checksum(
        output_path,
        iterate_coco_json(images, class_names, describe_image_root(source.root, output_path, len(arguments.source))),
    )
    if rotated_count := sum("exif_orientation" in image for image in images.values()):
        print(f"{rotated_count} images have an EXIF rotation; their boxes fit the stored pixels", file=sys.stderr)
    return len(images), box_count
