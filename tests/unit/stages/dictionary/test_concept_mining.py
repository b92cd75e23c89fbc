"""Mining concepts from captions, and finding class mentions."""

from lexidet.schemas.concepts import (
    read_concepts,
)
from lexidet.stages.dictionary.concept_mining import MentionFinder, mine_concepts


def test_mining_merges_synonyms_and_drops_abstract_nouns_and_locations(lexicon):
    captions = [
        "Two sofas and the joy of freedom",
        "an orange cat drinks on a couch in the kitchen",
        "A girl stands by a train",
        "knives of an artist",
        "a soldier",
    ]
    mined_counts = {concept.name: concept.count for concept in mine_concepts(lexicon, captions, None, 100)}
    assert mined_counts == {"couch": 2, "person": 3, "cat": 1, "train": 1, "knife": 1}


def test_mentions_match_synonyms_and_hyponyms(lexicon):
    classes = lexicon.add_definitions(read_concepts("dog,hot dog,bear,couch,person,skis,orange"))
    find_mentions = MentionFinder(lexicon, classes)
    assert find_mentions(["A poodle on the sofa"]) == [0, 3]
    assert find_mentions(["Two women with hot dogs and a teddy bear"]) == [1, 4]
    assert find_mentions(["an orange bus", "a pair of skis"]) == [5]
