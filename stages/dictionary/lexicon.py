"""The lexicon: the built-in concepts, the user's vocabularies, and WordNet if it is available."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ...schemas.class_names import list_singular_forms, split_alternatives, strip_name_qualifier
from ...schemas.concepts import Concept, read_vocabulary
from ...schemas.settings import DictionarySettings
from .noun_extraction import NounExtractor, find_lemma
from .word_sense import build_class_list_context, choose_sense, find_physical_lemma
from .wordnet import ANIMAL, ARTIFACT, WordNet

ConceptKey = int | str  # a WordNet synset offset, or a word form
SURFACE_NAMES = {"wall", "floor", "grass", "road", "sky", "water"}


def load_builtin_concepts() -> tuple[dict[str, list[str]], list[Concept]]:
    """Return the aliases (synonyms and hypernyms) of each built-in concept by name, and the concepts."""
    lines = Path(__file__).with_name("builtin_concepts.txt").read_text().splitlines()
    aliases_by_name, concepts = {}, []
    for first_field, *aliases in (re.split("[:,] ", line) for line in lines if not line.startswith("#")):
        name, _, sense = first_field.partition(" = ")
        aliases_by_name[name] = aliases
        concepts.append(Concept(name=name, wordnet=sense))
    return {
        name: aliases + (aliases_by_name["person"] if "person" in aliases else [])
        for name, aliases in aliases_by_name.items()
    }, concepts


def list_generic_objects() -> list[str]:
    """Return prompts of which some match almost any object, for ranking a detector's boxes without the classes."""
    names = [concept.name for concept in load_builtin_concepts()[1] if concept.name not in SURFACE_NAMES]
    return [*names, "object", "thing", "animal", "item", "small object"]


def get_word_forms(*names: str) -> set[str]:
    """Return the forms by which `names` are matched: without qualifiers, split at slashes, and in the singular."""
    words = {strip_name_qualifier(part) for name in names for part in split_alternatives(name)} - {""}
    return words | {singular for word in words - {"glasses", "shorts"} for singular in list_singular_forms(word)}


class ConceptLexicon:
    def __init__(self, vocabularies: Sequence[list[Concept]], wordnet: WordNet | None) -> None:
        self.wordnet, (self.builtin_aliases, builtin_concepts) = wordnet, load_builtin_concepts()
        self.extract_nouns = NounExtractor((), wordnet)
        self.builtin_words = self.builtin_aliases.keys() | {
            alias for aliases in self.builtin_aliases.values() for alias in aliases
        }
        self.builtin_senses: set[int | None] = set()
        builtin_concepts = [
            self.assign_sense(builtin, {}) if wordnet else Concept(name=builtin.name) for builtin in builtin_concepts
        ]
        self.builtin_senses = set(map(self.get_sense, builtin_concepts))
        self.entries = self.merge_concepts(
            [*builtin_concepts, *(concept for vocabulary in vocabularies for concept in self.assign_senses(vocabulary))]
        )
        self.entries_by_form: defaultdict[str, list[Concept]] = defaultdict(list)
        for entry in self.entries:
            for form in get_word_forms(*entry.names):
                self.entries_by_form[form].append(entry)

    @classmethod
    def from_settings(cls, settings: DictionarySettings) -> ConceptLexicon:
        vocabularies = [read_vocabulary(Path(path)) for path in settings.vocabularies]
        return cls(vocabularies, WordNet(Path(settings.wordnet)) if settings.wordnet else None)

    def get_sense(self, concept: Concept) -> int | None:
        return self.wordnet.find_synset_offset(concept.wordnet) if self.wordnet else None

    def assign_sense(self, concept: Concept, context: Mapping[str, float]) -> Concept:
        """Return `concept` with a missing sense and definition filled in, if WordNet has its name."""
        if not (wordnet := self.wordnet):
            return concept
        if not concept.wordnet and (lemma := find_physical_lemma(wordnet, concept.name)):
            hints = " , ".join(
                [*re.findall(r"\((.*?)\)", concept.name), *concept.synonyms, concept.description, concept.definition]
            )
            context = {**context, **dict.fromkeys(self.extract_nouns(hints) - {lemma}, 5.0)}
            sense = choose_sense(wordnet, lemma, context, self.builtin_senses)
            concept = concept.model_copy(update={"wordnet": wordnet.format_sense_name(lemma, sense)})
        if (sense := self.get_sense(concept)) and not concept.definition:
            concept = concept.model_copy(update={"definition": wordnet.get_synset(sense).definition})
        return concept

    def assign_senses(self, concepts: list[Concept]) -> list[Concept]:
        lemmas = [self.wordnet and find_physical_lemma(self.wordnet, concept.name) for concept in concepts]
        return [
            self.assign_sense(concept, build_class_list_context(lemmas, index))
            for index, concept in enumerate(concepts)
        ]

    def merge_concepts(self, concepts: Iterable[Concept]) -> list[Concept]:
        """Merge the concepts that have the same sense, or the same word form and no conflicting senses."""
        entries: list[Concept] = []
        index_by_sense: dict[ConceptKey, int] = {}
        index_by_form: dict[str, int] = {}
        for concept in concepts:
            sense = self.get_sense(concept) or concept.wordnet
            matching_indices = (
                index_by_form[form] for form in sorted(get_word_forms(concept.name)) if form in index_by_form
            )
            index = index_by_sense.get(
                sense,
                next((index for index in matching_indices if not (sense and entries[index].wordnet)), len(entries)),
            )
            if index == len(entries):
                entries.append(concept)
            else:
                entries[index] = _merge_concept_pair(entries[index], concept)
            if sense:
                index_by_sense[sense] = index
            for form in get_word_forms(*concept.names):
                index_by_form.setdefault(form, index)
        return entries

    def add_definitions(self, classes: list[Concept]) -> list[Concept]:
        """Return `classes`, unmerged and in order, each with a sense and a definition if one is known."""
        defined_classes = []
        for concept in self.assign_senses(classes):
            matching_entries = (
                entry for form in sorted(get_word_forms(*concept.names)) for entry in self.entries_by_form.get(form, [])
            )
            if not concept.definition and (
                entry := next((entry for entry in matching_entries if entry.definition), None)
            ):
                concept = concept.model_copy(
                    update={"definition": entry.definition, "wordnet": concept.wordnet or entry.wordnet}
                )
            defined_classes.append(concept)
        return defined_classes

    def get_hypernyms(self, concept: Concept) -> set[ConceptKey]:
        """Return the word forms and the synset of `concept`, and those of its hypernyms."""
        words, sense = get_word_forms(*concept.names), self.get_sense(concept)
        hypernyms = {hypernym for word in words for hypernym in self.builtin_aliases.get(word, [])}
        if not concept.wordnet and not hypernyms:  # an unknown compound, such as "red car": add its head noun
            words |= {word.rpartition(" ")[2] for word in words}
        return words | hypernyms | (self.wordnet.get_ancestors(sense) if self.wordnet and sense else set())

    def find_matching_classes(self, classes: list[Concept], concepts: list[Concept]) -> list[set[int]]:
        """Return, for each of `concepts`, the indices of the `classes` that are its synonyms or hypernyms."""
        indices_by_key: defaultdict[ConceptKey, set[int]] = defaultdict(set)
        for index, concept in enumerate(classes):
            for key in get_word_forms(*concept.names) | {self.get_sense(concept) or ""}:
                indices_by_key[key].add(index)
        return [
            {
                index
                for key in self.get_hypernyms(concept)
                for index in indices_by_key.get(key, ())
                if not self._are_homonyms(classes[index], concept)
            }
            for concept in concepts
        ]

    def _are_homonyms(self, first: Concept, second: Concept) -> bool:
        """Return whether one sense is an animal and the other an artifact, as for "mouse"."""
        senses = [self.get_sense(first), self.get_sense(second)]
        categories = {self.wordnet.get_synset(sense).category for sense in senses if self.wordnet and sense}
        return categories == {ANIMAL, ARTIFACT}

    def find_related_classes(self, classes: list[Concept]) -> list[list[int]]:
        """Return, for each class, the indices of the other classes that are its synonyms, hypernyms or hyponyms."""
        # `pawn (black)` and `pawn (white)` share a word and a sense, but are mutually exclusive.
        base_names = [strip_name_qualifier(concept.name) if "(" in concept.name else None for concept in classes]
        counts = Counter(filter(None, base_names))
        parent_indices = [index for index, name in enumerate(base_names) if not name or counts[name] == 1]
        matching_classes = self.find_matching_classes([classes[index] for index in parent_indices], classes)
        related_class_ids = [{parent_indices[index] for index in indices} for indices in matching_classes]
        for child, parents in enumerate([set(parents) for parents in related_class_ids]):
            for parent in parents:
                related_class_ids[parent].add(child)
        return [sorted(related_ids - {class_index}) for class_index, related_ids in enumerate(related_class_ids)]


def _merge_concept_pair(first: Concept, second: Concept) -> Concept:
    known_forms = get_word_forms(*first.names)
    new_synonyms = tuple(name for name in second.names if not find_lemma(known_forms, strip_name_qualifier(name)))
    merged_fields = {field: getattr(first, field) or getattr(second, field) for field in ("definition", "wordnet")}
    return first.model_copy(
        update={"synonyms": first.synonyms + new_synonyms, "count": first.count + second.count, **merged_fields}
    )
