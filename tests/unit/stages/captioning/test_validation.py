"""Sentence extraction and fault detection in a model's response."""

import pytest

from lexidet.schemas.captions import CaptionResponse
from lexidet.stages.captioning.validation import validate_reply


@pytest.mark.parametrize(
    ("raw_text", "truncated", "expected_text", "expected_fault"),
    [
        (' A cat.\nA sign says "Stop." A cat. It is', True, 'A cat. A sign says "Stop."', ""),
        ('A cat sits. A sign says "Stop. Wait.', True, "A cat sits.", ""),
        ("A cat sits here. It is on Main St.", True, "A cat sits here.", ""),
        ("A cat on a", True, "A cat on a", ""),
        ("### Objects:\n1. **Cat**: grey\n- A red mat\n2.", True, "Cat: grey. A red mat.", ""),
        ("<think>Is it?</think>一只猫坐着。它是灰", True, "一只猫坐着。", ""),
        ("A cat sits here. It is very " + "very " * 9 + "big.", False, "A cat sits here.", "loop"),
        ("A cat sits here. There is " + "a cup, a plate, " * 9, True, "A cat sits here.", "loop"),
        ("!" * 99, True, "", "loop"),
        ("I'm sorry. I cannot describe this image.", False, "", "refusal"),
        ("I can't identify people. A man wears a hat.", False, "A man wears a hat.", ""),
        ('A shirt reads "I can\'t even".', False, 'A shirt reads "I can\'t even".', ""),
        ("A cat. It seems to want its dinner.", False, "A cat. It seems to want its dinner.", "short"),
        (" \n", False, "", "empty"),
    ],
)
def test_reply_is_trimmed_to_complete_sentences_and_its_fault_is_detected(
    raw_text, truncated, expected_text, expected_fault
):
    candidate = validate_reply(CaptionResponse(raw_text, truncated), min_words=3)
    assert (candidate.text, candidate.fault) == (expected_text, expected_fault)
