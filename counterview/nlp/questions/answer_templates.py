"""Renders each answer that a closed-ended question allows, keyed by label."""

from collections.abc import Sequence
from itertools import repeat

from counterview.nlp import lexicons
from counterview.nlp.entity import Entity
from counterview.nlp.questions.locative_grammar import LocativePhrase
from counterview.nlp.questions.segmentation import SegmentedPrompt
from counterview.nlp.questions.spatial_grammar import SpatialQuestion
from counterview.nlp.questions.types import OPPOSITE_DIRECTIONS, AnswerOption

_ABSOLUTE_PHRASES = {"left": "on the left", "right": "on the right", "upper": "at the top", "lower": "at the bottom"}
_RELATIVE_PHRASES = {
    "left": "to the left of",
    "right": "to the right of",
    "upper": "above",
    "lower": "below",
    "on": "on",
}
_COMPARATIVE_PHRASES = {"left": "further left", "right": "further right", "upper": "higher", "lower": "lower"}


def render_existence_answers(entity: Entity, prompt: SegmentedPrompt) -> dict[str, AnswerOption]:
    answers = {"present": (True, entity.statement), "absent": (False, entity.negative_statement)}
    return _render_boolean_answers(answers, prompt)


def render_spatial_answers(question: SpatialQuestion, prompt: SegmentedPrompt) -> dict[str, AnswerOption]:
    subject, reference, locatives = question.subject, question.reference, question.locatives
    if question.is_comparative and reference:
        direction = locatives[0].direction
        answers = {
            label: (entity.name, _render_predication(entity, _COMPARATIVE_PHRASES[direction]))
            for label, entity in ((direction, subject), (OPPOSITE_DIRECTIONS[direction], reference))
        }
        return _render_choices(answers, prompt.option_letters)
    if len(locatives) == 1:
        return _render_boolean_answers(_render_spatial_claims(subject, reference, locatives[0]), prompt)
    if not locatives:  # an open question allows every direction
        phrases = _RELATIVE_PHRASES if reference else _ABSOLUTE_PHRASES
        locatives = tuple(LocativePhrase(label, phrases[label].removesuffix(" of").split()[-1]) for label in phrases)
    answers = {
        locative.direction: (locative.word, _render_predication(subject, _render_locative(locative, reference)))
        for locative in locatives
    }
    return _render_choices(answers, prompt.option_letters)


def _render_spatial_claims(
    subject: Entity, reference: Entity | None, locative: LocativePhrase
) -> dict[str, tuple[bool, str]]:
    phrase = _render_locative(locative, reference)
    if subject.is_definite:
        affirmation = _render_predication(subject, phrase)
        denial = _render_predication(subject, f"not {phrase}")
    else:
        affirmation = f"There {subject.copula} {subject.indefinite_phrase} {phrase}."
        denial = f"There {subject.copula} no {subject.name} {phrase}."
    return {
        locative.direction: (True, affirmation),
        OPPOSITE_DIRECTIONS[locative.direction]: (False, denial),
        "absent": (False, subject.negative_statement),
    }


def _render_predication(subject: Entity, predicate: str) -> str:
    return f"The {subject.name} {subject.copula} {predicate}."


def _render_locative(locative: LocativePhrase, reference: Entity | None) -> str:
    if not reference:
        return f"{_ABSOLUTE_PHRASES[locative.direction]} of the image"
    keeps_word = locative.word in ("under", "beneath", "underneath")
    preposition = locative.word if keeps_word else _RELATIVE_PHRASES[locative.direction]
    noun_phrase = f"the {reference.name}" if reference.is_definite else reference.indefinite_phrase
    return f"{preposition} {noun_phrase}"


def _render_boolean_answers(answers: dict[str, tuple[bool, str]], prompt: SegmentedPrompt) -> dict[str, AnswerOption]:
    """Render (truth value, statement) pairs. Return {} if the prompt has options other than yes and no."""
    words = dict(zip((True, False), prompt.boolean_words or ("Yes", "No")))
    letters: dict[bool, str] = {}
    if prompt.options:
        option_texts = [" ".join(option.remaining_words) for option in prompt.options]
        if [lexicons.BOOLEAN_BY_WORD.get(text) for text in option_texts] not in ([True, False], [False, True]):
            return {}
        words = {lexicons.BOOLEAN_BY_WORD[text]: text.title() for text in option_texts}
        letters = dict(zip(words, prompt.option_letters))
    return {
        label: _render_option(words[value], f"{words[value]}, {text[0].lower()}{text[1:]}", letters.get(value, ""))
        for label, (value, text) in answers.items()
    }


def _render_choices(answers: dict[str, tuple[str, str]], letters: Sequence[str]) -> dict[str, AnswerOption]:
    """Render (word, sentence) pairs."""
    return {label: _render_option(*answers[label], letter) for label, letter in zip(answers, letters or repeat(""))}


def _render_option(word: str, sentence: str, letter: str) -> AnswerOption:
    if letter:
        return AnswerOption(letter, f"{letter}. {sentence}")
    return AnswerOption(word[0].upper() + word[1:], sentence)
