"""Text and box embeddings from each type of encoder."""

import torch
import transformers as hf
from PIL import Image
from torch.nn.functional import normalize

from lexidet.models.encoders.close_ups import compute_context_windows
from lexidet.models.encoders.region_encoder import CROP_CONTEXT_SCALE, ImageTextEncoder
from lexidet.schemas.settings import EmbedSettings

from ....support.model_inputs import TINY_TRANSFORMER, build_clip_tokenizer, embed_boxes, save_components

BOXES = torch.tensor([[0.25, 0.05, 0.7, 0.75], [0.55, 0.15, 0.7, 0.8]])


def test_open_clip_and_transformers_give_the_same_embeddings(coffee_image):
    embeddings = []
    for name in ("google/siglip-base-patch16-224", "timm/ViT-B-16-SigLIP"):
        encoder = ImageTextEncoder(EmbedSettings(model=name, precision="fp32"))
        boxes = embed_boxes(encoder, coffee_image, BOXES)
        embeddings.append(torch.cat([boxes, encoder.embed_texts(["a photo of a cup", "a photo of a dog"])]))
    assert (embeddings[0] * embeddings[1]).sum(1).min() > 0.99
    assert embeddings[0][0] @ embeddings[0][2] > embeddings[0][0] @ embeddings[0][3] + 0.03


def test_a_class_token_clip_crops_each_box(tmp_path, coffee_image):
    tokenizer = build_clip_tokenizer()
    text_config = {
        **TINY_TRANSFORMER,
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "bos_token_id": tokenizer.bos_token_id,
    }
    model = hf.CLIPModel(
        hf.CLIPConfig(text_config=text_config, vision_config=TINY_TRANSFORMER, projection_dim=16)
    ).eval()
    encoder = ImageTextEncoder(
        EmbedSettings(model=save_components(tmp_path, model, tokenizer, hf.CLIPImageProcessor()), precision="fp32")
    )
    size = torch.tensor([coffee_image.size]).float()
    windows = (compute_context_windows(BOXES[None], size, CROP_CONTEXT_SCALE)[0] * size.tile(2)).round().tolist()
    crops = [coffee_image.crop(window).resize((224, 224), Image.Resampling.BICUBIC) for window in windows]
    reference = model.get_image_features(**hf.CLIPImageProcessor()(crops, return_tensors="pt"))
    assert torch.allclose(embed_boxes(encoder, coffee_image, BOXES), normalize(reference.pooler_output), atol=3e-3)
    assert torch.allclose(
        encoder.embed_texts(["cat"]), encoder.embed_texts(["cat", "a much longer text"])[:1], atol=1e-5
    )


def test_reduced_precision_agrees_with_fp32(coffee_image):
    """It is half precision or int8, depending on the device."""
    reduced, full = (
        embed_boxes(ImageTextEncoder(EmbedSettings(precision=precision, size=160, views=0)), coffee_image, BOXES)
        for precision in ("auto", "fp32")
    )
    assert not reduced.equal(full) and (reduced * full).sum(1).min() > 0.99
