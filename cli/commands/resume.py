"""`lexidet resume`."""

from argparse import ArgumentParser, Namespace

from ..arguments import add_pipeline_options, add_run_argument

DESCRIPTION = "run the jobs whose results are missing or stale"


def add_arguments(parser: ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("--stage", metavar="NAME", help="run only this stage")
    parser.add_argument("--shards", metavar="3-7,12", help="rerun --stage for these shards")
    add_pipeline_options(parser)


def run_command(arguments: Namespace) -> None:
    from ...flows import api
    from ...pipeline.recipe import parse_assignments
    from ..formatting import print_result

    result = api.resume(
        arguments.run,
        arguments.stage,
        parse_assignments(arguments.set),
        shards=arguments.shards,
        limit=arguments.limit,
        dry_run=arguments.dry_run,
        until=arguments.until,
        recipe=arguments.recipe,
        allow_missing=arguments.allow_missing,
    )
    print_result(result)
