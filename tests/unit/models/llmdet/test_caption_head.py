"""LLMDet's caption head and its language model, with a tiny random-weight Llama."""

import pytest
import torch

from lexidet.models.heads.dense import DenseHead
from lexidet.models.llmdet import language_model
from lexidet.models.llmdet.caption_head import CaptionHead, RegionQueries
from lexidet.models.ops import to_feature_map
from lexidet.schemas.settings import LlmdetSettings

from ....support.tiny_language_model import save_tiny_language_model

REGIONS = RegionQueries(
    torch.tensor([1, 0, 1]), torch.eye(3, 32), torch.tensor([[0, 0, 0.3, 0.3], [0.2, 0.1, 1, 1], [0.6, 0.6, 1, 1]])
)
PHRASES = ["cat", "red cup", "dog"]


@pytest.fixture(scope="module")
def language_model_directory(save_tiny_model):
    return save_tiny_language_model(save_tiny_model)


@pytest.fixture
def caption_head(language_model_directory, on_cpu):
    torch.manual_seed(0)
    return CaptionHead(LlmdetSettings(model=language_model_directory, max_tokens=12), 32, "fp32")


def randomize_cross_attention(caption_head):
    for attention in caption_head.cross_attention.values():
        attention.output.weight.data.normal_()


@pytest.mark.parametrize("max_pack_tokens", [1024, 70])
def test_packed_losses_equal_those_of_separate_chats(caption_head, monkeypatch, max_pack_tokens):
    monkeypatch.setattr(language_model, "MAX_PACK_TOKENS", max_pack_tokens)
    model, visual_tokens = caption_head.language_model, torch.randn(3, 20, 32)
    answers = ["A dog.", "Two cats on a mat.", "Snow"]
    packed_losses = model.compute_token_losses(model.build_prompt("Describe.", 99), visual_tokens, answers, {})
    for losses, sample_tokens, answer in zip(packed_losses, visual_tokens, answers, strict=True):
        turns = [{"role": "system", "content": "Describe."}, {"role": "user", "content": "<repo_name>" * 20}]
        prompt_ids = model.tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids
        input_ids = torch.tensor(prompt_ids + model.tokenizer.encode(f"{answer}<|im_end|>"))
        embeddings = model.embedding(input_ids)
        embeddings[input_ids == model.tokenizer.convert_tokens_to_ids("<repo_name>")] = sample_tokens
        labels = input_ids.masked_fill(torch.arange(len(input_ids)) < len(prompt_ids), -100)
        assert torch.isclose(losses.mean(), model.network(inputs_embeds=embeddings[None], labels=labels[None]).loss)


def test_a_caption_cannot_inject_the_end_token_and_a_truncated_one_has_none(caption_head):
    prompt, tokenize_answer = caption_head.image_prompt, caption_head.language_model.tokenize_answer
    assert tokenize_answer(prompt, "a<|im_end|>").count(prompt.eos_token_id) == 1
    truncated_ids = tokenize_answer(prompt, "dog " * 99)
    assert len(truncated_ids) == 12 and prompt.eos_token_id not in truncated_ids


def test_cross_attention_starts_as_the_identity_and_affects_only_regions(caption_head, monkeypatch):
    feature_map = torch.randn(2, 16, 16, 32)

    def sum_region_losses(features):
        return torch.stack(
            [losses.sum() for losses in caption_head.compute_region_losses([features], REGIONS, PHRASES)]
        )

    initial_losses = sum_region_losses(feature_map)
    image_losses = caption_head.compute_image_losses([feature_map], PHRASES[:2])
    assert initial_losses.equal(sum_region_losses(-feature_map))
    randomize_cross_attention(caption_head)
    region_losses = sum_region_losses(feature_map)
    assert (region_losses != initial_losses).all()
    assert caption_head.compute_image_losses([feature_map], PHRASES[:2])[1].equal(image_losses[1])
    modified_map = feature_map.clone()
    modified_map[1, :5, :5] *= -1  # inside the first region only
    assert (~sum_region_losses(modified_map).isclose(region_losses)).tolist() == [True, False, False]
    monkeypatch.setattr(language_model, "MAX_PACK_TOKENS", 1)
    assert sum_region_losses(feature_map).allclose(region_losses)


def test_caption_losses_train_a_dense_head_until_the_targets_are_generated(caption_head):
    head, features = DenseHead(8, 32, 1, 4).eval(), torch.randn(2, 1, 1, 8).expand(2, 4, 4, 8)
    initial_weight, captions = head.stem.weight.clone(), ["Snow", "A dog"]
    # A random model's logits are otherwise too small to give a token a high probability.
    caption_head.language_model.network.get_decoder().norm.weight *= 4
    caption_head.update_ridge_projector([to_feature_map(head.encode_features(features)[0])], captions)
    randomize_cross_attention(caption_head)
    optimizer = torch.optim.Adam([*head.parameters(), *caption_head.parameters()], 0.02)
    for _ in range(80):
        levels = [to_feature_map(head.encode_features(features)[0])]
        losses = caption_head.compute_image_losses(levels, captions)
        losses += caption_head.compute_region_losses(levels, REGIONS, PHRASES)
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        optimizer.step()
    assert caption_head.generate_captions(levels) == captions
    assert caption_head.generate_region_phrases(levels, REGIONS) == PHRASES
    assert not head.stem.weight.equal(initial_weight)
