"""`lexidet run`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..arguments import CLASSES_HELP, SOURCE_HELP, add_out_option, add_pipeline_options

DESCRIPTION = "label, caption, shard, train and evaluate; repeat it to resume after an interruption"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, nargs="*", metavar="SOURCE", help=SOURCE_HELP)
    add_out_option(parser)
    parser.add_argument("--classes", metavar="FILE|a,b,c", help=f"{CLASSES_HELP} (default: from the source)")
    parser.add_argument("--val", type=Path, metavar="SOURCE", help="validation images, which are never trained on")
    parser.add_argument("--reset", action="store_true", help="discard the classes, --val and settings saved in RUN")
    add_pipeline_options(parser)


def run_command(arguments: Namespace) -> None:
    from ...flows import api
    from ...pipeline.recipe import parse_assignments
    from ..formatting import print_result

    result = api.run(
        arguments.source,
        arguments.out,
        arguments.classes,
        arguments.val,
        arguments.recipe,
        arguments.until,
        parse_assignments(arguments.set),
        limit=arguments.limit,
        dry_run=arguments.dry_run,
        allow_missing=arguments.allow_missing,
        reset=arguments.reset,
    )
    print_result(result)
