"""WordNet 3's nouns, read from its own database files (the format is in wndb(5WN))."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from ...schemas.errors import LexidetError

# The lexicographer files (lexnames(5WN)) whose nouns can be visible objects.
TOPS, ANIMAL, ARTIFACT, BODY, FOOD, OBJECT, PERSON, PLANT = 3, 5, 6, 8, 13, 17, 18, 20
PHYSICAL_CATEGORIES = frozenset({TOPS, ANIMAL, ARTIFACT, BODY, FOOD, OBJECT, PERSON, PLANT})
PARTS_OF_SPEECH = {"1": "noun", "2": "verb", "3": "adjective", "4": "adverb", "5": "adjective"}


@dataclass(frozen=True)
class Synset:
    category: int
    lemmas: tuple[str, ...]
    hypernyms: tuple[int, ...]
    is_instance: bool  # a named entity, such as Paris
    definition: str


class WordNet:
    """Lemmas are in lower case, with spaces. A synset is identified by its offset in `data.noun`."""

    def __init__(self, directory: Path) -> None:
        try:
            self._data = (directory / "data.noun").read_bytes()
            index, exceptions, count_lines = (
                (directory / name).read_text("latin-1").splitlines()
                for name in ("index.noun", "noun.exc", "cntlist.rev")
            )
        except OSError as error:
            raise LexidetError(f"{directory} is not a WordNet database: {error.filename}: {error.strerror}") from error
        entries = (line.split() for line in index if not line.startswith(" "))
        self.senses = {
            fields[0].replace("_", " "): [int(offset) for offset in fields[-int(fields[2]) :]] for fields in entries
        }
        self.irregular_plurals = {
            forms[0].replace("_", " "): forms[1].replace("_", " ") for forms in map(str.split, exceptions)
        }
        self.pos_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by lemma and part of speech
        self.sense_counts: Counter[tuple[str, int]] = Counter()  # noun occurrences, by lemma and sense number
        for key, sense_number, count in map(str.split, count_lines):
            lemma, _, sense = key.replace("_", " ").partition("%")
            self.pos_counts[lemma][PARTS_OF_SPEECH[sense[0]]] += int(count)
            self.sense_counts[lemma, int(sense_number)] += int(count) * (sense[0] == "1")
        self.get_synset, self.get_ancestors = cache(self._parse_synset), cache(self._compute_ancestors)

    def _parse_synset(self, offset: int) -> Synset:
        record, _, gloss = self._data[offset : self._data.index(b"\n", offset)].decode("latin-1").partition(" | ")
        fields = record.split()
        end = 4 + 2 * int(fields[3], 16)
        pointers = fields[end + 1 :]
        return Synset(
            category=int(fields[1]),
            lemmas=tuple(lemma.replace("_", " ").lower() for lemma in fields[4:end:2]),
            hypernyms=tuple(
                int(target)
                for symbol, target in zip(pointers[::4], pointers[1::4], strict=True)
                if symbol in ("@", "@i")
            ),
            is_instance="@i" in pointers,
            definition=gloss.split(";")[0].strip(),
        )

    def _compute_ancestors(self, offset: int) -> frozenset[int]:
        """Return `offset` and the offsets of all its direct and indirect hypernyms."""
        return frozenset({offset}).union(*map(self.get_ancestors, self.get_synset(offset).hypernyms))

    @cached_property
    def _physical_entity(self) -> int:
        return self.senses["physical entity"][0]

    def is_physical(self, offset: int) -> bool:
        synset = self.get_synset(offset)
        if synset.category == TOPS:  # only organisms are detectable: "person", but not "object" or "thing"
            return self.senses["organism"][0] in self.get_ancestors(offset) - {offset}
        return (
            synset.category in PHYSICAL_CATEGORIES
            and not synset.is_instance
            and self._physical_entity in self.get_ancestors(offset)
        )

    def format_sense_name(self, lemma: str, offset: int) -> str:
        return f"{lemma.replace(' ', '_')}.n.{self.senses[lemma].index(offset) + 1:02d}"

    def find_synset_offset(self, sense_name: str) -> int | None:
        lemma, _, sense_number = sense_name.replace("_", " ").lower().rpartition(".n.")
        senses = self.senses.get(lemma, [])
        return (
            senses[int(sense_number) - 1] if sense_number.isdigit() and 0 < int(sense_number) <= len(senses) else None
        )
