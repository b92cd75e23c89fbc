"""`lexidet status`."""

import json
from argparse import ArgumentParser, Namespace

from ..arguments import add_json_option, add_run_argument

DESCRIPTION = "show each stage's state and counts"


def add_arguments(parser: ArgumentParser) -> None:
    add_run_argument(parser)
    add_json_option(parser)


def run_command(arguments: Namespace) -> None:
    from ...pipeline.graph.jobs import JobGraph
    from ...pipeline.storage.run_store import RunStore
    from ..formatting import print_stage_statuses

    stages = JobGraph(RunStore(arguments.run)).get_status()
    if arguments.json:
        print(json.dumps({"stages": stages}, indent=2))
    else:
        print_stage_statuses(stages)
