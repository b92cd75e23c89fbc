"""Builders of targets and tiny pretrained models for the tests of `models`."""

import numpy as np
import torch
import transformers as hf
from torch.overrides import TorchFunctionMode

from lexidet.models.encoders.region_encoder import Regions
from lexidet.models.losses.targets import DetectionTarget
from lexidet.models.runtime.views import to_view

TINY_TRANSFORMER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def build_target(xyxy, is_positive=True):
    """Return a target whose boxes all have class 0."""
    labels = torch.zeros(len(xyxy), dtype=torch.long)
    return DetectionTarget(torch.tensor(xyxy, dtype=torch.float32), labels, torch.full((len(xyxy),), is_positive))


def build_clip_tokenizer():
    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz0123456789." for end in ("", "</w>")]
    return hf.CLIPTokenizer(
        vocab={token: index for index, token in enumerate(["!", *letters, "<|startoftext|>", "<|endoftext|>"])},
        merges=[],
    )


def save_components(directory, *components):
    for component in components:
        component.save_pretrained(directory)
    return str(directory)


def save_tiny_owl(directory, family="Owlv2"):
    torch.manual_seed(0)
    tokenizer = build_clip_tokenizer()
    vision = {**TINY_TRANSFORMER, "image_size": 64, "patch_size": 16}
    model = getattr(hf, f"{family}ForObjectDetection")(
        getattr(hf, f"{family}Config")(
            text_config={**TINY_TRANSFORMER, "vocab_size": len(tokenizer)}, vision_config=vision, projection_dim=32
        )
    )
    for head in (model.box_head, model.class_head, getattr(model, "objectness_head", model.box_head)):
        for parameter in head.parameters():
            parameter.data.normal_(std=0.05)
    image_processor = getattr(hf, f"{family}ImageProcessor")(size={"height": 64, "width": 64})
    return save_components(directory, model, getattr(hf, f"{family}Processor")(image_processor, tokenizer))


def save_tiny_sam(directory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "embed_dim_per_stage": [8, 16, 32, 64], "blocks_per_stage": [1, 1, 1, 1]}
    backbone = hf.Sam2HieraDetConfig(image_size=[128, 128], global_attention_blocks=[], **sizes)
    vision = hf.Sam2VisionConfig(
        backbone_config=backbone,
        backbone_channel_list=[64, 32, 16, 8],
        backbone_feature_sizes=[[32, 32], [16, 16], [8, 8]],
        fpn_hidden_size=32,
    )
    config = hf.Sam2Config(
        vision_config=vision,
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 32},
        initializer_range=0.3,
    )
    return save_components(directory, hf.Sam2Model(config), hf.Sam2ImageProcessor())


def limit_batch_size(function, capacity, get_batch_size):
    """Wrap `function` so that it raises an out-of-memory error if `get_batch_size(*arguments)` exceeds `capacity`."""

    def call_within_capacity(*arguments):
        if get_batch_size(*arguments) > capacity:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return function(*arguments)

    return call_within_capacity


def embed_boxes(encoder, image, boxes):
    """Return the (N, D) embeddings of the normalized `boxes` in the PIL `image`."""
    (embeddings,) = encoder.embed_regions([Regions(to_view(image, encoder.device), boxes.numpy(), np.ones(len(boxes)))])
    return torch.from_numpy(embeddings[:-1]).float()


class SynchronizationCounter(TorchFunctionMode):
    """Counts the calls that make the host wait for a GPU: copies to it, and operations whose shape depends on data."""

    NAMES = {"cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "nms"}
    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        name = getattr(function, "__name__", "")
        indices = arguments[1] if name in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        self.count += name in self.NAMES or any(getattr(index, "dtype", None) is torch.bool for index in indices)
        return function(*arguments, **(options or {}))
