"""Concepts in captions: mining a vocabulary from a corpus, and finding the classes that a caption mentions."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from ...schemas.class_names import TOKEN_PATTERN, strip_name_qualifier
from ...schemas.concepts import Concept
from ...schemas.errors import LexidetError
from .lexicon import ConceptLexicon, get_word_forms
from .noun_extraction import NounExtractor

MAX_CONTEXT_CAPTIONS = 50  # for each noun, used for word sense disambiguation
# Rooms, roads and landscapes describe the scene. As classes they would be assigned to the boxes of objects in it.
LOCATION_SYNSETS = (
    "area.n.05",
    "way.n.06",
    "facility.n.01",
    "geological_formation.n.01",
    "body_of_water.n.01",
    "land.n.04",
    "establishment.n.04",
)
STUFF_NOUNS = frozenset("wall floor grass lawn road street pavement sky cloud water sea river lake".split())  # noqa: SIM905
# Generated captions contain generic nouns, and body parts, which as classes would be assigned to whole-body boxes.
BODY_PART_SYNSETS = ("body_part.n.01", "body_covering.n.01")
GENERIC_NOUNS = frozenset(
    TOKEN_PATTERN.findall(
        "attire backdrop block classic clothing colors decoration display element facade facial facing feature figure "
        "gear hairstyle ingredient item layer load material object round section setting stripe structure surface "
        "transport vegetation viewer vintage arm ear eye face foot hair hand head leg"
    )
)
NON_VISIBLE_PATTERN = re.compile(
    r"\b(?:no|not|without|nor|neither|devoid of|absence of)\b"
    r".*?(?=[.;!?]|\b(?:but|only|just|except|while|although)\b|$)"
    r"|\b(?:at|to|towards?|facing|from|off)[ -](?:the )?camera\b",
    re.IGNORECASE,
)


def remove_non_visible_mentions(caption: str) -> str:
    """Remove mentions of objects that are not in the image, as in "no people or cars" and "facing the camera"."""
    return NON_VISIBLE_PATTERN.sub(",", caption)


def mine_concepts(
    lexicon: ConceptLexicon,
    captions: Iterable[str],
    min_count: int | None,
    max_concepts: int,
    is_generated: bool = False,
) -> list[Concept]:
    """Return the most frequent concrete nouns of `captions` with their counts, excluding locations and stuff."""
    known_lemmas = {
        strip_name_qualifier(name) for entry in lexicon.entries for name in entry.names
    } | lexicon.builtin_words
    extract_nouns, counts, caption_count = NounExtractor(known_lemmas, lexicon.wordnet), Counter(), 0
    contexts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for caption in captions:
        nouns, caption_count = extract_nouns(caption), caption_count + 1
        counts.update(nouns)
        for noun in nouns:
            if counts[noun] <= MAX_CONTEXT_CAPTIONS:
                contexts[noun].update(nouns - {noun})
    excluded_nouns, excluded_synset_names = (
        (STUFF_NOUNS | GENERIC_NOUNS, LOCATION_SYNSETS + BODY_PART_SYNSETS)
        if is_generated
        else (STUFF_NOUNS, LOCATION_SYNSETS)
    )
    excluded_synsets = (
        {lexicon.wordnet.find_synset_offset(name) for name in excluded_synset_names} if lexicon.wordnet else set()
    )
    concepts = []
    for noun, count in _sort_by_count(counts):
        concept = lexicon.assign_sense(Concept(name=noun, count=count), dict(_sort_by_count(contexts[noun])[:20]))
        hypernyms = lexicon.get_hypernyms(concept)
        if "person" in hypernyms or (
            lexicon.wordnet and lexicon.wordnet.find_synset_offset("person.n.01") in hypernyms
        ):
            # Roles such as "artist" and "friend" are not visible, and each would take part of the score of "person".
            concept = lexicon.assign_sense(Concept(name="person", count=count), {})
        if noun not in excluded_nouns and hypernyms.isdisjoint(excluded_synsets):
            concepts.append(concept)
    # DetCLIP's threshold of 100, scaled down for a smaller corpus.
    min_count = min_count or min(max(caption_count // 1000, 1 + (caption_count >= 100)), 100)
    frequent_concepts = [concept for concept in lexicon.merge_concepts(concepts) if concept.count >= min_count]
    if not frequent_concepts:
        raise LexidetError(
            f"no concept is mentioned in {min_count} or more captions; add --classes, or lower dictionary.min_count"
        )
    return lexicon.add_definitions(sorted(frequent_concepts, key=lambda concept: -concept.count)[:max_concepts])


def _sort_by_count(counts: Counter[str]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


class MentionFinder:
    """Finds the classes that captions mention by name, synonym or hyponym: "a poodle" mentions `dog`."""

    def __init__(self, lexicon: ConceptLexicon, classes: list[Concept]) -> None:
        self.lexicon, self.classes = lexicon, classes
        alias_counts = Counter(alias for aliases in lexicon.builtin_aliases.values() for alias in aliases)
        # An alias of exactly one built-in concept is its synonym, as "sofa" is of "couch". Others are hypernyms.
        self.synonyms = {
            alias: (name,)
            for name, aliases in lexicon.builtin_aliases.items()
            for alias in aliases
            if alias_counts[alias] == 1
        }
        self.class_indices_by_form: defaultdict[str, set[int]] = defaultdict(set)
        for index, concept in enumerate(classes):
            for form in get_word_forms(*concept.names):
                self.class_indices_by_form[form].add(index)
        self.extract_nouns = NounExtractor(self.class_indices_by_form.keys() | lexicon.builtin_words, lexicon.wordnet)
        self.class_indices_by_noun: dict[str, set[int]] = {}

    def __call__(self, captions: Iterable[str]) -> list[int]:
        nouns = set().union(*map(self.extract_nouns, captions))
        if new_nouns := sorted(nouns - self.class_indices_by_noun.keys()):
            concepts = [
                self.lexicon.assign_sense(Concept(name=noun, synonyms=self.synonyms.get(noun, ())), {})
                for noun in new_nouns
            ]
            for noun, class_indices in zip(
                new_nouns, self.lexicon.find_matching_classes(self.classes, concepts), strict=True
            ):
                self.class_indices_by_noun[noun] = class_indices | self.class_indices_by_form.get(noun, set())
        return sorted(set().union(*(self.class_indices_by_noun[noun] for noun in nouns)))
