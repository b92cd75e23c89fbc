"""`lexidet predict`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..arguments import CLASSES_HELP, SOURCE_HELP, parse_probability

DESCRIPTION = "detect objects with a trained detector"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="RUN|MODEL")
    parser.add_argument("source", type=Path, nargs="+", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("--classes", metavar="FILE|a,b,c", help=f"{CLASSES_HELP} (default: those it was trained on)")
    parser.add_argument("--to", type=Path, required=True, metavar="FILE.json")
    parser.add_argument(
        "--conditioned", action="store_true", help="give each class its own queries, as the grounder does"
    )
    parser.add_argument("--images", metavar="DIRECTORY", help="the directory of the images that SOURCE lists")
    parser.add_argument("--min-score", type=parse_probability, metavar="S", help="(default: 0.25; use 0 to measure AP)")


def run_command(arguments: Namespace) -> None:
    from ..prediction import predict_to_file

    image_count, box_count = predict_to_file(arguments)
    print(f"Wrote {box_count} boxes on {image_count} images to {arguments.to}")
