"""The peer: an OWL model as transformers' documentation uses it, one image a call."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from common import BoxesByImage
from PIL import Image
from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

from lexidet.models import hub
from lexidet.schemas.box_matching import apply_class_nms
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.io.atomic import write_json

THRESHOLD, NMS_IOU, MAX_BOXES = 0.1, 0.5, 300


@cache
def load_model(name: str) -> tuple[Any, Any]:
    directory = hub.get_model_directory(name)
    return AutoProcessor.from_pretrained(directory), AutoModelForZeroShotObjectDetection.from_pretrained(directory)


@torch.inference_mode()
def detect_boxes(name: str, path: Path, classes: list[str]) -> Boxes:
    (processor, model), image = load_model(name), Image.open(path).convert("RGB")
    inputs = processor(text=[[f"a photo of a {label}" for label in classes]], images=image, return_tensors="pt")
    outputs = model(**inputs)
    (result,) = processor.post_process_grounded_object_detection(outputs, -1, [image.size[::-1]])
    # That keeps each box's best class, which gives the labels. Its other classes are candidates too, which raises AP.
    scores, indices = outputs.logits[0].sigmoid().flatten().topk(min(10 * MAX_BOXES, outputs.logits.numel()))
    rows, columns = indices // len(classes), indices % len(classes)
    confident = (scores >= THRESHOLD) & (columns == result["labels"][rows])
    names = [classes[index] for index in columns]
    boxes = Boxes.from_xyxy(
        result["boxes"][rows].numpy(), name=names, score=scores.numpy(), confident=confident.numpy()
    )
    return apply_class_nms(boxes.clip_to_image(*image.size), NMS_IOU)[:MAX_BOXES]


def predict_cached(name: str, paths: list[Path], classes: list[str], cache_path: Path) -> BoxesByImage:
    """Return each image's boxes by file name."""
    records = json.loads(cache_path.read_text()) if cache_path.exists() else {}
    if new_paths := [path for path in paths if path.name not in records]:
        records |= {path.name: detect_boxes(name, path, classes).to_records() for path in new_paths}
        write_json(cache_path, records)
    return {path.name: Boxes.from_records(records[path.name]) for path in paths}
