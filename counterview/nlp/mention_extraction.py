"""Extracts the objects that an English text asserts to be in an image, in time linear in the text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from counterview.nlp import lexicons
from counterview.nlp.entity import Entity, is_concrete_noun
from counterview.nlp.morphology import get_lemmas, load_tag_lexicon
from counterview.nlp.pos_tagger import NounChunk, TaggedToken, iter_noun_chunks, tag_tokens

MIN_ENGLISH_WORD_FRACTION = 0.7

# Code, JSON, markup, URLs and quotations. An unclosed one extends to the end of the text, or of its line.
_NON_PROSE_PATTERN = re.compile(
    r"""```.*?(?:```|\Z) | \A\s*(?:\{|\[\s*[\[{"'\n]|<\w).* | `[^`\n]*`? | \{[^}]*\}? | \bhttps?://\S+
    | "[^"\n]*"? | “[^”\n]*”? | (?<!\w)['‘](?=\w)[^'‘’\n]*['’](?!\w)""",
    re.DOTALL | re.VERBOSE,
)
_SENTENCE_PATTERN = re.compile(r"[^.!?\n]+[.!?]?")


@dataclass(frozen=True)
class EntityMention:
    """An entity and its character span, which excludes adjectives: "glass door" in "a tall glass door"."""

    entity: Entity
    start: int
    end: int
    phrase_start: int  # of its adjectives
    is_part: bool = False  # part of another entity, or worn by it: "its coat", "a cup with a handle"


def extract_mentions(text: str, start: int = 0) -> list[EntityMention]:
    """Return the mentions in the sentences from character `start` on. Some abstract nouns are false positives."""
    prose = mask_non_prose(text)
    return [
        mention
        for sentence in _SENTENCE_PATTERN.finditer(prose, start)
        if is_english(sentence[0]) and not sentence[0].endswith("?")
        for mention in _iter_sentence_mentions(sentence[0], sentence.start())
    ]


def mask_non_prose(text: str) -> str:
    """Replace code, markup and quotations with padding of the same length."""
    return _NON_PROSE_PATTERN.sub(_make_padding, text)


def is_english(text: str) -> bool:
    words = re.findall(r"[^\W\d_]+", text.lower())
    known_count = sum(bool(get_lemmas(word)) or load_tag_lexicon().get(word, "FW") != "FW" for word in words)
    return known_count >= MIN_ENGLISH_WORD_FRACTION * len(words)


def _make_padding(match: re.Match[str]) -> str:
    """Return padding of the same length. It ends in a period if the quotation ends the enclosing sentence."""
    ends_sentence = match[0][-2:-1] in (".", "!", "?")
    return ("." if ends_sentence else '"').rjust(len(match[0]))


def _iter_sentence_mentions(sentence: str, offset: int) -> Iterator[EntityMention]:
    tokens = tag_tokens(sentence)
    index_by_start = {token.start: index for index, token in enumerate(tokens)}
    is_asserted, is_possessed = list(_iter_assertion_flags(tokens)), list(_iter_possession_flags(tokens))
    for chunk in iter_noun_chunks(tokens, sentence):
        first_index, head_index = index_by_start[chunk.start], index_by_start[chunk.head.start]
        previous_words = [token.text for token in tokens[max(0, first_index - 2) : first_index]]
        next_words = [token.text for token in tokens[head_index + 1 : head_index + 4]]
        if is_asserted[head_index] and _denotes_object(chunk, previous_words) and not _predicates_absence(next_words):
            is_part = is_possessed[first_index] or chunk.determiner in lexicons.POSSESSIVE_DETERMINERS
            yield _build_mention(chunk, offset, is_part)


def _iter_assertion_flags(tokens: Sequence[TaggedToken]) -> Iterator[bool]:
    """Yield for each token whether it is outside every negation, hypothetical, quotation and comparison."""
    is_negated = is_compared = False
    for token, next_word in zip(tokens, [*(token.text for token in tokens[1:]), ""]):
        word = token.text
        is_advice = token.tag == "MD" and next_word not in ("be", "also", "see", "clearly")
        if word in lexicons.SCOPE_TERMINATORS:
            is_negated = False
        elif word in lexicons.NEGATION_CUES or word in lexicons.HYPOTHETICAL_CUES or is_advice:
            is_negated = next_word != "only"
        elif word in lexicons.QUOTATION_CUES and (next_word == ":" or not word.endswith("ing")):
            is_negated = True
        is_compared = word in lexicons.COMPARISON_CUES or (is_compared and word != ",")
        yield not (is_negated or is_compared)


def _iter_possession_flags(tokens: Sequence[TaggedToken]) -> Iterator[bool]:
    """Yield for each token whether the most recent verb or preposition expresses possession."""
    is_possessed = False
    for previous, token in zip([None, *tokens], tokens):
        if token.text in lexicons.POSSESSION_VERBS:
            is_possessed = True
        elif token.tag in ("IN", "TO", "VBZ", "VBP") or token.text == "including":
            is_possessed = previous is not None and (
                previous.text == "dressed" or (token.text == "with" and not previous.tag.startswith("VB"))
            )
        yield is_possessed


def _denotes_object(chunk: NounChunk, previous_words: list[str]) -> bool:
    head = chunk.head.text
    is_proper_name = chunk.text[chunk.head.start - chunk.start].isupper() and not get_lemmas(head)
    is_attribute = previous_words[-1:] == ["is"] and not chunk.determiner  # "it is round"
    is_material = previous_words in (["made", "of"], ["made", "from"])
    always_exists = head == "sky" or (chunk.determiner, chunk.text.lower()) == ("the", "camera")
    return is_concrete_noun(head) and not (is_proper_name or is_attribute or is_material or always_exists)


def _predicates_absence(words: list[str]) -> bool:
    """Whether `words` start like "is missing" or "are not visible"."""
    match words:
        case ["is" | "are", "not" | "n't", predicate, *_]:
            return predicate in lexicons.PRESENCE_PREDICATES
        case ["is" | "are", predicate, *_]:
            return predicate in lexicons.ABSENCE_PREDICATES
    return False


def _build_mention(chunk: NounChunk, offset: int, is_part: bool) -> EntityMention:
    nouns = list(takewhile(lambda token: token.is_noun and is_concrete_noun(token.text), reversed(chunk.tokens)))[::-1]
    entity = Entity(" ".join(noun.text for noun in nouns), chunk.head.text, chunk.is_plural)
    return EntityMention(entity, offset + nouns[0].start, offset + chunk.end, offset + chunk.start, is_part)
