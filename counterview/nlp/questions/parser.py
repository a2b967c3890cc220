"""Parses an English question. It favors precision over recall, since a misparse can overrule a correct answer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from counterview.core.messages import get_text
from counterview.core.query import Turn
from counterview.nlp.entity import Entity
from counterview.nlp.pos_tagger import tag_tokens
from counterview.nlp.questions import intent
from counterview.nlp.questions.answer_templates import render_existence_answers, render_spatial_answers
from counterview.nlp.questions.existence_grammar import parse_count_question, parse_existence_question
from counterview.nlp.questions.segmentation import SegmentedPrompt, segment_prompt
from counterview.nlp.questions.spatial_grammar import SpatialQuestion, parse_spatial_question
from counterview.nlp.questions.token_stream import TokenStream
from counterview.nlp.questions.types import ParsedQuestion

MAX_QUESTION_CHARACTERS = 1000
MAX_HISTORY_TURNS = 6  # searched for a pronoun's antecedent


def parse_question(question: str, history: Sequence[Turn] = ()) -> ParsedQuestion:
    """Classify a question, and extract its entities and allowed answers.

    Args:
        question: The prompt text, including any suffix, which may request an answer format.
        history: The earlier turns. A pronoun resolves to the entity in the last user turn, if that has exactly one.

    Returns:
        The parse. Its `kind` is "other" if `question` is not English, is not recognized, or has over 1,000 characters.
    """
    antecedent = None
    for turn in history[-MAX_HISTORY_TURNS:]:
        if turn.role == "user":
            antecedent = _get_sole_entity(_parse_turn(get_text(turn.content), antecedent))
    return _parse_turn(question, antecedent)


def _get_sole_entity(parsed: ParsedQuestion) -> Entity | None:
    entities = {entity.head: entity for entity in (*parsed.presuppositions, parsed.reference, parsed.subject) if entity}
    return next(iter(entities.values())) if len(entities) == 1 else None


def _parse_turn(text: str, antecedent: Entity | None) -> ParsedQuestion:
    return _parse_prompt(text, antecedent) if len(text) <= MAX_QUESTION_CHARACTERS else ParsedQuestion()


@lru_cache(1024)
def _parse_prompt(text: str, antecedent: Entity | None) -> ParsedQuestion:
    tokens = tag_tokens(text)
    if not intent.is_english(tokens) or intent.requests_unrelated_task(tokens):
        return ParsedQuestion()
    if intent.refers_to_specific_images(tokens):
        return ParsedQuestion(refers_to_specific_images=True)

    prompt = segment_prompt(text, antecedent)
    all_sentences = [*prompt.questions, *prompt.statements]
    sentences = [sentence for sentence in prompt.questions or prompt.statements if not sentence.is_exhausted]
    descriptions = [
        sentence for sentence in all_sentences if not sentence.is_exhausted and intent.requests_description(sentence)
    ]
    if len(sentences) == 1 and not descriptions and (parsed := _parse_closed_ended(sentences[0], prompt)):
        streams = (sentences[0], *prompt.options)
        parsed_offsets = {token.start for stream in streams for token in stream.tokens[stream.index :]}
        if intent.changes_question_semantics([token for token in tokens if token.start not in parsed_offsets]):
            return ParsedQuestion()
        return replace(
            parsed, requests_short_answer=prompt.requests_short_answer, span=_get_sentence_span(sentences[0])
        )
    if not sentences or prompt.option_letters:
        return ParsedQuestion()

    # In a prompt of several sentences, one of them may introduce the entities that another refers to.
    presuppositions = intent.extract_presuppositions(sentences[0]) if len(all_sentences) == 1 else ()
    has_unique_referent = bool(presuppositions) and intent.may_be_general_knowledge(sentences[0])
    parsed = ParsedQuestion(
        presuppositions=presuppositions,
        may_be_general_knowledge=has_unique_referent and not intent.asks_to_read_text(sentences[0]),
        requests_short_answer=prompt.requests_short_answer,
    )
    if descriptions and all(stream in descriptions or intent.is_about_image(stream) for stream in prompt.questions):
        return replace(parsed, kind="description")
    if prompt.questions and all(map(intent.is_about_image, sentences)):
        return replace(parsed, kind="question")
    return parsed


def _parse_closed_ended(sentence: TokenStream, prompt: SegmentedPrompt) -> ParsedQuestion | None:
    if entity := parse_count_question(sentence):
        return None if prompt.options else ParsedQuestion("count", entity)
    is_statement = not prompt.questions
    if is_statement and not prompt.boolean_words and not prompt.options:
        return None
    if spatial := parse_spatial_question(sentence, prompt.options):
        if not spatial.locatives and intent.has_proper_name(sentence):  # "Where is Paris?"
            return None
        parsed = _build_position_question(spatial, prompt)
    elif entity := parse_existence_question(sentence):
        parsed = ParsedQuestion("presence", entity, answer_options=render_existence_answers(entity, prompt))
    else:
        return None
    return replace(parsed, is_statement=is_statement) if parsed.answer_options else None


def _build_position_question(spatial: SpatialQuestion, prompt: SegmentedPrompt) -> ParsedQuestion:
    is_yes_no = len(spatial.locatives) == 1 and not spatial.is_comparative
    definite = tuple(entity for entity in (spatial.subject, spatial.reference) if entity and entity.is_definite)
    return ParsedQuestion(
        "position",
        spatial.subject,
        spatial.reference,
        claimed_direction=spatial.locatives[0].direction if is_yes_no else None,
        answer_options=render_spatial_answers(spatial, prompt),
        is_comparative=spatial.is_comparative,
        is_open_ended=not spatial.locatives,
        presuppositions=() if is_yes_no or prompt.option_letters else definite,
    )


def _get_sentence_span(sentence: TokenStream) -> tuple[int, int]:
    """Return the character span, including the final punctuation mark."""
    text, end = sentence.text, sentence.tokens[-1].end
    while end < len(text) and text[end] not in ".!?:\n":
        end += 1
    return sentence.tokens[0].start, end + text.startswith((".", "!", "?"), end)
