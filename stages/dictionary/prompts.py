"""The text prompts that compete for each box: those of the classes, and those of the background."""

from collections import Counter
from dataclasses import dataclass
from itertools import batched

from torch import Tensor

from ...schemas.class_names import class_name_to_prompt
from ...schemas.concepts import Concept
from .lexicon import ConceptLexicon, get_word_forms

DISTRACTOR_LOGIT_PENALTY = 1.5  # a requested class has a higher prior than any single background concept
SIMILARITY_BATCH_SIZE = 256  # rows of the prompt-by-prompt similarity matrix that are in memory at once


@dataclass(frozen=True)
class DictionaryPrompt:
    phrase: str
    class_index: int  # the class count denotes the background
    logit_penalty: float = 0
    definition: str = ""


def build_prompts(classes: list[Concept], lexicon: ConceptLexicon) -> list[DictionaryPrompt]:
    """Return the names of `classes` in order, then synonyms, descriptions, look-alikes and `lexicon` entries.

    An entry belongs to the class of which it is a synonym or hyponym, or else to the background.
    """
    background_index = len(classes)
    prompts = [
        DictionaryPrompt(class_name_to_prompt(concept.name), class_index, definition=concept.definition)
        for class_index, concept in enumerate(classes)
    ]
    extra_prompts = []
    # A synonym of several classes is ambiguous, so it is omitted instead of being assigned to the first.
    synonym_counts = Counter(
        phrase for concept in classes for phrase in set(map(class_name_to_prompt, concept.synonyms))
    )
    for class_index, concept in enumerate(classes):
        synonyms = [phrase for phrase in map(class_name_to_prompt, concept.synonyms) if synonym_counts[phrase] == 1]
        extra_prompts += [DictionaryPrompt(phrase, class_index, definition=concept.definition) for phrase in synonyms]
        if concept.description:
            described_name = f"{class_name_to_prompt(concept.name)}, {concept.description}"
            extra_prompts.append(DictionaryPrompt(described_name, class_index))
    extra_prompts += [
        DictionaryPrompt(class_name_to_prompt(name), background_index)
        for concept in classes
        for name in concept.look_alikes
    ]
    used_forms = get_word_forms(*(name for concept in classes for name in (*concept.names, *concept.look_alikes)))
    for entry, matching_classes in zip(
        lexicon.entries, lexicon.find_matching_classes(classes, lexicon.entries), strict=True
    ):
        # An entry that matches several classes is ambiguous, so it is omitted.
        if len(matching_classes) <= 1 and used_forms.isdisjoint(get_word_forms(entry.name)):
            extra_prompts.append(
                DictionaryPrompt(
                    class_name_to_prompt(entry.name),
                    min(matching_classes, default=background_index),
                    0 if matching_classes else DISTRACTOR_LOGIT_PENALTY,
                    entry.definition,
                )
            )
    used_phrases = {prompt.phrase for prompt in prompts}
    return prompts + [
        prompt for prompt in extra_prompts if prompt.phrase not in used_phrases and not used_phrases.add(prompt.phrase)
    ]


def fill_missing_definitions(prompts: list[DictionaryPrompt], embeddings: Tensor) -> list[str]:
    """Return each prompt's definition, or that of the nearest prompt with one, by the (N, D) `embeddings`."""
    defined_indices = [prompt_index for prompt_index, prompt in enumerate(prompts) if prompt.definition]
    if not defined_indices:
        return [""] * len(prompts)
    definitions, defined_embeddings = [prompt.definition for prompt in prompts], embeddings[defined_indices]
    undefined_indices = (index for index, prompt in enumerate(prompts) if not prompt.definition)
    for indices in batched(undefined_indices, SIMILARITY_BATCH_SIZE, strict=False):
        nearest_indices = (embeddings[list(indices)] @ defined_embeddings.T).argmax(1).tolist()
        for index, nearest_index in zip(indices, nearest_indices, strict=True):
            definitions[index] = prompts[defined_indices[nearest_index]].definition
    return definitions
