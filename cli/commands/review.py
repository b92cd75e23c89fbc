"""`lexidet review`."""

import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from ...schemas.errors import LexidetError
from ..arguments import add_run_argument

DESCRIPTION = "export uncertain images to CVAT or Label Studio, import the corrections, or find mistakes in human boxes"
DEFAULT_IMAGE_COUNT = 100


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def add_arguments(parser: ArgumentParser) -> None:
    add_run_argument(parser)
    parser.set_defaults(exit_with_usage=parser.error)
    mode_group = parser.add_mutually_exclusive_group()
    mode_group.add_argument("--to", type=Path, metavar="DIRECTORY", help="write the most uncertain images")
    mode_group.add_argument(
        "--from", dest="file", type=Path, metavar="FILE", help="read CVAT's COCO 1.0 export, or Label Studio's JSON"
    )
    parser.add_argument(
        "--count",
        type=parse_positive_int,
        metavar="N",
        help=f"images to write, or mistakes (default: {DEFAULT_IMAGE_COUNT})",
    )
    parser.add_argument("--held-out", action="store_true", help="write held-out images, to measure accuracy on")
    parser.add_argument(
        "--mistakes", action="store_true", help="list likely mistakes in the human boxes; --to writes their images"
    )
    parser.add_argument("--all-checked", action="store_true", help="count CVAT's unchanged images as reviewed too")


def run_command(arguments: Namespace) -> None:
    if not (arguments.to or arguments.file or arguments.mistakes):
        arguments.exit_with_usage("one of --to, --from and --mistakes is required")
    if arguments.mistakes and (arguments.file or arguments.held_out):
        raise LexidetError("--mistakes cannot be combined with --from or --held-out")
    if arguments.count or arguments.held_out if arguments.file else arguments.all_checked:
        raise LexidetError("--count and --held-out require --to, and --all-checked requires --from")
    if arguments.to:
        _export_images(arguments)
    elif arguments.file:
        _import_corrections(arguments)
    else:
        _print_mistakes(arguments)


def _print_mistakes(arguments: Namespace) -> None:
    from ...pipeline.outputs.verification.mistakes import find_mistakes

    mistakes = find_mistakes(arguments.run, arguments.count or DEFAULT_IMAGE_COUNT)
    for mistake in mistakes:
        corners = ", ".join(f"{value:.0f}" for value in mistake.crop.xyxy)
        print(f"{mistake.score:.2f}  {mistake.kind:7}  {mistake.crop.file_name!r}: [{corners}] {mistake.reason}")
    if not mistakes:
        print("No likely mistake was found")


def _export_images(arguments: Namespace) -> None:
    from ...pipeline.outputs.review_loop import export_for_review
    from ...pipeline.outputs.verification.mistakes import export_mistakes

    output_directory, max_count = arguments.to, arguments.count or DEFAULT_IMAGE_COUNT
    if arguments.mistakes:
        image_count = export_mistakes(arguments.run, output_directory, max_count)
    else:
        image_count = export_for_review(arguments.run, output_directory, max_count, arguments.held_out)
    print(
        f"Wrote {image_count} images to {output_directory}",
        f"CVAT          import {output_directory / 'cvat.zip'} into a new project as COCO 1.0, and export the same",
        "Label Studio  serve the directory as local files, paste label-studio.xml, "
        f"import {output_directory / 'label-studio.json'}",
        f"Then          lexidet review {shlex.quote(str(arguments.run))} --from FILE",
        sep="\n",
    )


def _import_corrections(arguments: Namespace) -> None:
    from ...pipeline.outputs.review_loop import import_corrections
    from ...pipeline.storage.run_store import RunStore

    imported = import_corrections(arguments.run, arguments.file, arguments.all_checked)
    trial = RunStore(arguments.run).load_plan().trial  # a resume without --limit would end it
    resume_command = f"lexidet resume {shlex.quote(str(arguments.run))}" + (f" --limit {trial.limit}" if trial else "")
    message = (
        f"Kept {imported.box_count} human boxes on {imported.image_count} images in {imported.file}; "
        f"`{resume_command}` uses them"
    )
    print(message if imported.file else "Nothing to import", *imported.notes, sep="\n")
