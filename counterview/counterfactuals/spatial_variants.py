"""Variants for English questions about position. For any other question they return None, which omits their rounds."""

import re
from collections.abc import Callable, Iterable

from counterview.counterfactuals.registry import RewriteFunction, register_prompt_variant
from counterview.nlp.lexicons import HORIZONTAL_ANTONYMS, ONE_WAY_VERTICAL_ANTONYMS, VERTICAL_ANTONYMS

MAX_QUESTION_CHARACTERS = 20_000

_QUOTATION_PATTERN = r'"[^"\n]*"|“[^“”\n]*”|(?<!\w)\'[^\'\n]*\'(?!\w)'
_IMAGE_PATTERN = r"(?:the|this) (?:image|photo|photograph|picture|frame|scene|shot)"
_PARTICIPLE_PATTERN = r"(?!building|ceiling|railing|painting)\w{2,}ing\b"
_YES_NO_QUESTION_PATTERN = r"(?i)\s*(?:is|are|was|were|do|does|did|has|have|can|would)\b[^?\n]*+\??\s*"

# One pattern for each end of an axis.
_HORIZONTAL_PATTERNS = "|".join(HORIZONTAL_ANTONYMS), "|".join(HORIZONTAL_ANTONYMS.values())
_VERTICAL_PATTERNS = (
    "|".join([*VERTICAL_ANTONYMS, "higher", "over", "on or", "or on"]),
    "|".join([*VERTICAL_ANTONYMS.values(), *ONE_WAY_VERTICAL_ANTONYMS]),
)

# "Left" and "right" also mean remaining, correct and exactly. This matches the uses that denote a direction.
_HORIZONTAL_SENSE_PATTERN = (
    r"(?:left|right)(?:most|ward|-(?:hand|most|side|facing)"
    r"| (?:of|side|half|part|edge|corner|hand|arm|leg|foot|eye|lane|end))|the left(?!-)"
    r"|(?:(?:on|to|at|from|towards?) (?:the|his|her|its|their|my|your)"
    r"|facing|looking|pointing|turning|far|upper|lower|top|bottom) (?:left|right)"
)
_NON_SPATIAL_SENSE_PATTERN = (
    r"(?:\w+ ){1,2}right (?:answer|way|track|time|place|order|spot|path|at|into|now)|right side up|much \w* ?is left"
    r"|(?:of the|options) above|under (?:construction|repair|control|pressure|\d+)|tank top|top hat"
    r"|(?:highest|lowest) (?:price|number|value|score|rate|cost)|(?:word|says?|mentions?|reads?) \w+"
)


def _register_spatial_variant(name: str, description: str) -> Callable[[RewriteFunction], RewriteFunction]:
    def register(rewrite: RewriteFunction) -> RewriteFunction:
        return register_prompt_variant(name, description=description, is_plugin=False)(
            lambda question: rewrite(question) if len(question) <= MAX_QUESTION_CHARACTERS else None
        )

    return register


@_register_spatial_variant("swap-sides", "Swaps left and right.")
def swap_horizontal(question: str) -> str | None:
    if _mentions_both_directions(question, _HORIZONTAL_PATTERNS):
        return None
    return _swap_antonyms(question, _make_symmetric(HORIZONTAL_ANTONYMS), _HORIZONTAL_SENSE_PATTERN)


@_register_spatial_variant("swap-heights", "Swaps above and below, upper and lower, top and bottom.")
def swap_vertical(question: str) -> str | None:
    if _mentions_both_directions(question, _VERTICAL_PATTERNS):
        return None
    antonyms = _make_symmetric(VERTICAL_ANTONYMS) | ONE_WAY_VERTICAL_ANTONYMS
    return _swap_antonyms(question, antonyms, _build_alternation(antonyms))


@_register_spatial_variant("if-sides", "Applies only if the answer depends on left and right.")
def filter_horizontal(question: str) -> str | None:
    """A flip also corrupts other answers, for example by mirroring text."""
    asks_direction = re.search(r"(?i)\b(?:which|what) (?:side|way|direction|hand)\b", question)
    offers_both = _mentions_both_directions(" ".join(question.split()), _HORIZONTAL_PATTERNS)
    return question if asks_direction or offers_both or swap_horizontal(question) else None


@_register_spatial_variant("if-heights", "Applies only if the answer depends on above and below.")
def filter_vertical(question: str) -> str | None:
    offers_both = _mentions_both_directions(" ".join(question.split()), _VERTICAL_PATTERNS)
    return question if offers_both or swap_vertical(question) else None


def _make_symmetric(antonyms: dict[str, str]) -> dict[str, str]:
    return antonyms | {antonym: word for word, antonym in antonyms.items()}


def _build_alternation(words: Iterable[str]) -> str:
    return "|".join(sorted(words, key=len, reverse=True))


def _mentions_both_directions(question: str, patterns: tuple[str, str]) -> bool:
    """Whether one line matches both `patterns`. A swap in "left or right?" would only reorder the options."""
    lines = re.sub(_QUOTATION_PATTERN, "", question).splitlines()
    return any(all(re.search(rf"(?i)\b(?:{pattern})\b", line) for pattern in patterns) for line in lines)


def _swap_antonyms(question: str, antonyms: dict[str, str], spatial_pattern: str) -> str | None:
    """Swap words inside matches of `spatial_pattern`, except in quotations and idioms. Return None if none changes."""

    def swap_word(match: re.Match[str]) -> str:
        antonym = antonyms[match[0].lower()]
        if match[0].isupper():
            return antonym.upper()
        return antonym.capitalize() if match[0][0].isupper() else antonym

    def swap_phrase(match: re.Match[str]) -> str:
        word_pattern = rf"(?ai)\b(?:{_build_alternation(antonyms)})\b"
        return re.sub(word_pattern, swap_word, match[0]) if match["spatial"] else match[0]

    pattern = rf"(?i){_QUOTATION_PATTERN}|\b(?:{_NON_SPATIAL_SENSE_PATTERN})\b|\b(?P<spatial>{spatial_pattern})\b"
    swapped = re.sub(pattern, swap_phrase, question)
    return None if swapped == question else swapped


def _register_half_filter(direction: str, direction_pattern: str, opposite_pattern: str) -> None:
    locative_pattern = re.compile(
        rf"(?i)\b(?:on|in|at|near) the (?:far )?(?:{direction_pattern})(?:-hand)?(?: (?:side|half|part|edge))?"
        rf"(?: of {_IMAGE_PATTERN}\b|(?= *(?:[?.,!]|$|{_PARTICIPLE_PATTERN})))"
    )
    description = f"Applies only to a question about the {direction} half of the image, and requests a short answer."

    @_register_spatial_variant(f"if-{direction}", description)
    def filter_half(question: str) -> str | None:
        unquoted = re.sub(_QUOTATION_PATTERN, "", question)
        if not locative_pattern.search(unquoted) or re.search(rf"(?i)\b(?:{opposite_pattern})\b", unquoted):
            return None
        # Given the empty half and no length limit, a model states that the object is absent from the whole image.
        return f"{question}\nAnswer in one word." if re.fullmatch(_YES_NO_QUESTION_PATTERN, question) else question


_register_half_filter("left", "left", "right")
_register_half_filter("right", "right", "left")
_register_half_filter("upper", "upper|top", "lower|bottom")
_register_half_filter("lower", "lower|bottom", "upper|top")
