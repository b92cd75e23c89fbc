"""Splitting a model's response into complete sentences, and detecting repetition, refusals and short captions."""

import re
from dataclasses import dataclass

from ...schemas.captions import CaptionResponse
from .speculation import QUOTATION_PATTERN, filter_factual_sentences

CJK_CHARACTER_RANGES = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where each character counts as a word
WORD_PATTERN = re.compile(
    rf"[{CJK_CHARACTER_RANGES}]|[^\W_{CJK_CHARACTER_RANGES}]+(?:['’-][^\W_{CJK_CHARACTER_RANGES}]+)*"
)
TERMINATOR_REGEX = r"[.!?。！？।؟]+[\"'”’)」]*"
SENTENCE_END_PATTERN = re.compile(rf"{TERMINATOR_REGEX}(?= [^a-z]|$)|[。！？]+[”」]*")
ABBREVIATION_PATTERN = re.compile(r"(?:\b(?:Mr|Mrs|Ms|Dr|St|Mt|Jr|No|Ave|Rd|vs|approx|e\.g|i\.e)|\b[A-Z]\.[A-Z])\.$")
THINK_BLOCK_PATTERN = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)
OPEN_QUOTATION_PATTERN = re.compile(r"(?<!\S)[\"“][^\"”]{0,200}$")
HEADING_PATTERN = re.compile(r"#+ .*|\*\*[^*]*\*\*:?|.*:\**|[-*_=]{3,}")
BULLET_PATTERN = re.compile(r"^(?:[-*•]|\d+[.)])(?: |$)")
REFUSAL_PATTERN = re.compile(
    r"\b(?:i(?:['’]m| am) (?:so |very )?(?:sorry|unable|not able|afraid)|i apologi[sz]e|as an ai\b|as a language model"
    r"|i (?:can ?not|can['’]t|won['’]t|do not|don['’]t) )|^sorry\b|^unable to ",
    re.IGNORECASE,
)
MIN_NGRAM_REPETITIONS = 4  # consecutive repetitions of an n-gram of up to `MAX_NGRAM_WORDS` words
MAX_NGRAM_WORDS = 12
FAULT_REPETITION, FAULT_REFUSAL, FAULT_TOO_SHORT, FAULT_EMPTY = "loop", "refusal", "short", "empty"


@dataclass(frozen=True)
class CaptionCandidate:
    raw_text: str
    text: str  # complete, unique sentences; empty if none is usable
    truncated: bool
    fault: str  # a `FAULT_` constant, or empty for a valid caption
    factual_word_count: int  # the word count of `text` after speculation is removed


def count_words(text: str) -> int:
    return len(WORD_PATTERN.findall(text))


def split_sentences(line: str) -> list[str]:
    """Split `line` into sentences, ignoring periods inside quotations and after abbreviations."""
    quoted_indices = {
        index for match in QUOTATION_PATTERN.finditer(line) for index in range(match.start(), match.end() - 1)
    }
    end_indices = [
        match.end()
        for match in SENTENCE_END_PATTERN.finditer(line)
        if match.end() - 1 not in quoted_indices
        and not ABBREVIATION_PATTERN.search(line[max(match.end() - 8, 0) : match.end()])
    ]
    parts = (line[start:end].strip() for start, end in zip([0, *end_indices], [*end_indices, len(line)], strict=True))
    return [part for part in parts if part]


def remove_speculation(text: str) -> str:
    return " ".join(filter_factual_sentences(split_sentences(text)))


def validate_reply(reply: CaptionResponse, min_words: int) -> CaptionCandidate:
    sentences = _extract_sentences(reply)
    repetitive = {sentence for sentence in sentences if _has_repetition(sentence)}
    refusals = {sentence for sentence in sentences if REFUSAL_PATTERN.search(QUOTATION_PATTERN.sub("", sentence))}
    unique_sentences = list(dict.fromkeys(sentences))
    text = " ".join(sentence for sentence in unique_sentences if sentence not in repetitive | refusals)
    factual_word_count, fault = count_words(remove_speculation(text)), ""
    if refusals and factual_word_count < max(min_words, 1):  # with enough other text, it is only a disclaimer
        text, factual_word_count, fault = "", 0, FAULT_REFUSAL
    elif _has_repetition(reply.text) or len(sentences) - len(unique_sentences) > 1:
        fault = FAULT_REPETITION
    elif not text:
        fault = FAULT_EMPTY
    elif factual_word_count < min_words:
        fault = FAULT_TOO_SHORT
    return CaptionCandidate(reply.text, text, reply.truncated, fault, factual_word_count)


def _extract_sentences(reply: CaptionResponse) -> list[str]:
    """Return the sentences of `reply`, without Markdown and without a last sentence that the token limit truncated."""
    text = THINK_BLOCK_PATTERN.sub("", reply.text).strip()
    text = OPEN_QUOTATION_PATTERN.sub("", text) if reply.truncated else text
    lines = [split_sentences(BULLET_PATTERN.sub("", " ".join(line.split()))) for line in text.splitlines()]
    fragment = []
    if reply.truncated and lines and lines[-1] and not _is_complete_sentence(lines[-1][-1]):
        fragment = [lines[-1].pop()]
    complete_sentences = [
        _terminate_sentence(sentence.replace("**", ""))
        for line in lines
        for sentence in line
        if not HEADING_PATTERN.fullmatch(sentence) and WORD_PATTERN.search(sentence)
    ]
    return complete_sentences or fragment  # the fragment is kept only if there is no complete sentence


def _is_complete_sentence(sentence: str) -> bool:
    return bool(re.search(f"{TERMINATOR_REGEX}$", sentence)) and not ABBREVIATION_PATTERN.search(sentence)


def _terminate_sentence(sentence: str) -> str:
    return sentence if re.search(f"{TERMINATOR_REGEX}$", sentence) else f"{sentence.rstrip(',;')}."


def _has_repetition(text: str) -> bool:
    words = WORD_PATTERN.findall(text.casefold())
    for ngram_size in range(1, MAX_NGRAM_WORDS + 1):
        run_length = 0
        for word, shifted_word in zip(words, words[ngram_size:], strict=False):
            run_length = run_length + 1 if word == shifted_word else 0
            if run_length >= max(ngram_size, 2) * (MIN_NGRAM_REPETITIONS - 1):
                return True
    return bool(re.search(r"(\S{1,4}?)\1{19}", text))
