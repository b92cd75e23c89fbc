"""Export of a native detector as one ONNX model, from resized pixels to boxes after NMS."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from ...schemas.concepts import ClassListSpec, read_classes
from ...schemas.errors import LexidetError
from ...schemas.io.atomic import atomic_write
from ...schemas.io.format_version import PUBLIC_FORMAT_VERSION
from ...schemas.io.overwrite_guard import DIGEST_PLACEHOLDER, append_checksum, require_replaceable, resolve_output_path
from ..heads.base import OneStageHead
from ..heads.postprocess import MIN_REFINEMENT_SCORE, NMS_IOU_THRESHOLD, Detections, FeatureMaps, refine_boxes
from .native import Detector

PRE_NMS_TOP_K, MAX_DETECTIONS = 3000, 300  # (box, class) pairs before and after NMS
PRODUCER_NAME = "lexidet"


class OnnxExportWrapper(nn.Module):
    """`Detector.predict_detections` with static shapes: the top detections, padded with scores of 0."""

    def __init__(self, detector: Detector, names: list[str]) -> None:
        super().__init__()
        if not isinstance(detector.fused_head, OneStageHead):
            raise LexidetError("only a dense, atss or yolo detector exports to ONNX; train one on the same labels")
        self.backbone = detector.fused_backbone
        self.head = detector.fused_head
        self.prompts = detector.encode_prompts(names)

    def forward(self, pixels: Tensor, text_embeddings: Tensor | None = None) -> tuple[Tensor, ...]:
        head, feature_maps = self.head, FeatureMaps(self.backbone(pixels))
        prompts = self.prompts if text_embeddings is None else head.encode_prompts(text_embeddings)
        boxes, scores = (tensor[0] for tensor in head.predict_candidates(feature_maps, prompts))
        score, flat_index = torch.cat([scores.T.flatten(), scores.new_zeros(PRE_NMS_TOP_K)]).topk(PRE_NMS_TOP_K)
        label = flat_index // len(boxes) * (score > 0)
        detections = _apply_static_nms(Detections(boxes[flat_index % len(boxes)].clamp(0, 1), score, label, score))
        if head.refiner:
            refined_boxes = refine_boxes(detections.xyxy[None], head.refiner, feature_maps.backbone_features)[0]
            detections = _apply_static_nms(
                detections._replace(
                    xyxy=refined_boxes.where(detections.score[:, None] >= MIN_REFINEMENT_SCORE, detections.xyxy)
                )
            )
        return detections[:3]


def _apply_static_nms(detections: Detections) -> Detections:
    offset_boxes = detections.xyxy + 2 * detections.label[:, None]  # so that boxes of different classes never overlap
    keep_mask = torch.zeros_like(detections.score).index_fill(
        0, nms(offset_boxes, detections.score, NMS_IOU_THRESHOLD), 1
    )
    has_area = (detections.xyxy[:, 2:] > detections.xyxy[:, :2]).all(1)
    score, order = (detections.score * keep_mask * has_area).topk(MAX_DETECTIONS)
    return detections.select_rows(order)._replace(score=score)


def export_onnx(
    model: str | Path, to: str | Path, classes: ClassListSpec | None = None, text_input: bool = False
) -> None:
    """Export the detector of `model`, a run or a checkpoint, with `classes` built in or with a text-embedding input."""
    import onnx

    if text_input and classes is not None:
        raise LexidetError("`classes` and `text_input` are mutually exclusive: a text input replaces built-in classes")
    # Concatenated protobuf messages merge, so the appended checksum becomes another metadata entry.
    checksum = onnx.StringStringEntryProto(key="checksum", value=json.dumps(DIGEST_PLACEHOLDER.decode()))
    checksum_trailer = onnx.ModelProto(metadata_props=[checksum]).SerializeToString()
    require_replaceable(to := resolve_output_path(to), template=checksum_trailer)
    detector = Detector.load(model, "fp32")
    names = detector.classes if classes is None else read_classes(classes)
    inputs = {"pixels": torch.zeros(1, detector.size, detector.size, 3, dtype=torch.uint8, device=detector.device)}
    dynamic_shapes = None
    if text_input:
        inputs["texts"] = detector.vocabulary.embed_names(names)[:1].repeat(3, 1).to(detector.device)
        dynamic_shapes = {}, {0: torch.export.Dim("names", min=1)}
    for logger_name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            OnnxExportWrapper(detector, names).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["boxes", "scores", "labels"],
            dynamic_shapes=dynamic_shapes,
            verbose=False,
        )
    assert program
    proto = program.model_proto
    proto.producer_name = PRODUCER_NAME
    _remove_debug_information(proto)
    metadata = {"format": PUBLIC_FORMAT_VERSION, "size": detector.size} | ({} if text_input else {"names": names})
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})
    with atomic_write(to) as temporary_path:
        temporary_path.write_bytes(proto.SerializeToString())
        append_checksum(temporary_path, checksum_trailer)
        require_replaceable(to, template=checksum_trailer)  # the file may have changed during the export


def _remove_debug_information(message: Any) -> None:
    """Clear stack traces, which contain local paths, from an ONNX message and its subgraphs, functions and tensors."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for child in value if isinstance(value, Sequence) else [value]:
                _remove_debug_information(child)
