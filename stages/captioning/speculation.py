"""Rule-based removal of speculation from English captions.

A hedge word is never removed alone, since that would turn speculation into an assertion. A negation is not a hedge.
The hedged clause is removed if the rest is a sentence with unchanged meaning; otherwise the whole sentence is removed.
"""

import re
from collections.abc import Iterable, Iterator


def _build_alternation(words: str) -> str:
    return rf"\b(?:{'|'.join(word.replace('_', ' ') for word in words.split())})\b"


QUOTATION_PATTERN = re.compile(r"\"[^\"]{1,200}\"|“[^”]{1,200}”|(?<!\w)'[^']{1,80}'(?!\w)")
HEDGE_ADVERB_REGEX = _build_alternation(
    "possibly probably perhaps maybe likely unlikely presumably seemingly apparently potentially supposedly"
)
INFERENCE_REGEX = _build_alternation("suggesting indicating implying hinting evoking as_if as_though")
HEDGE_PATTERN = re.compile(
    "|".join(
        [
            HEDGE_ADVERB_REGEX,
            INFERENCE_REGEX,
            _build_alternation(
                "seem(?:s|ed|ing)? suggest(?:s|ed|ive)? indicat(?:e|es|ed|ive) impl(?:y|ies|ied) hints?_at"
            ),
            _build_alternation("evokes? might could possible probable unclear uncertain suppose assum(?:e|ed|ing)"),
            _build_alternation(
                "(?:looks?|looking|looked|sounds?)_like tends?_to must_(?:be|have) i_(?:think|guess|believe)"
            ),
            _build_alternation("(?:can|could)_be_inferred (?:hard|difficult)_to_(?:tell|say|determine)"),
            r"(?-i:\bmay\b)|^may\b(?! \d)",  # not the month
            # "A dog appears in the corner" is a fact.
            r"\bappear(?:s|ed|ing)?\b(?! (?:in|on|at|near|above|below|behind|beside|across|along|next|to the)\b|[.,])",
        ]
    ),
    re.IGNORECASE,
)
# "Indicates" is not a hedge when its subject is a sign, whose content is visible.
SIGNAGE_PATTERN = re.compile(
    _build_alternation("signs? signposts? arrows? labels? clocks? gauges? scoreboards?")
    + r",? (?:that |which )?(indicat\w+)",
    re.IGNORECASE,
)
AUXILIARIES = "is are was were has have can does do"
VERBS = (
    "shows? depicts? features? captures? presents? showcases? contains? includes? displays? sits? stands? lies? lays? "
    "holds? wears? rests? hangs? walks? runs? rides? carr(?:y|ies) leans? covers? fills? surrounds? reads? says? "
    "occup(?:y|ies) consists? grazes? fl(?:y|ies) plays? eats? sleeps? waits? smiles? stretch(?:es)? looks? floats?"
)
VERB_PATTERN = re.compile(_build_alternation(f"{AUXILIARIES} {VERBS}"), re.IGNORECASE)
SUBORDINATOR_PATTERN = re.compile(
    _build_alternation("that which who whose where when while although though because since if unless whereas what"),
    re.IGNORECASE,
)
# The start of a removable clause: after a delimiter (parenthetical), or without one (connective).
PARENTHETICAL_PATTERN = re.compile(
    rf"(?:most |very |quite )?{HEDGE_ADVERB_REGEX}|{INFERENCE_REGEX}|\w+ing\b|"
    + _build_alternation("which who where and but while though although as because since so with"),
    re.IGNORECASE,
)
CONNECTIVE_PATTERN = re.compile(
    rf" (?:{INFERENCE_REGEX}|because |(?:that|which|who|and|but) (?=(?:(?:is|are|it|they|he|she) )?\0))"
    r"|(?<!ed|en)(?<!ing|set) (?:during|in|on|near|behind|inside|against) what (?=\0)",
    re.IGNORECASE,
)
# Removing the clause after a quantifier changes the meaning, as in "no people who seem wet".
QUANTIFIER_PATTERN = re.compile(
    _build_alternation("no not none never neither nor without only all every few either both") + r"|n['’]t\b", re.I
)
# A clause that hedges its whole sentence: "..., probably.", "..., as it seems.", "..., but it may be a wolf."
RETRACTION_PATTERN = re.compile(
    rf"(?:^|[,;(—–]) ?(?:most |very |quite )?{HEDGE_ADVERB_REGEX} ?(?:[,;)—–.!]|$)"
    r"|\bit (?:would )?(?:seems?|appears?)(?: so)?[,;).]"
    r"|\b(?:but|though|although)\b[^,;]*"
    + _build_alternation("(?:it|this|that|they|i)_(?:might|may|could) unclear uncertain to_tell"),
    re.IGNORECASE,
)
# "a quiet, seemingly empty street": the head noun follows the hedge.
ADJECTIVE_REGEX = _build_alternation(
    "large small big little tall short long old young new dark bright white black grey gray brown red green blue "
    r"yellow quiet calm busy plain clear soft round thin wide narrow lush modern single \w+(?:ful|ous|less)"
)
OPEN_NOUN_PHRASE_PATTERN = re.compile(
    rf"\b(?:an?|the|its|his|her|their|with|of|shows|has|some|two)(?:,? {ADJECTIVE_REGEX})+$", re.I
)
HEDGED_MODIFIER_PATTERN = re.compile(
    rf"\b(?:an?|the) \w+(?:, \w+)*(?:,| and| but) {HEDGE_ADVERB_REGEX} "
    r"(?!(?:an?|the|some|in|on|at|to|for|from|of|\w+ing)\b)",
    re.IGNORECASE,
)
DISJUNCTION_PATTERN = re.compile(_build_alternation("either(?!_(?:side|end|hand)) whether"), re.IGNORECASE)
INCOMPLETE_ENDING_PATTERN = re.compile(
    _build_alternation(f"{AUXILIARIES} be a an the of in on at with to by for from and or but so such as something it")
    + r"$|\b(?:show|depict|feature|contain|include|hold|wear|carry|carrie|look)(?:s|ing)?$",
    re.IGNORECASE,
)
LAST_ITEM_PATTERN = re.compile(
    r", (?!(?:including|such|with|like|and|which|\w+ly)\b)(?:(?!and |or )[\w-]+ ){0,2}[\w-]+$"
)
NEW_CLAUSE_PATTERN = re.compile(r"(?:and|but|while) (?:the|an?|there|his|her|its|their)\b", re.IGNORECASE)
PRONOUN_PATTERN = re.compile(
    _build_alternation("it its he his she her they their these this(?!_(?:image|photo|picture))"), re.IGNORECASE
)
DELIMITER_PATTERN = re.compile(r"(,(?!\d) ?|; ?| ?[—–] ?| - )")
MASK_CHARACTER = "\ue000"  # replaces each character of text in which hedges and delimiters must not match


def filter_factual_sentences(sentences: Iterable[str]) -> Iterator[str]:
    is_antecedent_removed = False  # whether a leading pronoun would refer to the wrong noun
    for sentence in sentences:
        starts_with_pronoun = bool(PRONOUN_PATTERN.match(sentence))
        if not (is_antecedent_removed and starts_with_pronoun) and (factual_text := remove_hedged_clauses(sentence)):
            yield factual_text
            is_antecedent_removed = False
        else:
            is_antecedent_removed = is_antecedent_removed or not starts_with_pronoun


def remove_hedged_clauses(sentence: str) -> str:
    """Return `sentence` without its hedged clauses, or an empty string if they cannot be removed safely."""
    while sentence and (hedge := HEDGE_PATTERN.search(masked := _mask_false_hedges(sentence))):
        start, end, replacement = _find_clause_span(masked, hedge) or (0, len(sentence), "")
        prefix = sentence[:start]
        if (
            replacement == "."
            and re.match(rf", and {HEDGE_ADVERB_REGEX}", masked[start:])
            and (item := LAST_ITEM_PATTERN.search(masked, 0, start))
        ):
            prefix = f"{prefix[: item.start()]} and{prefix[item.start() + 1 :]}"  # "cups, plates, and possibly forks"
        sentence = re.sub(r",([\"”])\.$", r".\1", prefix + replacement + sentence[end:])
    return sentence


def _mask_false_hedges(sentence: str) -> str:
    """Mask quotations and a sign's "indicates" with `MASK_CHARACTER`, preserving the length of `sentence`."""
    masked = QUOTATION_PATTERN.sub(lambda quotation: MASK_CHARACTER * len(quotation[0]), sentence)
    return SIGNAGE_PATTERN.sub(lambda match: match[0].removesuffix(match[1]) + MASK_CHARACTER * len(match[1]), masked)


def _find_clause_span(sentence: str, hedge: re.Match[str]) -> tuple[int, int, str] | None:
    """Return the start, end and replacement of the span to remove for `hedge`, or None to remove the sentence."""
    if RETRACTION_PATTERN.search(sentence) or HEDGED_MODIFIER_PATTERN.search(sentence):
        return None
    for parentheses in re.finditer(r" ?\([^()]*\)", sentence):
        if parentheses.start() < hedge.start() < parentheses.end():
            return *parentheses.span(), ""
    delimiters = list(
        DELIMITER_PATTERN.finditer(re.sub(r"\([^()]*\)", lambda match: MASK_CHARACTER * len(match[0]), sentence))
    )
    left_delimiter = next((delimiter for delimiter in reversed(delimiters) if delimiter.end() <= hedge.start()), None)
    right_delimiter = next((delimiter for delimiter in delimiters if delimiter.start() >= hedge.end()), None)
    clause_start, suffix = (
        left_delimiter.end() if left_delimiter else 0,
        sentence[right_delimiter.end() :] if right_delimiter else "",
    )
    if DISJUNCTION_PATTERN.search(sentence, 0, hedge.start()):
        return None

    # "A man holds a bag that seems heavy."
    marked_text = sentence[: hedge.start()] + ("" if re.fullmatch(INFERENCE_REGEX, hedge[0], re.I) else "\0") + hedge[0]
    if connective := next(reversed(list(CONNECTIVE_PATTERN.finditer(marked_text, clause_start))), None):
        prefix = sentence[: connective.start()]
        # "..., the man, and ..." would end in the middle of a list.
        is_list_item = left_delimiter and prefix[clause_start:].count(" ") < 2
        if _is_independent_clause(prefix) and not QUANTIFIER_PATTERN.search(prefix) and not is_list_item:
            return connective.start(), len(sentence), "."

    if not left_delimiter or not (
        left_delimiter[0].startswith(";") or PARENTHETICAL_PATTERN.match(sentence, clause_start)
    ):
        return None
    prefix, parenthetical = (
        sentence[: left_delimiter.start()],
        sentence[clause_start : right_delimiter.start() if right_delimiter else None],
    )
    # "The dog, possibly a terrier, sits on a sofa."
    if (
        right_delimiter
        and VERB_PATTERN.match(suffix)
        and not _has_main_verb(prefix)
        and not OPEN_NOUN_PHRASE_PATTERN.search(prefix)
    ):
        closes_subclause = "," in prefix and SUBORDINATOR_PATTERN.match(prefix.rpartition(",")[2].strip())
        return left_delimiter.start(), right_delimiter.end(), ", " if closes_subclause else " "
    if not _is_independent_clause(prefix):
        return None
    # "A man holds a tool, probably a saw, and a dog sleeps." A hedge with its own verb may have a wider scope.
    if (
        right_delimiter
        and NEW_CLAUSE_PATTERN.match(suffix)
        and _has_main_verb(suffix.partition(" ")[2])
        and re.match(HEDGE_ADVERB_REGEX, parenthetical)
    ):
        return left_delimiter.start(), right_delimiter.start(), ""
    return left_delimiter.start(), len(sentence), "."


def _has_main_verb(text: str) -> bool:
    """Return whether any delimited part of `text` has a known verb before its first subordinator."""
    for part in DELIMITER_PATTERN.split(text)[::2]:
        words = SUBORDINATOR_PATTERN.split(part, maxsplit=1)[0]
        if not re.match(r"\w+ing\b", words) and any(
            not re.search(r"\b(?:an?|the|of|to|with) $", words[: verb.start()], re.I)
            for verb in VERB_PATTERN.finditer(words)
        ):
            return True
    return False


def _is_independent_clause(text: str) -> bool:
    last_segment = DELIMITER_PATTERN.split(text)[-1]
    subordinator = SUBORDINATOR_PATTERN.search(last_segment)
    is_incomplete = subordinator and not (
        VERB_PATTERN.search(last_segment, subordinator.end())
        or re.match(r" \w+s \w", last_segment[subordinator.end() :])
    )
    return _has_main_verb(text) and not (
        INCOMPLETE_ENDING_PATTERN.search(text) or OPEN_NOUN_PHRASE_PATTERN.search(text) or is_incomplete
    )
