"""The default recipe's models with random weights, and generated images. Nothing is downloaded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import skimage
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from lexidet.models.runtime.inference import select_device

SAMPLE_IMAGE_NAMES = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
SPECIAL_TOKENS = (
    "<pad>",
    "<end>",
    "<unk>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
)
CHAT_TEMPLATE = "{% for part in messages[0].content %}{{ part.text if part.text else '<image>' }}{% endfor %}"
TINY_LAYER_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TILED_FRACTION = 0.43  # as on real photos
MEAN_OBJECT_COUNT = 17  # boxes with objectness above 0.3 on an average COCO photo
OBJECTNESS_MEAN_AND_STD = -3.3, 2.6  # of the logit: of 100 boxes, 17 pass 0.3 and 59 pass 0.02, as on COCO


def generate_images(count: int, *sizes: tuple[int, int]) -> Iterator[Image.Image]:
    """Yield `count` distinct crops of scikit-image's sample images, cycling through `sizes`."""
    sample_images = [
        Image.open(Path(skimage.__file__).parent / "data" / name).convert("RGB") for name in SAMPLE_IMAGE_NAMES
    ]
    corners = torch.rand(count, 4, generator=torch.Generator().manual_seed(0)) * 0.3
    for index, (left, top, right, bottom) in enumerate(corners.tolist()):
        width, height = (image := sample_images[index % len(sample_images)]).size
        box = left * width, top * height, (1 - right) * width, (1 - bottom) * height
        yield image.resize(sizes[index % len(sizes)], box=box)


def save_models(directory: Path, tiny: bool) -> dict[str, Any]:
    """Save the models and return the settings that name them. They have the real models' sizes, unless `tiny`."""
    torch.manual_seed(0)
    layer_sizes = TINY_LAYER_SIZES if tiny else {}
    backbone_sizes = layer_sizes or {"hidden_size": 384, "num_attention_heads": 6}
    components_by_stage = {
        "propose": (_build_tiny_detr() if tiny else _build_detr(), transformers.DetrImageProcessor()),
        "embed": (
            transformers.SiglipModel(
                transformers.SiglipConfig(
                    text_config=layer_sizes | {"bos_token_id": 1, "eos_token_id": 1}, vision_config=layer_sizes
                )
            ),
            transformers.SiglipImageProcessor(),
            _build_tokenizer(32_000, model_max_length=64),
        ),
        "train": (
            transformers.Dinov2Model(transformers.Dinov2Config(**backbone_sizes)),
            transformers.BitImageProcessor(),
        ),
        "caption": _build_captioner(layer_sizes),
    }
    for stage, components in components_by_stage.items():
        for component in components:
            component.save_pretrained(directory / stage)
    settings: dict[str, Any] = {f"{stage}.model": str(directory / stage) for stage in components_by_stage}
    settings |= {"propose.detectors": []}
    return settings | {"train-grounder.model": settings["train.model"], "caption.attempts": 1, "caption.min_words": 0}


def save_detector(directory: Path, tiny: bool) -> dict[str, Any]:
    """Save an open-vocabulary detector, and return the setting that names it."""
    torch.manual_seed(0)
    for component in _build_owl(TINY_LAYER_SIZES if tiny else {}):
        component.save_pretrained(directory / "owl")
    return {"propose.detectors": str(directory / "owl")}


def _build_tokenizer(vocabulary_size: int, **options: Any) -> Any:
    vocabulary = {
        word: index
        for index, word in enumerate(
            [*SPECIAL_TOKENS, *(f"w{word_index}" for word_index in range(vocabulary_size - len(SPECIAL_TOKENS)))]
        )
    }
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special_tokens = {
        "pad_token": "<pad>",
        "eos_token": "<end>",
        "unk_token": "<unk>",
        "extra_special_tokens": list(SPECIAL_TOKENS[3:]),
    }
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens, **options)


def _build_captioner(layer_sizes: dict[str, int]) -> tuple[Any, Any]:
    """Return a model with SmolVLM-256M's shape, which never ends a caption early, and its processor."""
    text = layer_sizes or {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
    }
    text = text | {"model_type": "llama", "num_key_value_heads": 1 if layer_sizes else 3, "vocab_size": 49_280}
    vision = layer_sizes or {"hidden_size": 768, "num_attention_heads": 12}
    config = transformers.Idefics3Config(
        text_config=text | {"eos_token_id": 1, "pad_token_id": 0},
        vision_config=vision | {"image_size": 512, "patch_size": 16},
        scale_factor=4,
        image_token_id=SPECIAL_TOKENS.index("<image>"),
        pad_token_id=0,
    )
    image_processor = transformers.Idefics3ImageProcessor(max_image_size={"longest_edge": 512})
    processor = transformers.Idefics3Processor(
        image_processor, _build_tokenizer(49_280), image_seq_len=64, chat_template=CHAT_TEMPLATE
    )
    return transformers.Idefics3ForConditionalGeneration(config), processor


@torch.no_grad()
def _build_owl(layer_sizes: dict[str, int]) -> tuple[Any, Any]:
    """Return an OWL-ViT and its processor. Box sizes vary by image, so that about `TILED_FRACTION` are tiled."""
    vision_config = layer_sizes | {"image_size": 192} if layer_sizes else {}
    config = transformers.OwlViTConfig(
        text_config=layer_sizes, vision_config=vision_config, projection_dim=layer_sizes.get("hidden_size", 512)
    )
    owl, size = transformers.OwlViTForObjectDetection(config).eval(), config.vision_config.image_size
    image_processor = transformers.OwlViTImageProcessor(size={"height": size, "width": size})
    for layer in (*owl.box_head.children(), *owl.class_head.children()):
        if isinstance(layer, torch.nn.Linear):
            layer.weight.normal_(std=layer.in_features**-0.5)
    owl.class_head.logit_shift.weight.zero_()
    owl.class_head.logit_shift.bias.fill_(-0.5)
    owl.class_head.logit_scale.weight.zero_()
    owl.class_head.logit_scale.bias.fill_(9)
    owl.to(device := select_device())
    pixels = image_processor(list(generate_images(20, (640, 480))), return_tensors="pt").pixel_values.to(device)
    features, head = owl.image_embedder(pixels)[0].flatten(1, 2), owl.box_head
    outputs = head(features)[..., 2].mean(1)  # of the width, in each image
    scale = 1 / outputs.std()
    head.dense2.weight[2:] = scale * head.dense2.weight[2].clone()
    # A box's side is small if it is under a tenth of the image's, and its logit starts from that of a patch.
    limit = torch.logit(torch.tensor(0.1)) - owl.box_bias[0, 2].cpu()
    head.dense2.bias[2:] = (
        limit - head(features)[..., 2].quantile(0.25, dim=1).quantile(TILED_FRACTION).cpu() + head.dense2.bias[2].cpu()
    )
    return owl.cpu(), transformers.OwlViTProcessor(image_processor, _build_tokenizer(49_408, model_max_length=16))


@torch.no_grad()
def _build_detr() -> Any:
    """Return a DETR whose heads are calibrated to realistic box counts and sizes, which set later stages' cost."""
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]), num_labels=1)
    detr = transformers.DetrForObjectDetection(config).eval()
    detr.model.query_position_embeddings.weight.normal_(std=30)  # so that queries attend to different positions
    for layer in detr.model.decoder.layers:
        layer.encoder_attn.o_proj.weight *= 10
    batch = transformers.DetrImageProcessor()(
        list(generate_images(len(SAMPLE_IMAGE_NAMES), (960, 720))), do_resize=False, return_tensors="pt"
    )
    queries = detr.model(**batch).last_hidden_state

    def calibrate_layer(layer: Any, inputs: torch.Tensor, mean: list[float], std: list[float]) -> None:
        centered = inputs.flatten(0, 1) - inputs.mean(1).repeat_interleave(inputs.shape[1], 0)
        layer.weight *= (torch.tensor(std) / (centered @ layer.weight.T).std(0))[:, None]
        layer.bias.copy_(torch.tensor(mean) - layer.weight @ inputs.mean((0, 1)))

    calibrate_layer(
        detr.class_labels_classifier, queries, [OBJECTNESS_MEAN_AND_STD[0], 0], [OBJECTNESS_MEAN_AND_STD[1], 0]
    )
    first, second, last = detr.bbox_predictor.layers
    calibrate_layer(last, second(first(queries).relu()).relu(), [0, 0, -2, -2], [1] * 4)
    return detr


@torch.no_grad()
def _build_tiny_detr() -> Any:
    """Return a tiny DETR with `MEAN_OBJECT_COUNT` queries, each with an objectness above 0.3."""
    resnet = transformers.ResNetConfig(out_features=["stage4"], embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4)
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "d_model": 32}
    config = transformers.DetrConfig(
        backbone_config=resnet, num_queries=MEAN_OBJECT_COUNT, num_labels=1, init_std=0.2, **layers
    )
    detr = transformers.DetrForObjectDetection(config).eval()
    detr.class_labels_classifier.weight.zero_()
    detr.class_labels_classifier.bias.copy_(torch.tensor([0, 0.5]))
    for layer in detr.bbox_predictor.layers:  # so that no box is degenerate
        torch.nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    detr.bbox_predictor.layers[-1].bias.copy_(torch.tensor([0, 0, -1, -1]))
    return detr
