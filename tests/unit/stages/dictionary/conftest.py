"""Fixtures for the dictionary's tests."""

import pytest

from lexidet.stages.dictionary.lexicon import ConceptLexicon


@pytest.fixture(scope="module")
def lexicon(wordnet):
    return ConceptLexicon([], wordnet)
