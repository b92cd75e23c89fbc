"""Log a training's scalars to TensorBoard event files and to a JSON Lines file."""

import json
from pathlib import Path

from tensorboardX import SummaryWriter

CURVES_DIRECTORY_NAME = "curves"
LOSSES_FILE_NAME = "losses.jsonl"


class ScalarWriter:
    """Appends `{"step": 3, "values": {"loss/dense": 0.5}}` to `curves/losses.jsonl` for each step.

    A resumed training repeats the steps after its checkpoint, so readers must use the last line of each step.
    """

    def __init__(self, output_directory: Path, start_step: int) -> None:
        directory = output_directory / CURVES_DIRECTORY_NAME
        directory.mkdir(parents=True, exist_ok=True)
        self._losses_file = (directory / LOSSES_FILE_NAME).open("a+b")
        self._losses_file.seek(0)
        self._losses_file.truncate(self._losses_file.read().rfind(b"\n") + 1)  # a kill can leave a partial last line
        self._event_writer = SummaryWriter(str(directory), purge_step=start_step, flush_secs=10)

    def write_scalars(self, step: int, values_by_tag: dict[str, float]) -> None:
        self._losses_file.write(json.dumps({"step": step, "values": values_by_tag}).encode() + b"\n")
        self._losses_file.flush()  # before the step's checkpoint, so that a resume leaves no gap
        for tag, value in values_by_tag.items():
            self._event_writer.add_scalar(tag, value, step)

    def close(self) -> None:
        self._losses_file.close()
        self._event_writer.close()
