"""`lexidet clean`."""

from argparse import ArgumentParser, Namespace

from ..arguments import add_run_argument

DESCRIPTION = "remove stale results whose replacements have finished"


def add_arguments(parser: ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("--dry-run", action="store_true", help="only list what would be removed")


def run_command(arguments: Namespace) -> None:
    from ...pipeline.storage.cleanup import clean_run
    from ..formatting import print_freed_bytes

    print_freed_bytes(clean_run(arguments.run, arguments.dry_run), arguments.dry_run)
