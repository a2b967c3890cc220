"""Strategies that remove a false claim from a draft's unverified sentence."""

import re
from itertools import pairwise

from counterview.agents.checks.text_edits import rewrite_unverified_text
from counterview.core.grounding_config import GroundingConfig
from counterview.decoders.decoder import FusionDecoder
from counterview.decoders.draft import Draft
from counterview.nlp import coordination
from counterview.nlp.morphology import get_indefinite_article
from counterview.nlp.pos_tagger import tag_tokens

_LIST_MARKER = re.compile(r"[\W\d]*")


def remove_conjunct(decoder: FusionDecoder, draft: Draft, offset: int) -> Draft | None:
    """Remove the list item that holds the character at `offset`."""
    sentence = coordination.remove_conjunct(draft.unverified_text, offset - draft.verified_end)
    return rewrite_unverified_text(decoder, draft, sentence) if sentence else None


def truncate_sentence(config: GroundingConfig, decoder: FusionDecoder, draft: Draft, offset: int) -> Draft | None:
    """End the sentence at the last step before `offset` at which a period was a close candidate."""
    start = max(draft.verified_end, draft.text.rfind("\n", 0, offset))
    for previous, step in reversed(list(pairwise(draft.steps))):
        if previous.end <= start:
            break
        period_logits = [candidate.logit for candidate in step.candidates if candidate.token == "."]
        is_close = period_logits and period_logits[0] >= step.candidates[0].logit - config.max_period_logit_gap
        is_boundary = is_close and previous.end <= offset and not step.token[:1].isalnum()
        if is_boundary and _is_complete_clause(draft.text[start : previous.end], config.min_sentence_words):
            return rewrite_unverified_text(decoder, draft, draft.text[draft.verified_end : previous.end] + ".")
    return None


def remove_attribute(decoder: FusionDecoder, draft: Draft, start: int, end: int) -> Draft | None:
    """Remove the adjectives before a noun, and correct its article. Return None if no noun follows them."""
    before, after = draft.text[draft.verified_end : start], draft.text[end : draft.unverified_end]
    if not re.match(r" \w", after):
        return None
    after = after[1:2].upper() + after[2:] if draft.text[start].isupper() else after[1:]
    article = get_indefinite_article(after)
    before = re.sub(r"\b([Aa])n? \Z", lambda match: f"{match[1]}{article[1:]} ", before)
    return rewrite_unverified_text(decoder, draft, before + after)


def start_new_line(decoder: FusionDecoder, draft: Draft) -> Draft | None:
    """Replace the sentence with a line break, if the answer already has several lines."""
    is_midline = "\n" in draft.text[: draft.verified_end] and draft.text[draft.verified_end] == " "
    return rewrite_unverified_text(decoder, draft, "\n") if is_midline else None


def restart_sentence(draft: Draft, offset: int) -> Draft:
    """Roll back to the sentence's start, and suppress its first token."""
    return draft.truncate_at(_find_sentence_start(draft, offset), suppress_token=True)


def _find_sentence_start(draft: Draft, offset: int) -> int:
    """Return the start of the sentence that holds `offset`, after any bullet or number."""
    marker = _LIST_MARKER.match(draft.text, max(draft.verified_end, draft.text.rfind("\n", 0, offset)), offset)
    return marker.end() if marker else offset


def _is_complete_clause(text: str, min_words: int) -> bool:
    tags = [token.tag for token in tag_tokens(text) if token.text[0].isalnum()]
    has_finite_verb = bool({"VBZ", "VBP", "VBD"} & {*tags})
    return len(tags) >= min_words and has_finite_verb and tags[-1] not in ("IN", "DT", "CC", "VBZ")
