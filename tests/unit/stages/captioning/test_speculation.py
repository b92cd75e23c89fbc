"""Removal of speculation from captions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexidet.schemas.captions import CaptionResponse
from lexidet.stages.captioning.validation import WORD_PATTERN, remove_speculation, split_sentences, validate_reply

FACTUAL_SENTENCES = [
    "There is no text, and the dog is not on a lead.",
    'A sign reads "Maybe, just maybe. You might win!" in red.',
    "A dog appears in the corner.",
    "The wall is white with a hint of blue.",
    "A sign indicates the way to St. Paul, 1,200 m away.",
    "The calendar shows May 5.",
    "A mighty oak stands by an unseemly indicator light.",
]
EXPECTED_BY_HEDGED_TEXT = {
    "The road is wet, suggesting that it has rained, and the air is cold.": "The road is wet.",
    "The road is wet suggesting rain.": "The road is wet.",
    "The dog, possibly a terrier, sits on a sofa.": "The dog sits on a sofa.",
    "The dog, which is brown, possibly a terrier, sits on a sofa.": "The dog, which is brown, sits on a sofa.",
    "A dog (probably a terrier, or a mix) sits on a sofa.": "A dog sits on a sofa.",
    "A man holds a tool, probably a saw, and a dog sleeps.": "A man holds a tool, and a dog sleeps.",
    "A man holds a bag that seems heavy.": "A man holds a bag.",
    "The cat is grey and appears to be asleep.": "The cat is grey.",
    "It is not a cat, but perhaps a fox.": "It is not a cat.",
    "The shelf is red; it might be old.": "The shelf is red.",
    "The man is smiling—perhaps at a joke.": "The man is smiling.",
    'A sign reads "Exit," suggesting a door.': 'A sign reads "Exit."',
    "There are cups, white plates, and possibly forks.": "There are cups and white plates.",
    "There are cars on either side, likely taxis.": "There are cars on either side.",
    "A man stands on a field during what appears to be a game.": "A man stands on a field.",
    "A cat sits. There may be a dog. It is brown. The rug is red.": "A cat sits. The rug is red.",
    "A cat sits. It seems calm. It is brown.": "A cat sits. It is brown.",
}
REMOVED_SENTENCES = [  # without the hedged clause, these would be incomplete or would change meaning
    "The man is probably not a doctor.",
    "Perhaps the door is open.",
    "There are no people who appear to be wet.",
    "Only the cars that seem new are red.",
    "The animal is a wolf, or possibly a dog.",
    "The animal is either a wolf, which seems odd, or a dog.",
    "The snow, which covers the ground, suggests winter.",
    "A man is looking at what appears to be a map.",
    "The man is dressed in what appears to be a suit.",
    "The dog is asleep, probably.",
    "The man, most likely, is a doctor.",
    "The man (perhaps) is a doctor.",
    "The dog is asleep, as it seems.",
    "It is a dog, but it could be a wolf.",
    "The bus is red, though it is hard to tell.",
    "The image shows a rustic, seemingly empty barn.",
    "The image shows a quiet and seemingly empty street.",
    "The image shows tall, possibly old buildings.",
    "A small, possibly wooden table stands here.",
    "While the man is smiling, he might be sad.",
    "The image shows, possibly, a cat.",
    "It looks as if it has rained.",
    "The man who is standing and seems tired holds a cup.",
    "A red bus, possibly in London.",
    "The dog doesn't seem hungry.",
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *zip(FACTUAL_SENTENCES, FACTUAL_SENTENCES, strict=True),
        *EXPECTED_BY_HEDGED_TEXT.items(),
        *((text, "") for text in REMOVED_SENTENCES),
    ],
)
def test_speculation_is_removed_without_changing_meaning(text, expected):
    assert remove_speculation(text) == expected


@given(
    st.lists(st.sampled_from([*FACTUAL_SENTENCES, *EXPECTED_BY_HEDGED_TEXT, *REMOVED_SENTENCES]), max_size=6).map(
        " ".join
    )
)
def test_removal_only_deletes_words_and_is_idempotent(text):
    cleaned, words = remove_speculation(text), iter(WORD_PATTERN.findall(text))
    # "and" moves when the last item of a list is removed.
    assert all(word in words for word in WORD_PATTERN.findall(cleaned) if word != "and")
    assert remove_speculation(cleaned) == cleaned
    assert all(sentence[0].isupper() and sentence.endswith((".", '."')) for sentence in split_sentences(cleaned))


TOKENS = 'the dog is , ( ) " — . and which possibly seems suggesting as if 猫。'.split()  # noqa: SIM905


@given(st.lists(st.sampled_from(TOKENS)))
def test_hedges_are_removed_from_any_token_sequence(words):
    cleaned = remove_speculation(validate_reply(CaptionResponse(" ".join(words), True), 0).text)
    assert '"' in words or not {"possibly", "seems", "suggesting"} & set(WORD_PATTERN.findall(cleaned))
