"""The `claims` check: verifies what each sentence claims, and repairs descriptions."""

import re
from collections.abc import Sequence

from counterview.agents.checks import sentence_repair
from counterview.agents.checks.lookahead import probe_with_lookahead
from counterview.agents.checks.registry import CheckInputs, register_builtin_check
from counterview.agents.checks.text_edits import finish_at_verified_text
from counterview.agents.query_context import QueryContext
from counterview.core.answer import Check
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine
from counterview.grounding.claim_verification import ClaimVerifier
from counterview.nlp.mention_extraction import is_english
from counterview.nlp.morphology import singularize
from counterview.nlp.pos_tagger import tag_tokens

MAX_PARSED_CHARACTERS = 1000

# A list number, a heading, a lead-in or an initial is checked together with the text that follows it.
_SENTENCE_FRAGMENT = re.compile(r"(?:^[^\w\n]*\d*\W?|^#.*|:\W{0,3}|\*\*|\b[A-Z]\.)\Z", re.MULTILINE)


def _expects_free_text(context: QueryContext, draft: Draft) -> bool:
    """The parser reads only English, so a request in another language always counts."""
    parsed, question = context.parsed_question, context.query.question[:MAX_PARSED_CHARACTERS]
    return (parsed.expects_free_text or not is_english(question)) and not parsed.requests_short_answer


@register_builtin_check("claims", _expects_free_text)
def check_claims(inputs: CheckInputs, draft: Draft) -> ModelCoroutine[Draft]:
    """Probes each sentence and its phrases, and removes refuted objects and attributes from a description."""
    context = inputs.context
    grounder = yield from context.get_grounder()
    if not grounder.detects_visibility:
        return draft
    known = {_get_key(check): check.probability for check in draft.checks if check.kind != "sentence"}
    verifier = ClaimVerifier(grounder, context.images, known, list(draft.check_rounds))
    if context.parsed_question.kind == "description" and context.query.check_mode == "correct":
        draft = yield from _repair_sentence(inputs, verifier, draft)
    else:
        checks, draft = yield from _verify_sentence(inputs, verifier, draft)
        draft = _add_kept_checks(draft, checks)
    return _add_summary_note(draft.copy_with(check_rounds=tuple(verifier.rounds)))


def _verify_sentence(
    inputs: CheckInputs, verifier: ClaimVerifier, draft: Draft
) -> ModelCoroutine[tuple[list[Check], Draft]]:
    probes = verifier.verify_text(draft.text[: draft.unverified_end], draft.verified_end, always_probe_details=False)
    return (yield from probe_with_lookahead(inputs.decoder, draft, probes))


def _repair_sentence(inputs: CheckInputs, verifier: ClaimVerifier, draft: Draft) -> ModelCoroutine[Draft]:
    """Return the draft once a sentence has no refuted claim. Otherwise end the answer, unless it would be empty."""
    config, query = verifier.grounder.config, inputs.context.query
    question_words = {singularize(token.text) for token in tag_tokens(query.question[:MAX_PARSED_CHARACTERS])}
    first_attempt: Draft | None = None
    for attempt in range(config.max_repair_attempts):
        if not _has_complete_sentence(draft):
            draft = yield from inputs.decoder.generate_tokens(draft, _has_complete_sentence)
        checks, extended = yield from _verify_sentence(inputs, verifier, draft)
        refuted = [
            check
            for check in filter(verifier.can_remove, checks)
            if singularize(check.text.lower().split()[-1]) not in question_words
        ]
        if not refuted and not _is_repetition(draft, config.min_sentence_words):
            return _add_kept_checks(extended, checks)
        first_attempt = first_attempt or _add_kept_checks(draft, checks)
        draft = _add_retracted_checks(draft, refuted)
        retracted_word_count = sum(len(span.text.split()) for span in draft.retracted_spans)
        if draft.verified_end and retracted_word_count > config.max_retracted_words_per_token * query.max_new_tokens:
            break
        draft = _remove_claim(inputs, draft, refuted[0] if refuted else None, is_first_attempt=not attempt)
    return first_attempt if first_attempt and not draft.verified_end else finish_at_verified_text(draft, "stop")


def _remove_claim(inputs: CheckInputs, draft: Draft, check: Check | None, is_first_attempt: bool) -> Draft:
    """Use the strategy that loses least text. Without `check`, the whole sentence is generated again."""
    decoder, offset = inputs.decoder, draft.unverified_end
    if check and check.span:
        offset, end = check.span
        if check.kind == "attribute":
            repaired = sentence_repair.remove_attribute(decoder, draft, offset, end)
        else:
            repaired = sentence_repair.remove_conjunct(decoder, draft, offset)
        repaired = repaired or sentence_repair.truncate_sentence(
            inputs.context.method.grounding, decoder, draft, offset
        )
        if repaired or not draft.verified_end:  # a first sentence is never abandoned
            return repaired or draft.truncate_at(offset, suppress_token=True)
    new_line = sentence_repair.start_new_line(decoder, draft) if is_first_attempt else None
    return new_line or sentence_repair.restart_sentence(draft, offset)


def _has_complete_sentence(draft: Draft) -> bool:
    return bool(draft.unverified_text) and not _SENTENCE_FRAGMENT.search(draft.unverified_text)


def _is_repetition(draft: Draft, min_words: int) -> bool:
    """Whether a repaired answer repeats a sentence of a paragraph. The items of a list may be alike."""
    sentence = draft.unverified_text.strip()
    is_repeated = sentence[:1].isalpha() and sentence in draft.text[: draft.verified_end]
    return bool(draft.retracted_spans) and is_repeated and len(sentence.split()) > min_words


def _get_key(check: Check) -> tuple[str, str]:
    return check.kind, check.claim or check.text.lower()


def _add_retracted_checks(draft: Draft, refuted: Sequence[Check]) -> Draft:
    recorded = set(map(_get_key, draft.checks))
    new = {_get_key(check): check.model_copy(update={"span": None}) for check in refuted}
    return draft.copy_with(checks=(*draft.checks, *(check for key, check in new.items() if key not in recorded)))


def _add_kept_checks(draft: Draft, checks: Sequence[Check]) -> Draft:
    """They replace any earlier check of the same claim that has no span."""
    keys = set(map(_get_key, checks))
    return draft.copy_with(checks=(*(c for c in draft.checks if c.span or _get_key(c) not in keys), *checks))


def _add_summary_note(draft: Draft) -> Draft:
    count = len(set(map(_get_key, draft.checks)))
    failed = [check for check in draft.checks if not check.passed]
    failed_spans = {_get_key(c): c.span for c in [c for c in failed if c.kind != "sentence"] or failed}
    flagged_count = sum(map(bool, failed_spans.values()))
    removed_count = len(failed_spans) - flagged_count if draft.retracted_spans else 0
    outcomes = [f"{verb} {n}" for verb, n in (("removed", removed_count), ("flagged", flagged_count)) if n]
    note = " and ".join([f"checked {count} claim{'s' * (count != 1)}", *outcomes])
    return draft.add_note("claims", note) if count else draft
