"""Argument types and options that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

SOURCE_HELP = "an image, a directory, tars, a table of paths, or a COCO, LVIS, YOLO or ODVG file; one or several"
CLASSES_HELP = "class names: a file with one per line, or a,b,c"


def require_in_range[Number: (int, float)](value: Number, text: str, minimum: int, maximum: int) -> Number:
    """Return `value`, which was parsed from `text`, if it lies in [`minimum`, `maximum`]."""
    if not minimum <= value <= maximum:
        raise ArgumentTypeError(f"{text} is not between {minimum} and {maximum}")
    return value


def parse_probability(text: str) -> float:
    return require_in_range(float(text), text, 0, 1)


def add_run_argument(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN")


def add_out_option(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run directory")


def add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_set_option(parser: ArgumentParser) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="stage.key=value", help="change a setting")


def add_pipeline_options(parser: ArgumentParser) -> None:
    """Add the options that `run` and `resume` share."""
    parser.add_argument("--recipe", metavar="NAME|FILE", help="a built-in recipe or a YAML file")
    parser.add_argument("--allow-missing", action="store_true", help="continue without source files that are missing")
    parser.add_argument("--until", metavar="STAGE", help="run only this stage and its dependencies")
    parser.add_argument("--limit", type=int, metavar="N", help="process N files, and estimate the cost of all")
    parser.add_argument("--dry-run", action="store_true", help="list the stale stages with reasons; change nothing")
    add_set_option(parser)
