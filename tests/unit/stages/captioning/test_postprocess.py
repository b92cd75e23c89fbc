"""Splitting captions for the text encoder."""

from lexidet.stages.captioning.postprocess import MAX_PASSAGE_WORDS, split_passages
from lexidet.stages.captioning.validation import WORD_PATTERN


def test_passages_cover_a_long_caption_within_the_word_limit():
    sentences = 'A sign reads "Maybe, just maybe. You might win!" in red. A dog stands by St. Paul, 1,200 m away.'
    caption = " ".join([sentences] * 9)
    assert " ".join(split_passages(caption)) == caption
    assert max(len(WORD_PATTERN.findall(passage)) for passage in split_passages(caption)) <= MAX_PASSAGE_WORDS
