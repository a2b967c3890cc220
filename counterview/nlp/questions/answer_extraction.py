"""Maps a generated answer to a label of `ParsedQuestion.replies`."""

from itertools import takewhile

from counterview.nlp import lexicons
from counterview.nlp.pos_tagger import tag_tokens
from counterview.nlp.questions.types import OPPOSITE_DIRECTIONS, ParsedQuestion

MAX_ANSWER_CHARACTERS = 300  # the rest of an answer is ignored


def extract_explicit_label(question: ParsedQuestion, answer: str) -> str | None:
    """Return the label that the first sentence states. A "no" to a position question means the opposite direction."""
    words = [word for word in _split_words(answer[:MAX_ANSWER_CHARACTERS]) if word[0].isalnum() or word == "."]
    if words[:1] == ["answer"]:
        words = words[1:]
    words = list(takewhile(lambda word: word != ".", words))
    if not words:
        return None
    stated_value = lexicons.BOOLEAN_BY_WORD.get(words[0])
    for label, option in question.answer_options.items():
        short_answer = option.short_form.lower()
        matches_value = stated_value is not None and stated_value == lexicons.BOOLEAN_BY_WORD.get(short_answer)
        if matches_value or words == short_answer.split():
            return label
    if question.claimed_direction or question.kind != "position" or lexicons.ANSWER_NEGATIONS & {*words}:
        return None
    if question.is_comparative and question.subject and question.reference:
        names = [_split_words(entity.name) for entity in (question.subject, question.reference)]
        subject = words[1:] if words[0] == "the" else words
        return next(
            (label for label, name in zip(question.answer_options, names) if subject[: len(name)] == name), None
        )
    directions = _find_directions(words)
    if "on" in question.answer_options and "on" in words and directions <= {"upper"} and "above" not in words:
        return "on"
    return directions.pop() if len(directions) == 1 and directions <= question.answer_options.keys() else None


def extract_implied_label(question: ParsedQuestion, answer: str) -> str | None:
    """Return the label that an answer to a yes/no question implies, ignoring its leading yes or no."""
    words = _split_words(answer[:MAX_ANSWER_CHARACTERS])
    if words and words[0] in lexicons.BOOLEAN_BY_WORD:
        words = words[1:]
    heads = [entity.head.lower() for entity in (question.subject, question.reference) if entity]
    is_negated = bool(lexicons.ANSWER_NEGATIONS & {*words})
    if not {*heads} & {*words} or "absent" not in question.answer_options:
        return None
    if not question.claimed_direction:
        return "absent" if is_negated else "present"
    directions = _find_directions(words) & question.answer_options.keys()
    if not directions:
        return OPPOSITE_DIRECTIONS[question.claimed_direction] if "no" in words else None
    if len(directions) > 1 or not {*heads} <= {*words}:
        return None
    direction = directions.pop()
    is_converse = words.index(heads[0]) > words.index(heads[-1])  # the reference object is the answer's subject
    return OPPOSITE_DIRECTIONS[direction] if is_negated != is_converse else direction


def _split_words(text: str) -> list[str]:
    return [token.text for token in tag_tokens(text)]


def _find_directions(words: list[str]) -> set[str]:
    return {lexicons.DIRECTION_BY_WORD[word] for word in words if word in lexicons.DIRECTION_BY_WORD}
