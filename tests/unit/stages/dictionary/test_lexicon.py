"""Merging vocabularies, and word sense disambiguation."""

import pytest

from lexidet.schemas.concepts import (
    Concept,
    read_concepts,
    read_vocabulary,
)
from lexidet.stages.dictionary.lexicon import ConceptLexicon


def test_published_vocabularies_load_and_merge(data, wordnet):
    entry_counts = {
        "lvis_v1_categories.json": 1203,
        "things_concepts.tsv": 1854,
        "Objects365_names_fix.csv": 365,
        "class-descriptions-boxable.csv": 601,
    }
    vocabularies = [read_vocabulary(data / "vocab" / name) for name in entry_counts]
    assert list(map(len, vocabularies)) == list(entry_counts.values())
    lexicon = ConceptLexicon(vocabularies, wordnet)
    (couch,) = lexicon.entries_by_form["sofa"]
    assert couch.name == "couch" and len(lexicon.entries_by_form["doughnut"]) == 1
    assert len({entry.wordnet for entry in lexicon.entries_by_form["mouse"]}) == 2
    assert "pressure" in ConceptLexicon(vocabularies, None).add_definitions([Concept(name="Spray cans")])[0].definition


@pytest.mark.parametrize(
    ("classes", "name", "expected_word"),
    [
        ("cat,mouse,dog", "mouse", "rodent"),
        ("laptop,mouse,keyboard", "mouse", "electronic"),
        ("orange", "orange", "fruit"),
        ("crane,truck,excavator", "crane", "lifts"),
        ("heron,crane,stork", "crane", "bird"),
        ("bat (animal),ball", "bat (animal)", "mammal"),
        ("car,bus", "bus", "passengers"),
        ("worker,dog", "worker", "person"),
    ],
)
def test_sense_is_disambiguated_by_the_class_list(classes, name, expected_word, lexicon):
    definitions = {concept.name: concept.definition for concept in lexicon.add_definitions(read_concepts(classes))}
    assert expected_word in definitions[name]
