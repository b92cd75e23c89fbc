"""`lexidet serve`."""

import os
from argparse import ArgumentParser, Namespace

DESCRIPTION = "serve a Prefect deployment for each stage, and one for the whole graph"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--work-pool", metavar="NAME", help="only register them, for this pool's workers to run")


def run_command(arguments: Namespace) -> None:
    from ...flows.driver.launch import NO_TELEMETRY_ENVIRONMENT

    os.environ.update(NO_TELEMETRY_ENVIRONMENT)  # before Prefect is imported
    from ...flows import deployments

    deployments.serve_deployments(arguments.work_pool)
