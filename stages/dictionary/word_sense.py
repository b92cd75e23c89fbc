"""Word sense disambiguation: choosing the WordNet sense of a name from its context."""

import math
from collections.abc import Container, Mapping

from ...schemas.class_names import TOKEN_PATTERN, split_alternatives, strip_name_qualifier
from . import wordnet as categories
from .noun_extraction import find_lemma
from .wordnet import WordNet

# Many nouns also have a person sense, and most fruits a plant sense. Those are rarely detection classes.
CATEGORY_PRIOR = {categories.PERSON: -1.5, categories.PLANT: -1.0, categories.BODY: -0.5, categories.OBJECT: -0.5}
BUILTIN_SENSE_PRIOR = 3.0
MIN_SENSE_FREQUENCY = 5  # occurrences in WordNet's tagged texts
CONTEXT_WEIGHT = 5.0


def find_physical_lemma(wordnet: WordNet, name: str) -> str | None:
    """Return the form of `name` for which WordNet has a physical sense, if any."""
    text = strip_name_qualifier(split_alternatives(name)[0])

    class PhysicalLemmas:
        def __contains__(self, lemma: object) -> bool:
            return any(map(wordnet.is_physical, wordnet.senses.get(str(lemma), [])))

    forms = (text, text.replace(" ", ""), text.replace(" ", "-"))
    return next(filter(None, (find_lemma(PhysicalLemmas(), form) for form in forms)), None)


def choose_sense(
    wordnet: WordNet, lemma: str, context: Mapping[str, float], builtin_senses: Container[int | None]
) -> int:
    """Return the physical sense with the highest prior plus similarity to `context`, which maps lemmas to weights."""
    sense_ranks = {
        sense: sense_rank for sense_rank, sense in enumerate(wordnet.senses[lemma], 1) if wordnet.is_physical(sense)
    }
    total_weight = sum(context.values()) or 1
    frequencies = {sense: wordnet.sense_counts[lemma, sense_ranks[sense]] for sense in sense_ranks}
    attested_categories = {wordnet.get_synset(sense).category for sense in sense_ranks if frequencies[sense]}
    # If only person senses are attested, they are preferred: "soldier" does not mean the ant.
    is_person = attested_categories == {categories.PERSON} and sum(frequencies.values()) >= MIN_SENSE_FREQUENCY
    priors = CATEGORY_PRIOR | {categories.PERSON: 1} if is_person else CATEGORY_PRIOR

    def score_sense(sense: int) -> float:
        rank = list(sense_ranks).index(sense) + 1
        prior = -0.5 * math.log(rank) + priors.get(wordnet.get_synset(sense).category, 0)
        prior += BUILTIN_SENSE_PRIOR * (sense in builtin_senses)
        weighted_similarity = sum(
            weight * compute_sense_similarity(wordnet, sense, context_lemma)
            for context_lemma, weight in context.items()
        )
        return prior + CONTEXT_WEIGHT * weighted_similarity / total_weight

    return max(sense_ranks, key=score_sense) if len(sense_ranks) > 1 else next(iter(sense_ranks))


def compute_sense_similarity(wordnet: WordNet, sense: int, lemma: str) -> float:
    """Return a similarity in [0, 1], from the hypernyms that `sense` shares with the nearest sense of `lemma`.

    It is 1 if `lemma` occurs in the lemmas or the definition of `sense`.
    """
    synset, ancestors = wordnet.get_synset(sense), wordnet.get_ancestors(sense)
    if lemma in (*synset.lemmas, *TOKEN_PATTERN.findall(" ".join([synset.definition, *synset.lemmas]))):
        return 1
    lemma_ancestors = [
        wordnet.get_ancestors(candidate)
        for candidate in wordnet.senses.get(lemma, [])
        if wordnet.is_physical(candidate)
    ][:3]
    # Nearly all physical senses share the top four levels of the hierarchy.
    return min(max((len(ancestors & candidate) - 4 for candidate in lemma_ancestors), default=0), 5) / 5


def build_class_list_context(lemmas: list[str | None], index: int) -> dict[str, float]:
    """Return the lemmas near `index`, weighted by inverse distance, since class lists are usually grouped by topic."""
    neighbor_indices = range(max(index - 10, 0), min(index + 11, len(lemmas)))
    return {
        lemma: 1 / abs(neighbor - index)
        for neighbor in neighbor_indices
        if (lemma := lemmas[neighbor]) and lemma != lemmas[index]
    }
