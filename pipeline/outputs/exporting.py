"""Export a run's images and boxes as a COCO, ODVG, YOLO or Pascal VOC data set."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ...schemas import migrations, rows
from ...schemas.errors import LexidetError
from ...schemas.images.decoding import decode_image, encode_portable_image, read_verified_bytes
from ...schemas.images.orientation import convert_to_stored_pixels, get_unapplied_orientation
from ...schemas.io import overwrite_guard
from ...schemas.io.disk_dict import DiskDict
from ...schemas.io.local_paths import PublicNameMapper, describe_image_root
from ...schemas.records import Row
from ...schemas.writers import annotation_files, voc_writer, yolo_writer
from ...schemas.writers.annotation_files import AnnotationFiles
from ..graph.jobs import JobGraph
from ..planning.correction_matching import require_applied_corrections
from ..storage.run_store import RunStore
from .labels import LABELING_STEPS, find_labeling_step, iterate_labeled_images, make_stale_labels_error

FILE_FORMATS = {"coco": "annotations.json", "odvg": "annotations.jsonl"}  # file names in a directory export
DIRECTORY_FORMATS = {
    "yolo": (yolo_writer.get_image_directory, yolo_writer.write_yolo),
    "voc": (voc_writer.get_image_directory, voc_writer.write_voc),
}


@dataclass
class ExportResult:
    image_count: int
    box_count: int
    notes: list[str] = field(default_factory=list)  # a line for each file written, and warnings about loading it


def export(
    run: str | Path, format: str, to: str | Path, min_score: float | None = None, with_images: bool = False
) -> tuple[int, int]:
    """Write a run's human boxes and latest labels as `coco`, `yolo`, `voc` or `odvg`. Return the image and box counts.

    YOLO and VOC exports are directories that include the images. COCO and ODVG exports are a file, or a directory if
    `with_images` is set. The source's own validation and test images go into `NAME.val.json` and `NAME.test.json`.
    """
    result = write_export(run, format, to, min_score, with_images)
    return result.image_count, result.box_count


def write_export(
    run: str | Path, format: str, output_path: str | Path, min_score: float | None = None, with_images: bool = False
) -> ExportResult:
    output_path = overwrite_guard.resolve_output_path(output_path)
    if format not in FILE_FORMATS | DIRECTORY_FORMATS:
        raise LexidetError(f"unknown format {format}; the formats are {', '.join(FILE_FORMATS | DIRECTORY_FORMATS)}")
    job_graph = JobGraph(RunStore(run))
    require_applied_corrections(job_graph.store, job_graph.plan)
    require_outside_sources(job_graph, output_path)
    images, box_count = _read_images(job_graph, min_score)
    if format in DIRECTORY_FORMATS:
        get_image_directory, write_annotations = DIRECTORY_FORMATS[format]
        if format == "yolo":
            write_annotations = partial(yolo_writer.write_yolo, polygons=job_graph.settings.select.masks)
        with overwrite_guard.replace_directory(output_path) as staging:
            copies = _copy_images(job_graph, images.values(), lambda image: staging / get_image_directory(image))
            write_annotations(staging, copies.values(), job_graph.classes)
        notes = []
    elif with_images:
        with overwrite_guard.replace_directory(output_path) as staging:
            copies = _copy_images(job_graph, images.values(), lambda _: staging / "images")
            files = AnnotationFiles(staging / FILE_FORMATS[format], format, _group_by_file(job_graph, copies.values()))
            notes = files.write(job_graph.classes, {"image_root": "images"})
    else:
        notes = _export_files(job_graph, images, format, output_path)
    return ExportResult(len(images), box_count, notes)


def require_outside_sources(job_graph: JobGraph, output_path: Path) -> None:
    sources = filter(None, [*job_graph.plan.request.paths, job_graph.plan.request.val])
    if any(path.resolve().is_relative_to(output_path.resolve()) for path in sources):
        raise LexidetError(
            f"{output_path} is or contains a source of this run, and sources are read-only; choose another --to"
        )


def _read_images(job_graph: JobGraph, min_score: float | None) -> tuple[DiskDict[Row], int]:
    """Return the images, ordered by name, and their box count."""
    step = find_labeling_step(job_graph)
    if not job_graph.is_done(rows.INGEST) or (
        not step and any(map(job_graph.store.list_result_names, job_graph.steps.keys() & LABELING_STEPS))
    ):
        raise make_stale_labels_error(job_graph)
    images, box_count, classes = DiskDict[Row](), 0, set(job_graph.classes)
    for image in iterate_labeled_images(job_graph, min_score):
        images[image["name"]] = {**image, "complete": [name for name in image["complete"] if name in classes]}
        box_count += len(image["boxes"])
    if not len(images):
        raise LexidetError(f"{job_graph.store.directory} has no images: all were dropped or excluded")
    if not step and not box_count:
        raise LexidetError(f"{job_graph.store.directory} has no boxes yet; run `lexidet resume` first")
    return images, box_count


def _group_by_file(job_graph: JobGraph, images: Iterable[Row]) -> dict[str, DiskDict[Row]]:
    """Group `images` by split. Those that `ingest.holdout` selected stay in "train", so that the main file has them."""
    groups = defaultdict(DiskDict[Row])
    for image in images:
        is_automatic = job_graph.plan.automatic_split and image["split"] == "val"
        groups["train" if is_automatic else image["split"]][image["name"]] = image
    return dict(groups)


def _export_files(job_graph: JobGraph, images: DiskDict[Row], format: str, output_path: Path) -> list[str]:
    """Write annotation files that refer to the source's images, or to copies if their names reveal local paths."""
    root = job_graph.plan.roots["source"]
    public_names = PublicNameMapper(root, job_graph.plan.request.paths)
    image_directory = output_path.with_name(f"{output_path.stem}.images")
    needs_copies = any(public_names.get_name(name) != name for name in images)
    exported_images = images.values() if needs_copies else _convert_rotated_images(root, images.values())
    files = AnnotationFiles(output_path, format, _group_by_file(job_graph, exported_images))
    for path in files.list_paths():
        require_outside_sources(job_graph, path)
    files.require_replaceable()
    if not needs_copies:
        notes = files.write(
            job_graph.classes, describe_image_root(root, output_path, len(job_graph.plan.request.paths))
        )
        rotated_count = sum("exif_orientation" in row for group in files.images.values() for row in group.values())
        return notes + annotation_files.describe_rotated_images(rotated_count)
    require_outside_sources(job_graph, image_directory)
    with overwrite_guard.replace_directory(image_directory) as staging:
        copies = _copy_images(job_graph, images.values(), lambda _: staging)
    files = AnnotationFiles(output_path, format, _group_by_file(job_graph, copies.values()))
    notes = files.write(job_graph.classes, {"image_root": image_directory.name})
    return [*notes, f"{image_directory.name}/: copies of the images, whose own names would reveal local paths"]


def _decode_orientation(root: Path, image: Row) -> int:
    return decode_image(read_verified_bytes(root, image), min_size=1).orientation


def _convert_rotated_images(root: Path, images: Iterable[Row]) -> Iterator[Row]:
    for image in images:
        decode_orientation = partial(_decode_orientation, root, image)
        orientation = 1 if image["is_upright_rgb"] else migrations.get_orientation(image, decode_orientation)
        yield convert_to_stored_pixels(image, get_unapplied_orientation(image["format"], orientation))


def _copy_images(job_graph: JobGraph, images: Iterable[Row], get_directory: Callable[[Row], Path]) -> DiskDict[Row]:
    """Write upright copies without metadata into flat directories. Return the rows under their new file names."""
    copies, names = DiskDict[Row](), overwrite_guard.UniqueStemAllocator()
    for image in images:
        suffix, data = encode_portable_image(
            read_verified_bytes(job_graph.plan.roots["source"], image), image["format"], image["is_upright_rgb"]
        )
        name, directory = f"{names.allocate_stem(image['name'], image['id'])}.{suffix}", get_directory(image)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
        copies[name] = {**image, "name": name}
    return copies
