"""`lexidet dashboard`."""

import os
import socket
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from ...schemas.errors import LexidetError
from ...schemas.io.object_store import replace_mirror_paths
from ..arguments import add_run_argument, require_in_range

DESCRIPTION = "inspect a run in the browser, while it runs or afterwards"


def parse_port(text: str) -> int:
    return require_in_range(int(text), text, 0, 65535)


def add_arguments(parser: ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("--port", type=parse_port, default=8642, metavar="N", help="0 for a free port (default: 8642)")
    parser.add_argument("--against", type=Path, nargs="+", default=[], metavar="RUN", help="other runs to compare with")


def run_command(arguments: Namespace) -> None:
    from ...dashboard.app import HOST, Dashboard
    from ...pipeline.storage.run_store import RunStore

    store, *other_stores = stores = [RunStore(run_directory) for run_directory in (arguments.run, *arguments.against)]
    for run_store in stores:
        if not (run_store.find_plan() or run_store.is_initialized()):  # a run need not have a plan yet
            raise LexidetError(f"{run_store.directory} is not a Lexidet run")
    try:
        listener = socket.create_server((HOST, arguments.port))
    except OSError as error:
        raise LexidetError(
            f"cannot listen on port {arguments.port} ({os.strerror(error.errno or 0)}); choose another --port"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle's algorithm adds 40 ms to each response
    server = Dashboard(store, other_stores)
    url = f"http://{HOST}:{listener.getsockname()[1]}/?token={server.access_token}"
    print(replace_mirror_paths(f"The dashboard of {store.directory} is at {url} (Ctrl-C stops it)"), flush=True)
    with listener, suppress(KeyboardInterrupt):
        server.serve(listener)
