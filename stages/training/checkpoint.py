"""The file name of a training checkpoint, and the fields that can be read without importing torch."""

from pathlib import Path

from safetensors import safe_open

CHECKPOINT_NAME = ".checkpoint.safetensors"
SECONDS_KEY = "seconds"


def read_training_seconds(job_directory: Path) -> float:
    """Return the seconds that earlier attempts took to reach the job's checkpoint, or 0 if it records none."""
    if not (path := job_directory / CHECKPOINT_NAME).exists():
        return 0
    with safe_open(path, framework="numpy") as checkpoint:
        tensor_names = checkpoint.keys()
        return float(checkpoint.get_tensor(SECONDS_KEY)) if SECONDS_KEY in tensor_names else 0
