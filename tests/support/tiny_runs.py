"""Seeded runs on generated images and tiny random models. They need no downloaded file, no Ray and no Prefect."""

import json
import shutil

import numpy as np
import torch
import transformers
from PIL import Image

import lexidet
from lexidet.benchmarks import random_models

CLASS_NAMES = ["cat", "dog", "cup"]  # the last has no human boxes
CLASS_COLORS = [(220, 40, 40), (40, 200, 60), (50, 60, 230)]
IMAGE_COUNT, ANNOTATED_COUNT, STEP_COUNT = 8, 5, 3
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} <end> {% endfor %}"
TRAINING_STAGES = ("train-rpn", "train-grounder", "train")
INFERENCE_STAGES = ("propose", "embed", "ground", "caption")

HEAD_SETTINGS = {
    "dense": {"train.head": "dense"},
    "atss": {"train.head": "atss", "train.text_learning_rate": 1e-4},
    "two-stage": {"train.head": "two-stage", "train.encoder_weight": 0.35, "mining.min_score": 0.01},
    "query": {"train.head": "query", "train.conditional_share": 0.5},
    "yolo": {"train.head": "yolo", "train.model": "darknet-s", "train.backbone_learning_rate": 1e-4, "train.size": 64},
    "llmdet": {"train.head": "query", "llmdet.enabled": True},
}


def write_source(directory, image_count=IMAGE_COUNT, annotated_count=ANNOTATED_COUNT, seed=0):
    """Write images of colored rectangles, and a COCO file with boxes for some of them and a caption for each.

    The images are BMP files, whose bytes, and therefore image ids, do not depend on a compression library.
    """
    directory.mkdir(parents=True)
    random, images, annotations = np.random.default_rng(seed), [], []
    for image_index in range(image_count):
        pixels = random.integers(0, 160, (8, 10, 3), dtype=np.uint8).repeat(10, 0).repeat(10, 1)
        for class_index, color in enumerate(CLASS_COLORS):
            x, y, width, height = random.integers([0, 0, 20, 20], [55, 40, 45, 40]).tolist()
            pixels[y : y + height, x : x + width] = color
            if image_index < annotated_count and class_index < 2:
                annotations.append({"image_id": image_index, "category_id": class_index, "bbox": [x, y, width, height]})
        file_name = f"{seed}-{image_index}.bmp"
        Image.fromarray(pixels).save(directory / file_name)
        images.append({"id": image_index, "file_name": file_name, "width": 100, "height": 80})
        caption = f"{CLASS_NAMES[image_index % 3]} w{10 + image_index} w{30 + image_index} {CLASS_NAMES[0]}"
        annotations.append({"image_id": image_index, "caption": caption})
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES[:2])]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "boxes.json").write_text(json.dumps(coco))
    return directory


def save_models(directory):
    """Save the random models, and return the settings of a short fp32 run that uses them."""
    settings = random_models.save_models(directory, tiny=True)
    tokenizer_path = directory / "embed/tokenizer.json"
    for index, name in enumerate(CLASS_NAMES):  # its words are w0, w1 and so on
        tokenizer_path.write_text(tokenizer_path.read_text().replace(f'"w{index}"', f'"{name}"'))
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["embed.model"])
    tokenizer.chat_template = CHAT_TEMPLATE
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.1, **shape)
    torch.manual_seed(0)
    for part in (transformers.LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(directory / "language")
    proposer = transformers.DetrForObjectDetection.from_pretrained(settings["propose.model"])
    # As it is saved, its objectness scores all tie and its boxes nearly coincide.
    torch.nn.init.normal_(proposer.class_labels_classifier.weight, std=0.05)
    torch.nn.init.normal_(proposer.model.query_position_embeddings.weight, std=5)
    proposer.model.decoder.layers[0].encoder_attn.o_proj.weight.data *= 10
    proposer.bbox_predictor.layers[-1].bias.data[2:] = -0.5
    proposer.save_pretrained(settings["propose.model"])
    training = {"model": settings["train.model"], "size": 84, "width": 32, "steps": STEP_COUNT, "batch_size": 2}
    return {
        **settings,
        **{f"{stage}.{key}": value for stage in TRAINING_STAGES for key, value in training.items()},
        **{f"{stage}.precision": "fp32" for stage in (*TRAINING_STAGES, *INFERENCE_STAGES)},
        "train.min_boxes": 0,
        "ingest.holdout": 0,
        "ingest.shard_size": IMAGE_COUNT,
        "dictionary.wordnet": None,
        "propose.size": 96,
        "label.objectness_weight": 0.5,
        "embed.size": 96,
        "embed.views": 1,
        "embed.view_size": 64,
        "caption.max_tokens": 6,
        "llmdet.model": str(directory / "language"),
        "llmdet.min_words": 3,
        "llmdet.align_steps": STEP_COUNT,
        "llmdet.align_batch_size": 2,
    }


def create_labelled_run(directory, settings):
    """Run the stages that every head starts from, with a trained proposer and grounder. Return the run directory."""
    settings = settings | {"train-rpn.enabled": True, "train-grounder.aligned": True, "caption.enabled": False}
    settings |= {"label.threshold": 0, "label.min_score": 0}
    source = write_source(directory / "source")
    lexidet.run(source, directory / "run", CLASS_NAMES, until="shard", settings=settings, quiet=True)
    return directory / "run"


def train_copy(labelled_run, output_directory, settings):
    """Run the `train` stage in a copy of `labelled_run`, and return that copy."""
    shutil.copytree(labelled_run, output_directory)
    lexidet.resume(output_directory, until="train", settings=settings, quiet=True)
    return output_directory
