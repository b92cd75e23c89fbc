"""The real-time detector's speed beside Ultralytics YOLOv8s-worldv2, and its AP with and without each optimization.

Ultralytics is AGPL, so it is not a dependency: `pip install ultralytics` in an environment of your own.
"""

import json
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import (
    COCO_ROOT,
    DATA_ROOT,
    WITHOUT_DETECTORS,
    create_evaluator,
    create_parser,
    describe_machine,
    format_ap50,
    link_images,
    read_classes,
    read_human_boxes,
    sample_images,
)
from distillation import REAL_TIME, run_recipe
from PIL import Image
from strict import read_ground_truth

import lexidet
from lexidet.models.backbones.base import Backbone
from lexidet.models.detectors.native import Detector
from lexidet.models.heads.yolo import YoloHead
from lexidet.schemas import concepts
from lexidet.schemas.images.decoding import open_image
from lexidet.schemas.scoring.reports import format_comparison_lines
from lexidet.stages.evaluation.predict import MIN_SCORE

IMAGE_SIZE, IMAGE_COUNT = 640, 16


def load_yolo_world(text_embeddings: torch.Tensor, square: bool) -> Callable[[Image.Image], Any]:
    """Return YOLOv8s-worldv2's predict function. With random weights it detects nothing, so its NMS is free."""
    os.environ["YOLO_OFFLINE"] = "true"
    from ultralytics import YOLOWorld

    model_directory = YOLOWorld("yolov8s-worldv2.yaml")
    model_directory.model.txt_feats = torch.nn.functional.normalize(text_embeddings[None, :, :512], dim=-1)
    model_directory.model.model[-1].nc = len(text_embeddings)
    model_directory.model.names = {label: str(label) for label in range(len(text_embeddings))}
    return partial(model_directory.predict, imgsz=IMAGE_SIZE, rect=not square, conf=0.25, verbose=False, device="cpu")


def build_darknet_detector(trained: Detector) -> Detector:
    """Return the paper's S network, untrained, at YOLOv8s's size. A hook activates 100 anchors per level."""
    backbone = Backbone.from_pretrained("darknet-s", IMAGE_SIZE, pyramid=True)
    head = YoloHead(backbone.level_channels, 256, 1, trained.vocabulary.embeddings.shape[1], True, False, False).eval()
    for branches in head.level_heads:
        branches.objectness.register_forward_hook(lambda *call: _activate_first_anchors(call[2]))
    return Detector(backbone, head, trained.vocabulary, "fp32")


def _activate_first_anchors(logits: torch.Tensor) -> torch.Tensor:
    return logits.flatten().index_fill(0, torch.arange(100), 5).view(logits.shape)


def benchmark_speed(model_directory: Path) -> None:
    """Print the latency from a decoded image to boxes, in fp32 PyTorch. The predictors alternate on each image."""
    images = [Image.open(path).convert("RGB") for path in sorted((COCO_ROOT / "val").iterdir())[:IMAGE_COUNT]]
    detector, threads = Detector.load(model_directory, "fp32"), torch.get_num_threads()
    detector.backbone.size = IMAGE_SIZE
    for names in (read_classes(), concepts.read_classes(DATA_ROOT / "vocab/lvis_v1_categories.json")):
        text_embeddings = detector.vocabulary.embed_names(names)
        predictors = {
            "YOLOv8s-worldv2, square": load_yolo_world(text_embeddings, square=True),
            "YOLOv8s-worldv2, in the image's shape": load_yolo_world(text_embeddings, square=False),
            "real-time": partial(detector.predict, names=names),
            "darknet-s": partial(build_darknet_detector(detector).predict, names=names),
        }
        seconds = np.zeros((1 + IMAGE_COUNT, len(predictors)))
        for index, image in enumerate(images[:1] + images):  # the first only warms up
            for column, predict in enumerate(predictors.values()):
                torch.set_num_threads(threads)  # Ultralytics changes it
                start_time = time.perf_counter()
                predict(image)
                seconds[index, column] = time.perf_counter() - start_time
        for title, durations in zip(predictors, seconds[1:].T, strict=True):
            ratios = ", ".join(f"{np.median(seconds[1:, column] / durations):.2f}x" for column in (0, 1))
            print(f"{len(names)} names, {title}: {1000 * np.median(durations):.0f} ms; {ratios}", flush=True)


def benchmark_optimizations(model_directory: Path) -> None:
    ground_truth, classes = read_ground_truth("val"), read_classes()
    titles = "no optimization", "+ folded norms, channels last", "+ background anchors skipped", "+ half precision"
    for level, title in enumerate(titles):
        detector = Detector.load(model_directory, "auto" if level > 2 else "fp32")
        detector.head.skips_background = level > 1
        if not level:
            detector.fused_backbone, detector.fused_head = detector.backbone, detector.head
        predictions = {name: detector.predict(COCO_ROOT / "val" / name, classes, MIN_SCORE) for name in ground_truth}
        start_time = time.perf_counter()
        detector.predict([COCO_ROOT / "val" / name for name in list(ground_truth)[:50]], classes)
        seconds = (time.perf_counter() - start_time) / 50
        metrics = create_evaluator(ground_truth, predictions, classes).metrics
        print(f"{title}: AP50 {100 * metrics['AP50']:.2f}, AP {100 * metrics['AP']:.2f}, {1000 * seconds:.0f} ms")


def benchmark_fine_tuning(directory: Path, learning_rate: float, model_directory: Path) -> None:
    """Fine-tune on 40 aquarium images from class names, and report latency and forgetting on COCO images."""
    source = link_images(directory / "fish", sorted((DATA_ROOT / "aquarium/train/images").iterdir())[:40])
    coco = json.loads((COCO_ROOT / "instances_val.json").read_text())
    names = sample_images(read_ground_truth("val"), 48)
    coco["images"] = [image for image in coco["images"] if image["file_name"] in names]
    image_ids = {image["id"] for image in coco["images"]}
    coco["annotations"] = [box for box in coco["annotations"] if box["image_id"] in image_ids]
    val = link_images(directory / "earlier", [COCO_ROOT / "val" / name for name in names])
    (val / "instances.json").write_text(json.dumps(coco))
    settings = WITHOUT_DETECTORS | {
        "train.start_from": str(model_directory),
        "caption.enabled": False,
        "ground.enabled": False,
        "train.steps": 100,
    }
    settings["train.learning_rate"] = learning_rate
    classes = "fish,jellyfish,penguin,puffin,shark,starfish,stingray,person"
    result = lexidet.run(source, directory / "fine-tuned", classes, val, REAL_TIME, settings=settings, quiet=True)
    print(f"Fine-tuned at {learning_rate}:", *format_comparison_lines(result.report or {}), sep="\n")
    aquarium_boxes = read_human_boxes(DATA_ROOT / "aquarium")
    aquarium_boxes = {name: boxes for name, boxes in aquarium_boxes.items() if name.startswith("valid")}
    names = concepts.read_classes(classes)
    for name, boxes in aquarium_boxes.items():  # YOLO's coordinates are normalized
        aquarium_boxes[name] = replace(boxes, xyxy=boxes.xyxy * (open_image(DATA_ROOT / "aquarium" / name, 1).size * 2))
    for title, detector in (("before", Detector.load(model_directory)), ("after", Detector.load(result.folder))):
        predictions = {
            name: detector.predict(DATA_ROOT / "aquarium" / name, names, MIN_SCORE) for name in aquarium_boxes
        }
        print(f"The new classes {title}: {format_ap50(aquarium_boxes, predictions, names)}")


if __name__ == "__main__":
    print(describe_machine())
    directory = create_parser(__doc__).parse_args().work
    job_graph = run_recipe(COCO_ROOT / "train", directory / "distillation", "train", REAL_TIME)
    for benchmark in (
        benchmark_speed,
        benchmark_optimizations,
        *(partial(benchmark_fine_tuning, directory, learning_rate) for learning_rate in (4e-3, 4e-4)),
    ):
        benchmark(job_graph.get_result_path("train").with_suffix(""))
