"""The grounding text and regions of a quadruple (image, grounding text, boxes, caption), in the ODVG format."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from .boxes import HUMAN, Boxes
from .class_names import TOKEN_PATTERN, class_name_to_prompt, list_singular_forms, strip_name_qualifier
from .records import Row

MAX_NEGATIVE_NAMES = 20  # a grounding model reads 256 tokens, and LVIS has 1,203 names
MAX_TEXT_WORDS = 60  # a longer text is a detailed caption, not a grounding text
Span = list[int]  # start and end, in characters; the end is exclusive


def build_grounding(image: Row, boxes: Boxes) -> dict[str, Any]:
    """Return `{"caption": text, "regions": [{"phrase", "tokens_positive", "bbox"}]}` for `image` and its `boxes`.

    Every non-crowd box is in a region, and `bbox` is always a list of boxes. The text concatenates, in this order: the
    texts of the row's `phrases`, each `{"text", "spans", "box"}` with spans into its text and an index in
    `image["boxes"]`; the one of its `texts` that mentions the most pseudo-label classes; and the class names of the
    remaining boxes, sorted together with negative class names, so that a name's position does not reveal whether it is
    a positive.
    """
    builder = _GroundingTextBuilder()
    boxes_with_phrase = _add_phrases(builder, image)
    ungrounded: defaultdict[str, list[list[float]]] = defaultdict(list)
    non_crowd = boxes[~boxes.crowd]
    for name, corners in zip(non_crowd.name, non_crowd.xyxy.tolist(), strict=True):
        if (name, *corners) not in boxes_with_phrase:
            ungrounded[name].append(corners)
    # Human boxes cover every instance and a caption may refer to only some, so they are grounded by class name.
    pseudo_names = sorted(ungrounded.keys() - set(boxes.name[boxes.origin == HUMAN]))
    sentence, spans_by_name = _select_best_text(image.get("texts") or (), pseudo_names)
    for name, spans in spans_by_name.items():
        builder.add_region(sentence, spans, ungrounded.pop(name))
    for name in sorted([*ungrounded, *_sample_negative_names(image, boxes)], key=lambda name: (name.casefold(), name)):
        if name in ungrounded:
            builder.add_region(class_name_to_prompt(name), [[0, len(class_name_to_prompt(name))]], ungrounded[name])
        else:
            builder.add_segment(class_name_to_prompt(name))
    return {"caption": builder.text, "regions": list(builder.regions.values())}


class _GroundingTextBuilder:
    def __init__(self) -> None:
        self.text = ""
        self.offsets: dict[str, int] = {}
        self.regions: dict[str, dict[str, Any]] = {}

    def add_segment(self, segment: str) -> int:
        """Return the character offset of `segment`. A new segment is appended, with a final period if it has none."""
        if segment not in self.offsets:
            self.text += " " if self.text else ""
            self.offsets[segment] = len(self.text)
            self.text += segment if segment.rstrip().endswith((".", "!", "?")) else f"{segment}."
        return self.offsets[segment]

    def add_region(self, segment: str, spans: Iterable[Span], corners: list[list[float]]) -> None:
        offset = self.add_segment(segment)
        spans = [[offset + start, offset + end] for start, end in spans]
        words = [self.text[start:end] for start, end in spans]
        phrase = " ".join(dict.fromkeys(words))
        region = self.regions.setdefault(str(spans), {"phrase": phrase, "tokens_positive": spans, "bbox": []})
        region["bbox"] += corners


def _add_phrases(builder: _GroundingTextBuilder, image: Row) -> set[tuple[Any, ...]]:
    """Add the row's phrases to `builder`, and return the name and corners of each box that has one."""
    boxes_with_phrase = set()
    for phrase in image.get("phrases") or ():
        corners = image["boxes"].xyxy[phrase["box"]].tolist()
        builder.add_region(phrase["text"], phrase["spans"], [corners])
        boxes_with_phrase.add((image["boxes"].name[phrase["box"]], *corners))
    return boxes_with_phrase


def _sample_negative_names(image: Row, boxes: Boxes) -> list[str]:
    negative_names = sorted(set(image.get("complete") or ()) - set(boxes.name) - set(image.get("boxes", boxes).name))
    return random.Random(image["id"]).sample(negative_names, min(len(negative_names), MAX_NEGATIVE_NAMES))


def _select_best_text(texts: Iterable[str], names: list[str]) -> tuple[str, dict[str, list[Span]]]:
    short_texts = (text for text in texts if names and len(text.split()) <= MAX_TEXT_WORDS)
    return max(
        ((text, find_name_spans(text, names)) for text in short_texts), key=lambda pair: len(pair[1]), default=("", {})
    )


def find_name_spans(text: str, names: Iterable[str]) -> dict[str, list[Span]]:
    """Return the spans of each of `names` in `text`, as whole words in the singular or plural.

    The longest match takes precedence: "hot dog" over "dog".
    """
    phrases = {name: " ".join(TOKEN_PATTERN.findall(strip_name_qualifier(name))) for name in names}
    name_counts = Counter(phrases.values())  # "pawn" matches neither of "pawn (black)" and "pawn (white)"
    name_by_phrase = {phrase: name for name, phrase in phrases.items() if name_counts[phrase] == 1}
    max_token_count = max((phrase.count(" ") + 1 for phrase in name_by_phrase), default=0)
    tokens, spans_by_name, first = list(TOKEN_PATTERN.finditer(text)), defaultdict(list), 0
    while first < len(tokens):
        for last in reversed(range(first, min(first + max_token_count, len(tokens)))):
            phrase = " ".join(token[0].casefold() for token in tokens[first : last + 1])
            if form := next((form for form in (phrase, *list_singular_forms(phrase)) if form in name_by_phrase), None):
                spans_by_name[name_by_phrase[form]].append([tokens[first].start(), tokens[last].end()])
                first = last
                break
        first += 1
    return dict(spans_by_name)
