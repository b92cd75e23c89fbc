"""`lexidet export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...schemas.errors import LexidetError
from ..arguments import add_run_argument, parse_probability

DESCRIPTION = "write the human boxes and the latest labels as a data set, or the detector as ONNX"


def add_arguments(parser: ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("--format", choices=["coco", "yolo", "voc", "odvg", "onnx"], required=True, type=str.lower)
    parser.add_argument("--to", type=Path, required=True, metavar="PATH", help="a file; for yolo and voc, a directory")
    parser.add_argument("--with-images", action="store_true", help="coco, odvg: write a directory, with the images")
    parser.add_argument(
        "--min-score", type=parse_probability, metavar="S", help="0 gives every candidate (default: the confident ones)"
    )
    parser.add_argument("--classes", metavar="FILE|a,b,c", help="onnx: the fixed class names (default: the detector's)")
    parser.add_argument("--text-input", action="store_true", help="onnx: take text embeddings instead of fixed classes")


def run_command(arguments: Namespace) -> None:
    if arguments.format == "onnx":
        _export_detector(arguments)
    else:
        _export_labels(arguments)


def _export_detector(arguments: Namespace) -> None:
    if arguments.with_images or arguments.min_score is not None:
        raise LexidetError("--with-images and --min-score cannot be used with --format onnx")
    from ...models.detectors.onnx_export import export_onnx
    from ...schemas.io.object_mirror import fetch_model

    export_onnx(fetch_model(arguments.run), arguments.to, arguments.classes, arguments.text_input)
    print(f"Wrote the detector to {arguments.to}")


def _export_labels(arguments: Namespace) -> None:
    if arguments.classes is not None or arguments.text_input:
        raise LexidetError("--classes and --text-input require --format onnx")
    from ...pipeline.outputs.exporting import write_export

    result = write_export(arguments.run, arguments.format, arguments.to, arguments.min_score, arguments.with_images)
    print(f"Wrote {result.box_count} boxes on {result.image_count} images to {arguments.to}", *result.notes, sep="\n  ")
