"""The prompts of the classes and of the background."""

import pytest
import torch

from lexidet.schemas.concepts import (
    Concept,
    read_concepts,
)
from lexidet.stages.dictionary.lexicon import ConceptLexicon
from lexidet.stages.dictionary.prompts import DictionaryPrompt, build_prompts, fill_missing_definitions


def test_distinct_classes_have_distinct_prompts_and_are_unrelated():
    lexicon = ConceptLexicon([], None)
    classes = read_concepts("pawn (black),pawn (white),pawn,1 euro,2 euro")
    assert lexicon.find_related_classes(classes) == [[2], [2], [0, 1], [], []]
    classes = [concept.model_copy(update={"synonyms": ("piece",)}) for concept in classes]
    prompts = [prompt.phrase for prompt in build_prompts(classes, lexicon) if prompt.class_index < len(classes)]
    assert prompts == [concept.name for concept in classes]


@pytest.mark.parametrize("with_wordnet", [False, True])
def test_hyponyms_belong_to_their_class_and_other_concepts_to_the_background(with_wordnet, request):
    lexicon = request.getfixturevalue("lexicon") if with_wordnet else ConceptLexicon([], None)
    classes = lexicon.add_definitions(
        [Concept(name="Animals"), Concept(name="sofa", look_alikes=("futon",)), Concept(name="people")]
    )
    class_indices = {prompt.phrase: prompt.class_index for prompt in build_prompts(classes, lexicon)}
    expected = {"Animals": 0, "zebra": 0, "couch": 1, "skier": 2, "futon": 3, "chair": 3, "teddy bear": 3}
    assert {phrase: class_indices[phrase] for phrase in expected} == expected


def test_missing_definition_is_taken_from_the_nearest_prompt():
    prompts = [
        DictionaryPrompt("moggy", 0),
        DictionaryPrompt("car", 1, definition="a vehicle"),
        DictionaryPrompt("cat", 1, definition="a feline"),
    ]
    assert fill_missing_definitions(prompts, torch.tensor([[0.6, 0.8], [1, 0], [0, 1]])) == [
        "a feline",
        "a vehicle",
        "a feline",
    ]
