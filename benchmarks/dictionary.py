"""Time and memory of dictionary mining, and the accuracy of word sense assignment on LVIS's names."""

import json
import random
import resource
import time
from collections.abc import Iterator
from pathlib import Path

from common import COCO_ROOT, DATA_ROOT, create_parser

from lexidet.schemas.concepts import Concept, read_vocabulary
from lexidet.stages.dictionary.concept_mining import mine_concepts
from lexidet.stages.dictionary.lexicon import ConceptLexicon
from lexidet.stages.dictionary.word_sense import find_physical_lemma
from lexidet.stages.dictionary.wordnet import WordNet


def generate_captions(count: int, wordnet: WordNet) -> Iterator[str]:
    """Yield pairs of real captions spliced around a random noun: nearly all distinct, with a long tail of words."""
    real_captions = (DATA_ROOT / "vocab/cc3m_captions.txt").read_text().splitlines()
    real_captions += [
        entry["caption"] for entry in json.loads((COCO_ROOT / "captions_train.json").read_text())["annotations"]
    ]
    texts, nouns, choose = [text.split() for text in real_captions], list(wordnet.senses), random.Random(0).choice
    for _ in range(count):
        first, second = choose(texts), choose(texts)
        yield " ".join([*first[: len(first) // 2], choose(nouns), *second[len(second) // 2 :]])


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet"))
    lexicon = ConceptLexicon([], wordnet := WordNet(parser.parse_args().wordnet))
    for count in (100_000, 1_000_000):
        start_time = time.perf_counter()
        concepts = mine_concepts(lexicon, generate_captions(count, wordnet), None, 20_000)
        seconds = time.perf_counter() - start_time
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{count} captions: {len(concepts)} concepts in {seconds:.0f} s, peak {megabytes:.0f} MB")

    lvis = read_vocabulary(DATA_ROOT / "vocab/lvis_v1_categories.json")
    outcomes = []
    for expected, actual in zip(
        lvis, lexicon.assign_senses([Concept(name=concept.name) for concept in lvis]), strict=True
    ):
        senses = list(
            filter(wordnet.is_physical, wordnet.senses.get(find_physical_lemma(wordnet, expected.name) or "", []))
        )
        if len(senses) > 1:
            outcomes.append(
                (lexicon.get_sense(actual) == lexicon.get_sense(expected), senses[0] == lexicon.get_sense(expected))
            )
    accuracy, first_sense_accuracy = (sum(column) / len(outcomes) for column in zip(*outcomes, strict=True))
    print(
        f"{len(outcomes)} LVIS names with several physical senses: "
        f"{accuracy:.0%} correct; first-sense baseline {first_sense_accuracy:.0%}"
    )


if __name__ == "__main__":
    main()
