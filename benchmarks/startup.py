"""A one-photo `lexidet predict`, from start to exit, beside another version of Lexidet and the import of torch."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import COCO_ROOT, link_images

ROUND_COUNT = 3


def time_process(arguments: list[str | Path], python_path: Path | None) -> float:
    environment, start_time = (
        os.environ | ({"PYTHONPATH": str(python_path)} if python_path else {}),
        time.perf_counter(),
    )
    subprocess.run([sys.executable, "-P", *arguments], check=True, env=environment, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a run or a checkpoint that both versions can read")
    parser.add_argument("--baseline", type=Path, required=True, help="a directory with the other version as lexidet/")
    arguments, rounds = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as directory:
        source = link_images(Path(directory, "photos"), [min((COCO_ROOT / "val").iterdir())])
        output_path = Path(directory, "predictions.json")
        command = ["-c", "import sys; from lexidet.cli.main import main; sys.exit(main())"]
        command += ["predict", arguments.model, source, "--to", output_path]
        for _ in range(ROUND_COUNT):
            rounds.append([])
            for variant in ((command, None), (command, arguments.baseline), (["-c", "import torch"], None)):
                output_path.unlink(missing_ok=True)
                rounds[-1].append(time_process(*variant))
    own, baseline, torch_seconds = map(median, zip(*rounds, strict=True))
    print(f"{own:.1f} s, {own / baseline:.0%} of the baseline's {baseline:.1f} s; torch alone: {torch_seconds:.1f} s")


if __name__ == "__main__":
    main()
