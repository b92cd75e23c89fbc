"""Wall time and memory of each command, on copies of runs that have reached `label`."""

import os
import shutil
from pathlib import Path

from common import create_parser, describe_machine
from costs import measure_command, remove_directory

from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore


def list_commands(run_directory: Path, output_directory: Path) -> dict[str, list]:
    job_graph = JobGraph(RunStore(run_directory))
    commands: dict[str, list] = {
        "status": ["status", run_directory],
        "resume --dry-run": ["resume", run_directory, "--dry-run"],
        "resume, with nothing to do": ["resume", run_directory, "--stage", "label"],
        **{
            f"export, {format_name}": [
                "export",
                run_directory,
                "--format",
                format_name,
                "--to",
                output_directory / format_name,
            ]
            for format_name in ("coco", "yolo")
        },
        "review --to": ["review", run_directory, "--to", output_directory / "review"],
    }
    if job_graph.is_done("train"):
        commands["export, onnx"] = ["export", run_directory, "--format", "onnx", "--to", output_directory / "onnx"]
        commands["predict, on the source"] = [
            "predict",
            run_directory,
            job_graph.plan.request.source,
            "--to",
            output_directory / "predictions.json",
        ]
    return commands | {
        "resume, with a new threshold": [
            "resume",
            run_directory,
            "--stage",
            "label",
            "--set",
            "label.threshold=0.4321",
        ],
        "clean": ["clean", run_directory],
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    arguments = parser.parse_args()
    directory = arguments.work / "commands"
    print(describe_machine())
    for original_run in arguments.runs:
        # Results are never modified in place, so hard links suffice. The log and the progress file are.
        ignore_files = shutil.ignore_patterns("features", "log.txt", "progress.jsonl", ".*.lock")
        run_directory = shutil.copytree(
            original_run, remove_directory(directory) / "run", ignore=ignore_files, copy_function=os.link
        )
        print(
            f"{original_run}: {sum(shard.image_count for shard in RunStore(run_directory).load_plan().shards):,} images"
        )
        for title, command in list_commands(run_directory, directory).items():
            cost = measure_command(*command)
            # Memory is sampled, so it is unreliable for short commands.
            memory = f"{cost.peak_memory['command'] / 1e6:>7.0f} MB" if cost.seconds > 1 else ""
            print(f"  {title:<30}{cost.seconds:>7.1f} s{memory}", flush=True)


if __name__ == "__main__":
    main()
