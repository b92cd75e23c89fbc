"""Extraction of concrete nouns from captions."""

from collections.abc import Container
from functools import lru_cache

from ...schemas.class_names import IRREGULAR_PLURALS, TOKEN_PATTERN, list_singular_forms
from .wordnet import WordNet

MAX_PHRASE_WORDS = 3
# After these, a word that is mostly a verb ("train", "sink") is a noun.
NOUN_MARKERS = frozenset(
    TOKEN_PATTERN.findall("a an the some two three four five several many his her their of on in with at")
)
# WordNet lists these as concrete nouns, but in a caption they are function words or refer to the image itself.
STOP_WORDS = NOUN_MARKERS.union(
    TOKEN_PATTERN.findall(
        "as are be being can do does has have he i is it me no or so there us was who while will one other "
        "image photo photograph picture pic shot snapshot illustration vector close-up closeup background foreground "
        "front top side bottom middle edge end area view scene piece part set stock back ground light art home"
    )
)


def find_lemma(known_lemmas: Container[str], phrase: str) -> str | None:
    return next((form for form in (phrase, *list_singular_forms(phrase)) if form in known_lemmas), None)


class NounExtractor:
    """Finds the longest phrases of a caption that are in `lemmas` or are concrete nouns in WordNet."""

    def __init__(self, lemmas: Container[str], wordnet: WordNet | None) -> None:
        self.lemmas, self.wordnet = lemmas, wordnet
        self._lookup_noun_cached = lru_cache(2**19)(self._lookup_noun)

    def __call__(self, caption: str) -> set[str]:
        words, matches, start = TOKEN_PATTERN.findall(caption.lower()), [], 0
        while start < len(words):
            end = min(start + MAX_PHRASE_WORDS, len(words))
            while not (lemma := self._match_noun_span(words, start, end)) and end > start + 1:
                end -= 1
            follows_noun = bool(matches) and matches[-1][1] == start
            # After "a cat", a plural can only be a verb: "a cat drinks".
            is_verb = (
                follows_noun
                and lemma != " ".join(words[start:end])
                and not {"a", "an"}.isdisjoint(words[max(start - 3, 0) : start])
            )
            if lemma and not is_verb:
                if follows_noun:  # the previous noun is a modifier: "orange cat", "kitchen table"
                    matches.pop()
                matches.append((lemma, end))
            start = end
        return {lemma for lemma, _ in matches}

    def _match_noun_span(self, words: list[str], start: int, end: int) -> str | None:
        lemma, is_always_noun = self._lookup_noun_cached(" ".join(words[start:end]))
        return lemma if lemma and (is_always_noun or (start and self._is_noun_marker(words[start - 1]))) else None

    def _is_noun_marker(self, word: str) -> bool:
        if word in NOUN_MARKERS or word.isdigit():
            return True
        pos_counts = self.wordnet.pos_counts.get(word) if self.wordnet else None
        return bool(pos_counts) and pos_counts["adjective"] > pos_counts["noun"] + pos_counts["verb"]

    def _lookup_noun(self, phrase: str) -> tuple[str | None, bool]:
        """Return the lemma of `phrase` if it is a concrete noun, and whether it is a noun in every context."""
        if phrase in STOP_WORDS:
            return None, False
        known_lemma = find_lemma(self.lemmas, phrase)
        if not (wordnet := self.wordnet):
            return known_lemma, True
        lemma = known_lemma or self._find_wordnet_lemma(wordnet, phrase)
        if lemma is None or (not known_lemma and lemma in STOP_WORDS):
            return None, False
        pos_counts = wordnet.pos_counts.get(lemma)
        if (
            pos_counts
            and not known_lemma
            and pos_counts["adjective"] + pos_counts["adverb"] > 3 * pos_counts["noun"] + 3
        ):
            return None, False
        return (
            (lemma, not pos_counts or pos_counts["verb"] <= 2 * pos_counts["noun"] + 2)
            if known_lemma or is_concrete(wordnet, lemma)
            else (None, False)
        )

    @staticmethod
    def _find_wordnet_lemma(wordnet: WordNet, phrase: str) -> str | None:
        """Return the lemma of `phrase`, preferring the singular: WordNet lists "men" and "shoes" in other senses."""
        if len(phrase) < 2 or (
            " " not in phrase and phrase.endswith(("ing", "ed")) and phrase not in wordnet.pos_counts
        ):
            return None
        forms = (
            []
            if phrase in wordnet.pos_counts and phrase not in IRREGULAR_PLURALS and is_concrete(wordnet, phrase)
            else [wordnet.irregular_plurals.get(phrase), *list_singular_forms(phrase)]
        )
        return next((form for form in (*forms, phrase) if form in wordnet.senses), None)


def is_concrete(wordnet: WordNet, lemma: str) -> bool:
    """Return whether physical senses have over 40% of the weight of `lemma`, by sense frequency and rank."""
    senses = wordnet.senses.get(lemma, [])
    weights = [wordnet.sense_counts[lemma, rank] + 1 / rank for rank in range(1, len(senses) + 1)]
    physical_weight = sum(weight for weight, sense in zip(weights, senses, strict=True) if wordnet.is_physical(sense))
    return physical_weight > 0.4 * sum(weights)
