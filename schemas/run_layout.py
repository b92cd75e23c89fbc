"""The paths at which the files of a job's result are published in the run directory."""

import re

# `shard` writes the samples of a held-out split as `00003.val.tar`, beside the training samples in `00003.tar`.
HELD_OUT_FILE = re.compile(r"(\d+)\.(val|test)\.(tar|stats\.json)")


def get_published_name(file_name: str) -> str:
    """Return a result file's path relative to its step's published directory: `val/00003.tar` for `00003.val.tar`."""
    match = HELD_OUT_FILE.fullmatch(file_name)
    return f"{match[2]}/{match[1]}.{match[3]}" if match else file_name
