"""Edits to a draft's unverified text. The model's own tokens are kept up to the first difference."""

from typing import Literal

from counterview.core.answer import Check
from counterview.decoders.decoder import FusionDecoder
from counterview.decoders.draft import Draft


def rewrite_unverified_text(decoder: FusionDecoder, draft: Draft, text: str) -> Draft:
    """Replace the unverified text, and drop all that follows it. Decoding continues after the new text."""
    new_text = draft.text[: draft.verified_end] + text
    differences = (index for index, (new, old) in enumerate(zip(new_text, draft.text)) if new != old)
    offset = next(differences, min(len(new_text), len(draft.text)) - 1)
    while offset > draft.verified_end and new_text[offset].isalnum():
        offset -= 1
    truncated = draft.truncate_at(offset)
    return decoder.append_forced_text(truncated, new_text[truncated.steps[-1].end if truncated.steps else 0 :])


def replace_span(decoder: FusionDecoder, draft: Draft, start: int, end: int, replacement: str) -> Draft:
    """Replace part of the unverified text, and keep the rest of it. Later checks' spans are shifted."""
    text = draft.text[draft.verified_end : start] + replacement + draft.text[end : draft.unverified_end]
    edited = rewrite_unverified_text(decoder, draft, text if draft.verified_end else text.lstrip())
    shift = len(edited.text) - draft.unverified_end

    def shift_span(check: Check) -> Check:
        if check.span is None or check.span[1] <= start:
            return check
        is_intact = check.span[0] >= end and not edited.finish_reason
        return check.model_copy(update={"span": (check.span[0] + shift, check.span[1] + shift) if is_intact else None})

    return edited.copy_with(
        checks=tuple(map(shift_span, draft.checks)),
        rewritten_end=len(edited.text),
        finish_reason=edited.finish_reason or draft.finish_reason,
    )


def finish_at_verified_text(draft: Draft, finish_reason: Literal["stop", "length"]) -> Draft:
    truncated = draft.truncate_at(draft.verified_end)
    return truncated.copy_with(text=draft.text[: draft.verified_end], finish_reason=finish_reason)
