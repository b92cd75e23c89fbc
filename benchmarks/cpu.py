"""Labelling on a CPU through the command: the default recipe beside the stock loop, and `fast` beside stock OWL-ViT."""

from pathlib import Path
from typing import Any

from common import COCO_ROOT, WITHOUT_DETECTORS, create_parser, describe_machine, link_images, read_classes
from stock_loop import StockLoop, time_per_image
from throughput import print_step_times, time_command

from lexidet.pipeline.graph.jobs import compute_wall_seconds
from lexidet.schemas.settings import Settings

FP32 = {"propose.precision": "fp32", "embed.precision": "fp32"}
# Each variant's recipe and settings.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "default": ("default", {}),
    "fp32": ("default", FP32),
    "without-detectors": ("default", WITHOUT_DETECTORS | FP32),
    "fast": ("fast", {}),
}


def time_variant(name: str, paths: list[Path], directory: Path, executor: str, stock_seconds: float) -> None:
    (recipe, settings), source = VARIANTS[name], link_images(directory / f"val-{len(paths)}", paths)
    settings = settings | {"ray.executor": executor}
    seconds, job_graph = time_command(source, directory / "run", read_classes(), settings, f"--recipe={recipe}")
    steps = (step for step in job_graph.steps.values() if step.name != "dictionary")
    job_seconds = compute_wall_seconds([job for step in steps for job in job_graph.load_result_entries(step).values()])
    print(f"{name}, {len(paths)} photos")
    for title, value in (("from start to exit", seconds / len(paths)), ("while jobs ran", job_seconds / len(paths))):
        print(f"  {title}: {value:.2f} s a photo, {stock_seconds / value:.2f}x the stock rate")
    print_step_times(job_graph, len(paths))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--photos", type=int, default=16, help="`fast` takes ten times as many")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--executor", default="auto")
    arguments = parser.parse_args()
    all_paths, stock_loop = sorted((COCO_ROOT / "val").iterdir()), StockLoop(Settings(), read_classes())
    paths = all_paths[: arguments.photos]
    owl_seconds, loop_seconds = (
        time_per_image(call, paths) for call in (stock_loop.detect_boxes, stock_loop.label_image)
    )
    one_name_seconds = time_per_image(StockLoop(Settings(), ["person"]).detect_boxes, paths)
    print(f"{describe_machine()}\nstock loop: {loop_seconds:.2f} s a photo")
    print(f"stock OWL-ViT: {owl_seconds:.2f} s a photo, or {one_name_seconds:.2f} s for one name")
    for name in arguments.variants:
        own_paths, stock_seconds = (
            (all_paths[: 10 * len(paths)], owl_seconds) if name == "fast" else (paths, loop_seconds)
        )
        time_variant(name, own_paths, arguments.work / "cpu", arguments.executor, stock_seconds)


if __name__ == "__main__":
    main()
