"""Reading and correcting the answer to a closed-ended question."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from counterview.agents.checks.registry import CheckPredicate
from counterview.agents.query_context import QueryContext
from counterview.core.answer import Check, Round
from counterview.core.messages import append_suffix
from counterview.decoders.decoder import FusionDecoder, generate_text
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine
from counterview.grounding.answer_reading import find_explicit_verdict, read_yes_or_no
from counterview.grounding.grounder import Grounder
from counterview.nlp.entity import Entity
from counterview.nlp.mention_extraction import is_english
from counterview.nlp.questions.answer_extraction import extract_explicit_label, extract_implied_label
from counterview.nlp.questions.types import OPPOSITE_DIRECTIONS, ParsedQuestion

MAX_CORRECTION_TOKENS = 96

_PLAIN_PROSE = re.compile(r"[A-Z][^{}<>\[\]`*#|]*[a-z][^{}<>\[\]`*#|]*")


def make_first_sentence_predicate(question_type: str) -> CheckPredicate:
    """Apply a check to the first sentence of the answer to that type of question, if there is exactly one image."""

    def applies(context: QueryContext, draft: Draft) -> bool:
        parsed = context.parsed_question
        return (
            not draft.verified_end
            and len(context.images) == 1
            and parsed.kind == question_type
            and bool(parsed.answer_options)
        )

    return applies


def read_label(context: QueryContext, grounder: Grounder, reply: str) -> ModelCoroutine[str | None]:
    """Return the key of `ParsedQuestion.answer_options` that a reply states, or None if it is unclear."""
    parsed = context.parsed_question
    if label := extract_explicit_label(parsed, reply):
        return label
    if not (labels := _get_yes_no_labels(parsed)):
        return None
    # Small models cannot tell that "right of the vase" denies "left of the vase", so directions are matched as words.
    if (
        parsed.claimed_direction
        and not find_explicit_verdict(reply)
        and (label := extract_implied_label(parsed, reply))
    ):
        return label
    if (
        parsed.subject
        and reply in (parsed.subject.statement, parsed.subject.negative_statement)
        and parsed.kind == "presence"
    ):
        return labels[reply == parsed.subject.statement]
    is_yes = yield from read_yes_or_no(grounder, context.query.question, reply)
    return extract_implied_label(parsed, reply) if is_yes is None else labels[is_yes]


def correct_label(
    context: QueryContext, grounder: Grounder, decoder: FusionDecoder, draft: Draft, label: str
) -> ModelCoroutine[Draft | None]:
    """Replace the answer with one that states `label`."""
    parsed = context.parsed_question

    def states_label(reply: str) -> ModelCoroutine[bool]:
        return (yield from read_label(context, grounder, reply)) == label

    opening = ""
    if (verdict := find_explicit_verdict(draft.text)) and (labels := _get_yes_no_labels(parsed)):
        word = "yes" if label == labels[True] else "no"
        opening = draft.text[: verdict.start] + (word.title() if draft.text[verdict.start].isupper() else word)
    fact = parsed.answer_options[label].sentence
    return (
        yield from replace_answer(context, decoder, draft, parsed.render_answer(label), fact, states_label, opening)
    )


def replace_answer(
    context: QueryContext,
    decoder: FusionDecoder,
    draft: Draft,
    template: str,
    fact: str,
    states_fact: Callable[[str], ModelCoroutine[bool]],
    opening: str = "",
) -> ModelCoroutine[Draft | None]:
    """Replace the answer with a correction. Return None in flag mode, or if none fits the answer's format.

    A system prompt may request a format or a language, so the model is then told `fact` and words the correction
    itself, starting from `opening`. If `states_fact` rejects the result, `template` replaces only an answer in plain
    English.
    """
    text, query = template, context.query
    if query.check_mode == "flag":
        return None
    if query.system:
        instruction = f"\nA careful look at the image shows this, so say it in your reply: {fact}"
        content = append_suffix(query.content, instruction)
        prompt = replace(context.build_prompt(content=content), assistant_prefix=opening)
        max_tokens = min(query.max_new_tokens, MAX_CORRECTION_TOKENS)
        continuation = yield from generate_text(context.backend, prompt, max_tokens, query.stop)
        text = opening + (" " if opening and continuation[:1].isalnum() else "") + continuation
        if not (text and (yield from states_fact(text))):
            if not (_PLAIN_PROSE.fullmatch(draft.unverified_text) and is_english(draft.unverified_text)):
                return None
            text = template
    return decoder.append_final_text(draft.truncate_at(0), text)


def record_probes(
    draft: Draft, pass_threshold: float, probabilities: Mapping[Entity, float], rounds: Iterable[Round]
) -> Draft:
    """Add the rounds, and a check for each entity that has none yet."""
    recorded, checks = {check.text for check in draft.checks}, []
    for entity, probability in probabilities.items():
        start = draft.text.find(entity.name)
        span = (start, start + len(entity.name)) if start >= 0 else None
        if entity.name not in recorded:
            checks.append(
                Check(text=entity.name, span=span, probability=probability, passed=probability >= pass_threshold)
            )
    return draft.copy_with(checks=(*draft.checks, *checks), check_rounds=(*draft.check_rounds, *rounds))


def record_relation(draft: Draft, pass_threshold: float, probability: float) -> Draft:
    """Add a check of the answer's first sentence, whose probability is also the answer's confidence."""
    text, passed = draft.text[: draft.unverified_end], probability >= pass_threshold
    check = Check(text=text, span=(0, len(text)), probability=probability, passed=passed, kind="relation")
    return draft.copy_with(checks=(*draft.checks, check), confidence=probability)


def _get_yes_no_labels(parsed: ParsedQuestion) -> dict[bool, str] | None:
    if direction := parsed.claimed_direction:
        return {True: direction, False: OPPOSITE_DIRECTIONS[direction]}
    return {True: "present", False: "absent"} if parsed.kind == "presence" else None
