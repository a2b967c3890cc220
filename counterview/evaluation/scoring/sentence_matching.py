"""Extracts a short answer from the first sentence of an English response.

This module shares no code with `counterview.nlp`, so a method cannot overfit to its scorer.
"""

import re
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from counterview.evaluation.scoring.normalization import normalize_answer

ABSTENTION = re.compile(
    r"\b(?:(?:can ?not|can['’]t|unable to|impossible to|not possible to|hard to|difficult to|no way to) (?:be )?"
    r"(?:tell|say|determine|answer|know|identif|confirm)|(?:not|n['’]t) (?:know|sure|certain|clear\b)|no idea|"
    r"no telling|unclear|unsure|unknown|unanswerable|(?:not enough|no|insufficient) information)",
    re.IGNORECASE,
)

_MAX_SENTENCE_CHARACTERS = 2000
_CLAUSE_BOUNDARY = r";|\b(?:but|while|whereas|although|because)\b|(?:,|\band) (?=not |it |which |with |and the )"
_AFFIRMATION = r"there (is|are)|(it is|they are)$|i (can )?see|(image|photo|picture) (show|contain)"
_NEGATIONS = {"no", "not", "never", "neither", "nor", "none", "nobody"}
_VERBS = set(normalize_answer("is are was were has have see show contain appear look seem").split())
_STOP_WORDS = _VERBS | set(
    normalize_answer(
        "there it its this that these they any some do does can you i of to in on at by with and or be located visible "
        "side part half image photo picture scene what which where how many relation relative than"
    ).split()
)
_COLOR_NAMES = "red orange yellow green blue purple pink brown black white gray silver gold beige"
_COLOR_BY_WORD = {name: name for name in _COLOR_NAMES.split()} | {"grey": "gray"}
_DIRECTION_BY_WORD = {
    word: synonyms[0]
    for synonyms in (
        ("left", "leftmost"),
        ("right", "rightmost"),
        ("above", "over", "top", "upper", "higher", "atop"),
        ("below", "under", "underneath", "beneath", "bottom", "lower"),
        ("front",),
        ("behind",),
    )
    for word in synonyms
}
_OPPOSITES = {"left": "right", "above": "below", "front": "behind"}
_OPPOSITES |= {opposite: direction for direction, opposite in _OPPOSITES.items()} | {"on": "below"}
_AXES = ({"left", "right"}, {"above", "below", "on"}, {"front", "behind"})


def split_clauses(text: str) -> list[str]:
    """Return the first sentence's normalized clauses, with contractions expanded."""
    sentence = re.split(r"[.!?](?:\s|$)|\n", text.strip()[:_MAX_SENTENCE_CHARACTERS].lower())[0]
    sentence = re.sub(r"\b(it|there|that)['’]s\b", r"\1 is", sentence)
    sentence = re.sub(r"n['’]t\b|(?<=\bcan)not\b", " not", sentence)
    sentence = re.sub(r"\b(?:rather than|instead of)\b", ", not", sentence)
    return [clause for part in re.split(_CLAUSE_BOUNDARY, sentence) if (clause := normalize_answer(part))]


def infer_yes_no(statement: str, question: str) -> str | None:
    """Return the label that `statement` implies for a yes/no `question`, or None."""
    question_words = normalize_answer(question).split()
    content_words = set(question_words) - _STOP_WORDS
    clauses = [clause.split() for clause in split_clauses(statement)]
    words = max(clauses, key=lambda clause: len(content_words & set(clause)), default=[])
    is_negated = bool(_NEGATIONS & set(words))
    asked_directions = _extract_directions(question_words, question)
    stated_directions = _extract_directions(words, question)
    for stated, asked in (
        *((stated_directions & axis, asked_directions & axis) for axis in _AXES),
        (_extract_colors(words), _extract_colors(question_words)),
        (_extract_numbers(words), _extract_numbers(question_words)),
    ):
        if stated and asked and not stated & asked:
            return None if is_negated else "no"
    if is_negated:
        return "no"
    if asked_directions - {"on"} and not asked_directions & stated_directions:
        return None
    restates_question = content_words and content_words - _DIRECTION_BY_WORD.keys() <= set(words)
    return "yes" if restates_question or re.match(_AFFIRMATION, " ".join(words)) else None


def match_answer(response: str, question: str, answers: Sequence[str], are_options: bool = False) -> str | None:
    """Return the normalized answer that `response` gives, or the direction, color or number that it gives instead.

    With `are_options`, `answers` are mutually exclusive. Otherwise they are references, any of which is correct.
    """
    if ABSTENTION.search(response.partition(". ")[0]):
        return None
    question_words = normalize_answer(question).split()
    clauses = [clause.split() for clause in split_clauses(response)]
    affirmed = [clause for clause in clauses if not _NEGATIONS & set(clause)]
    if any("or" in clause for clause in affirmed) and not any(" or " in answer for answer in answers):
        return None
    if "0" in answers and clauses and clauses[0] not in affirmed and {"no", "none", "any"} & set(clauses[0]):
        return "0"
    allow_on = "on" in answers or bool(re.search(r"\b(?:on(?:,| or)|or on\W*$)", question))
    extract_directions = partial(_extract_directions, question=question, allow_on=allow_on)
    are_single_words = all(len(set(answer.split()) - _STOP_WORDS) <= 1 for answer in answers)
    for extract_values in (extract_directions, _extract_colors, _extract_numbers):
        value_sets = [extract_values(answer.split()) for answer in answers]
        if not answers or any(len(values) != 1 for values in value_sets):
            continue
        answer_by_value = {min(values): answer for values, answer in zip(value_sets, answers)}
        if len(answer_by_value) == len(answers) if are_options else are_single_words:
            values_per_clause = (extract_values(_remove_echoed_attributes(c, question_words)) for c in affirmed)
            stated = next(filter(None, values_per_clause), set())
            stated = _restrict_to_axes(stated, set(answer_by_value) | extract_directions(question_words))
            return answer_by_value.get(min(stated), min(stated)) if len(stated) == 1 else None
    return _match_phrase([word for clause in affirmed for word in clause], question_words, answers, are_options)


def _match_phrase(words: list[str], question_words: list[str], answers: Sequence[str], are_options: bool) -> str | None:
    matches = [answer for answer in answers if _contains_phrase(words, answer)]
    if are_options:
        longest = [
            m for m in matches if not any(m != other and _contains_phrase(other.split(), m) for other in matches)
        ]
        return longest[0] if len(longest) == 1 else None
    if not _VERBS & set(words):  # a bare noun phrase must match exactly: "hot dog" is not "dog"
        return None
    or_indices = [index for index, word in enumerate(question_words) if word == "or"]
    alternatives = {word for i in or_indices for word in question_words[max(i - 1, 0) : i + 2]} - _STOP_WORDS
    if alternatives:
        return next((match for match in matches if alternatives & set(words) <= set(match.split())), None)
    return next((match for match in matches if not _contains_phrase(question_words, match)), None)


def _contains_phrase(words: list[str], phrase: str) -> bool:
    return f" {phrase} " in f" {' '.join(words)} "


def _remove_echoed_attributes(words: list[str], question_words: list[str]) -> list[str]:
    """Remove colors and numbers copied from the question, such as "red" in "the car beside the red bus is blue"."""
    question_bigrams = set() if "or" in question_words else set(pairwise(question_words))
    return [
        word
        for word, next_word in pairwise([*words, ""])
        if (word, next_word) not in question_bigrams or not (_extract_colors([word]) or _extract_numbers([word]))
    ]


def _extract_colors(words: list[str]) -> set[str]:
    return {_COLOR_BY_WORD[word] for word in words if word in _COLOR_BY_WORD}


def _extract_numbers(words: list[str]) -> set[str]:
    """Return only the first number, since later ones are subtotals."""
    return set([word for word in words if word[-1].isdigit()][:1])


def _extract_directions(words: list[str], question: str, allow_on: bool = False) -> set[str]:
    """Return the stated directions of the question's subject. "On" counts only before the reference object."""
    nouns = [w for w in normalize_answer(question).split() if w not in _STOP_WORDS and w not in _DIRECTION_BY_WORD]
    direction_by_index = {}
    for index, (word, next_word) in enumerate(pairwise([*words, ""])):
        is_intensifier = word == "right" and next_word in (*_DIRECTION_BY_WORD, "on", "next", "beside", "in", "by")
        if (direction := _DIRECTION_BY_WORD.get(word)) and not is_intensifier:
            direction_by_index[index] = "on" if allow_on and direction == "above" else direction
    if not direction_by_index and allow_on and "on" in words:
        index = words.index("on")
        rest = words[index + 1 :]
        if (set(rest) & set(nouns) or rest in ([], ["it"])) and rest[:1] not in (["floor"], ["ground"]):
            direction_by_index[index] = "on"
    if len(direction_by_index) == 1 and re.match(r"(?i)(where |on which side )?(is|are) ", question):
        ((index, direction),) = direction_by_index.items()
        before, after = ([nouns.index(w) for w in part if w in nouns] for part in (words[:index], words[index:]))
        if before and after and max(after) < min(before):  # subject and reference object are swapped
            return {"on" if allow_on and direction == "below" else _OPPOSITES[direction]}
    return set(direction_by_index.values())


def _restrict_to_axes(stated: set[str], asked: set[str]) -> set[str]:
    """Keep the component of a compound direction such as "top left" that lies on an axis of `asked`."""
    return {direction for direction in stated for axis in _AXES if direction in axis and axis & asked} or stated
