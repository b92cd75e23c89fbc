"""The entry point of the `lexidet` command: the parser, signal handling and exit codes."""

import argparse
import atexit
import gc
import io
import signal
import sys
from importlib.metadata import version

from ..schemas.errors import LexidetError
from ..schemas.io.object_store import replace_mirror_paths
from .commands import clean, dashboard, demo, describe, export, predict, resume, review, run, score, serve, status

COMMAND_MODULES = (demo, run, resume, status, serve, clean, export, predict, dashboard, review, describe, score)
OPTIONAL_PACKAGES = (
    "boto3", "duckdb", "filelock", "onnx", "onnxscript", "peft", "prefect", "psutil", "ray", "skimage", "starlette",
    "threadpoolctl", "uvicorn",
)  # fmt: skip


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lexidet", description="From photos to a labelled, captioned WebDataset and a trained, evaluated detector."
    )
    parser.add_argument("--version", action="version", version=f"lexidet {version('lexidet')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in COMMAND_MODULES:
        name = module.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(name, help=module.DESCRIPTION, description=module.DESCRIPTION)
        subparser.set_defaults(run_command=module.run_command)
        module.add_arguments(subparser)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover file and class names
        sys.stdout.reconfigure(errors="backslashreplace")
    # A shell starts background jobs with SIGINT ignored. Both signals must raise KeyboardInterrupt, for a clean exit.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    atexit.register(gc.freeze)  # or the interpreter spends a second collecting torch's objects at exit
    gc.set_threshold(20_000)  # at the default, the collector repeatedly scans a large run's plan for cycles
    try:
        arguments.run_command(arguments)
    except KeyboardInterrupt:
        print("\nStopped. Repeat the command to resume from the finished jobs.", file=sys.stderr)
        return 130
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_PACKAGES:
            raise
        print(f"lexidet: this command needs {error.name}; install Lexidet with its [all] extra", file=sys.stderr)
        return 1
    except (LexidetError, OSError) as error:
        print(replace_mirror_paths(f"lexidet: {error}"), file=sys.stderr)
        return 1
    return 0
