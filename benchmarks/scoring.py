"""Scoring against pycocotools and lvis, from files to metrics: in a warm process, and as a whole command."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from statistics import median

import numpy as np
from common import COCO_ROOT, DATA_ROOT, create_parser

from lexidet.schemas.metrics import score_files

REFERENCE_SCRIPTS = {
    "pycocotools": """
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
ground_truth = COCO(ground_truth_path)
evaluation = COCOeval(ground_truth, ground_truth.loadRes(results_path), "bbox")
evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
ap = evaluation.stats[0]
""",
    "lvis": """
import sys, types, numpy
numpy.float, sys.modules["lvis.vis"] = float, types.SimpleNamespace(LVISVis=None)
from lvis import LVISEval
evaluation = LVISEval(ground_truth_path, results_path, "bbox")
evaluation.run()
ap = evaluation.results["AP"]
""",
}


def write_synthetic_files(source: Path, copies: int, box_count: int, directory: Path) -> tuple[Path, Path]:
    """Write `source` repeated `copies` times, and jittered results whose class is correct a third of the time."""
    coco, generator = json.loads(source.read_text()), np.random.default_rng(0)
    categories, images, annotations, results = [entry["id"] for entry in coco["categories"]], [], [], []
    by_image = {image["id"]: [] for image in coco["images"]}
    for annotation in coco["annotations"]:
        by_image[annotation["image_id"]].append(annotation)
    for image_id, image in enumerate(coco["images"] * copies, 1):
        images.append({**image, "id": image_id})
        image_annotations = by_image[image["id"]]
        annotations += [
            {**entry, "image_id": image_id, "id": index}
            for index, entry in enumerate(image_annotations, len(annotations) + 1)
        ]
        if not image_annotations:
            continue
        sampled = [image_annotations[index] for index in generator.integers(len(image_annotations), size=box_count)]
        xywh = np.array([entry["bbox"] for entry in sampled])
        xywh = np.abs(xywh + generator.normal(0, 0.15, xywh.shape) * np.tile(xywh[:, 2:], 2)).round(2)
        is_correct = generator.random(box_count) < 1 / 3
        labels = np.where(
            is_correct, [entry["category_id"] for entry in sampled], generator.choice(categories, box_count)
        )
        for bbox, label, score in zip(
            xywh.tolist(), labels.tolist(), generator.random(box_count).round(5), strict=True
        ):
            results.append({"image_id": image_id, "category_id": label, "bbox": bbox, "score": score})
    directory.mkdir(parents=True, exist_ok=True)
    paths = directory / f"{source.stem}-{copies}.json", directory / f"{source.stem}-{copies}-results.json"
    paths[0].write_text(json.dumps({"info": {}, **coco, "images": images, "annotations": annotations}))
    paths[1].write_text(json.dumps(results))
    return paths


def time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    with redirect_stdout(StringIO()):
        call()
    return time.perf_counter() - start


def compare_with_reference(reference: str, ground_truth_path: Path, results_path: Path, repeats: int) -> None:
    script = f"ground_truth_path, results_path = {str(ground_truth_path)!r}, {str(results_path)!r}"
    script += REFERENCE_SCRIPTS[reference]
    namespace = {}
    protocol, run = "lvis" if reference == "lvis" else "coco", partial(subprocess.run, check=True, capture_output=True)
    command = [
        Path(sys.executable).with_name("lexidet"),
        "score",
        ground_truth_path,
        results_path,
        "--protocol",
        protocol,
    ]
    score = partial(score_files, ground_truth_path, results_path, protocol=protocol)
    ap = score()["AP"]
    print(f"{ground_truth_path.name}: {len(json.loads(results_path.read_text())):,} boxes")
    for title, calls in {
        "in Python": (partial(exec, script, namespace), score),
        "command": (partial(run, [sys.executable, "-c", script]), partial(run, command)),
    }.items():
        reference_seconds, lexidet_seconds = map(
            median, zip(*([time_call(call) for call in calls] for _ in range(repeats)), strict=True)
        )
        print(
            f"  {title:<10} {reference} {reference_seconds:.2f} s, "
            f"Lexidet {lexidet_seconds:.3f} s: {reference_seconds / lexidet_seconds:.1f}x",
            flush=True,
        )
        if namespace:
            assert abs(ap - namespace["ap"]) < 1e-9
            namespace.clear()
    print(f"  with intervals, in Python: {time_call(partial(score, draws=500)):.2f} s", flush=True)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--sizes", nargs="+", default=["small", "medium", "large", "lvis"])
    parser.add_argument("--repeats", type=int, default=3, help="number of timings, whose median is shown")
    arguments = parser.parse_args()
    write_files = partial(write_synthetic_files, directory=arguments.work / "scoring")
    inputs = {
        "small": lambda: [
            DATA_ROOT / f"cocoapi/instances_val2014_{name}.json" for name in ("100", "fakebbox100_results")
        ],
        "medium": lambda: write_files(COCO_ROOT / "instances_val.json", 1, 100),
        "large": lambda: write_files(COCO_ROOT / "instances_val.json", 4, 100),
        "lvis": lambda: write_files(DATA_ROOT / "lvis/lvis_v0.5_val.json", 3, 300),
    }
    for size in arguments.sizes:
        compare_with_reference("lvis" if size == "lvis" else "pycocotools", *inputs[size](), arguments.repeats)
