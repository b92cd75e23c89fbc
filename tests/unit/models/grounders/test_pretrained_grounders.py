"""OWL-ViT, OWLv2 and Grounding DINO, as tiny models with random weights."""

import pytest
import torch
from safetensors.torch import load_file
from torchvision.ops import box_iou
from transformers import AutoModelForZeroShotObjectDetection

from lexidet.models.grounders.base import load_grounder
from lexidet.models.proposers.base import load_proposer
from lexidet.models.runtime.views import to_view
from lexidet.schemas.settings import ProposeSettings

from ....support.model_inputs import save_tiny_owl

WORDS = [f"word{index}" for index in range(60)]


@pytest.fixture(scope="module", params=["OwlViT", "Owlv2"])
def owl_directory(tmp_path_factory, request):
    return save_tiny_owl(tmp_path_factory.mktemp("owl"), request.param)


@pytest.mark.parametrize("size", [(200, 100), (100, 200)])
def test_owl_agrees_with_the_reference_post_processing(size, owl_directory, coffee_image, on_cpu):
    grounder, image = load_grounder(owl_directory, "fp32"), coffee_image.resize(size)
    grounder.batch_runner.batch_size = 2
    views = [to_view(source_image, grounder.device) for source_image in (coffee_image, image)]
    # The vectors are computed for other prompts, and in a batch with another image.
    detections = grounder.predict_batch(views, ["object"])
    boxes, scores = detections.boxes[1], detections.compute_logits(grounder.embed_prompts(["cat", "dog"]))[1].sigmoid()
    inputs = grounder.processor(text=["a photo of a cat", "a photo of a dog"], images=image, return_tensors="pt")
    pixels = grounder.normalization(grounder.resize_views(views[1:]), grounder.device, torch.float32)
    assert (pixels - inputs.pixel_values).abs().mean() < 0.02
    outputs = AutoModelForZeroShotObjectDetection.from_pretrained(owl_directory)(**{**inputs, "pixel_values": pixels})
    (reference,) = grounder.processor.post_process_grounded_object_detection(outputs, 0, [size[::-1]])
    assert torch.allclose(boxes, (reference["boxes"] / torch.tensor(size * 2)).clamp(0, 1), atol=1e-4)
    assert torch.allclose(scores.amax(1), reference["scores"], atol=1e-4)
    assert load_proposer(owl_directory, ProposeSettings()).propose_batch(views)[1][1].shape == (16,)


@pytest.mark.parametrize("has_bfloat16", [True, False], ids=["half precision", "int8"])
def test_owl_in_reduced_precision_is_close_to_fp32(owl_directory, coffee_image, monkeypatch, has_bfloat16):
    monkeypatch.setattr("lexidet.models.runtime.inference.has_bfloat16", lambda _: has_bfloat16)
    reduced, full = (
        grounder.predict_batch([to_view(coffee_image, grounder.device)], ["cup"])
        for grounder in (load_grounder(owl_directory, "auto"), load_grounder(owl_directory, "fp32"))
    )
    assert all(tensor.dtype == torch.float32 for tensor in reduced) and not reduced.vectors.equal(full.vectors)
    assert torch.allclose(reduced.boxes, full.boxes, atol=0.005)
    assert torch.allclose(reduced.vectors, full.vectors, atol=0.05)


def test_owl_finds_an_object_at_a_reduced_size(coffee_image):
    boxes = []
    for size in (None, 576):
        grounder = load_grounder("google/owlvit-base-patch32", "auto", size)
        detections = grounder.predict_batch([to_view(coffee_image, grounder.device)], ["spoon"])
        boxes.append(detections.select_best(1).boxes[0])
    assert detections.boxes.shape[1] == 18**2 and box_iou(*boxes) > 0.5


def test_each_decoder_head_keeps_its_own_weights(tiny_grounding_dino):
    loaded, stored = (
        load_grounder(str(tiny_grounding_dino), "fp32").model.cpu().state_dict(),
        load_file(tiny_grounding_dino / "model.safetensors"),
    )
    head_keys = [name for name in stored if "bbox_embed.1" in name]
    assert head_keys and all(loaded[name].equal(stored[name]) for name in head_keys)


def test_a_long_vocabulary_is_split_and_each_name_scored_on_its_own_tokens(tiny_grounding_dino, coffee_image):
    grounder = load_grounder(str(tiny_grounding_dino), "fp32")
    names = [" ".join(WORDS[index : index + 1 + index % 3]) for index in range(30)] + ["word1. word2"]
    prompts = list(grounder.encode_prompts(names))
    assert len(prompts) > 3 and all(len(tokens) <= 24 for tokens, _ in prompts)
    decoded_names = [grounder.processor.tokenizer.decode(tokens[span]) for tokens, spans in prompts for span in spans]
    assert decoded_names == [name.replace(".", "") for name in names]
    results = list(
        grounder.ground_names(grounder.preprocess_view(view := to_view(coffee_image, grounder.device)), names)
    )
    _, (scores,), label_offset = results[1]
    reference = grounder.model(
        **grounder.processor(
            images=coffee_image,
            text=" . ".join(names[label_offset : label_offset + scores.shape[1]]) + " .",
            return_tensors="pt",
        ).to(grounder.device)
    )
    expected = reference.logits[0, :, 1 : 1 + len(names[label_offset].split())].sigmoid().mean(1)
    assert torch.allclose(scores[:, 0], expected, atol=1e-5)
    detections = grounder.predict_batch([view], names)
    all_scores = detections.compute_logits(grounder.embed_prompts(names))[0].sigmoid()
    assert all_scores.shape == (len(scores) * len(prompts), len(names))
    assert torch.allclose(all_scores[len(scores) : 2 * len(scores), label_offset], expected, atol=1e-4)
