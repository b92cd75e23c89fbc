"""Memory and time of `lexidet run --until ingest`, planning included, on two sources that differ tenfold in size."""

import io
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from common import create_parser
from PIL import Image


def write_source(directory: Path, count: int) -> Path:
    """Write distinct 64 x 48 JPEGs, so that per-file overhead dominates. Every tenth has a caption."""
    if not (marker_path := directory / ".done").exists():
        directory.mkdir(parents=True, exist_ok=True)
        generator = np.random.default_rng(0)
        for index in range(count):
            image = Image.fromarray(generator.integers(0, 256, (9, 12, 3), np.uint8)).resize((64, 48))
            image.save(encoded := io.BytesIO(), "JPEG")
            (directory / f"{index:07d}.jpg").write_bytes(encoded.getvalue())
            if index % 10 == 0:
                (directory / f"{index:07d}.txt").write_text(f"photo number {index} of a cat")
        marker_path.touch()
    return directory


def measure_ingest(source: Path, run_directory: Path) -> tuple[float, float, float]:
    """Return the peak megabytes of the command's process and of its whole process tree, and their CPU seconds."""
    command = [Path(sys.executable).with_name("lexidet"), "run", source, "--out", run_directory, "--until", "ingest"]
    process = psutil.Popen([*command, "--classes", "cat"], stdout=subprocess.DEVNULL)
    command_memory, total_memory, seconds = 0, 0, {}
    while process.poll() is None:
        try:
            processes = [process, *process.children(recursive=True)]
            sizes = [child.memory_info().rss for child in processes]
            seconds |= {child.pid: sum(child.cpu_times()[:2]) for child in processes}
            command_memory, total_memory = max(command_memory, sizes[0]), max(total_memory, sum(sizes))
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.2)
    if process.returncode:
        sys.exit(process.returncode)
    return command_memory / 1e6, total_memory / 1e6, sum(seconds.values())


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    arguments, results = parser.parse_args(), []
    for count in (arguments.files // 10, arguments.files):
        source, run_directory = write_source(arguments.work / f"files-{count}", count), arguments.work / "ingest"
        shutil.rmtree(run_directory, ignore_errors=True)
        results.append([measure_ingest(source, run_directory), measure_ingest(source, run_directory)])
        for title, (command_memory, total_memory, seconds) in zip(
            ("first run", "nothing to do"), results[-1], strict=True
        ):
            print(
                f"{count:>7} images, {title}: {command_memory:.0f} MB planning, "
                f"{total_memory:.0f} MB total, {seconds:.0f} CPU s"
            )
    command_memory, total_memory, seconds = np.divide(results[1][0], results[0][0])
    print(
        f"10x the images: {command_memory:.2f}x the memory in planning, "
        f"{total_memory:.2f}x total, {seconds:.1f}x the CPU time"
    )


if __name__ == "__main__":
    main()
