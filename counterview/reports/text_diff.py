"""Word-level diff of the baseline answer and the final answer."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from rapidfuzz.distance import Indel

from counterview.core.answer import AnswerData

Span = tuple[int, int]

MIN_MATCH_WORDS = 3  # a shorter match between two differences is treated as coincidental
_WORD = re.compile(r"\w+|\S")


class TextSegment(NamedTuple):
    text: str
    is_changed: bool
    has_failed_check: bool


class AnswerDiff(NamedTuple):
    before: list[TextSegment]  # empty if the baseline is identical or unknown
    after: list[TextSegment]
    is_complete: bool  # whether the entire baseline answer is known


def build_answer_diff(answer: AnswerData) -> AnswerDiff:
    """Without `explain`, the baseline is known only through the first retracted sentence."""
    failed_spans = _get_failed_spans(answer)
    before, deleted, inserted = answer.before, [], []
    if before is None:
        starts = [0, *(step.end for step in answer.steps)]
        # A token that contains only the first bytes of a character marks that whole character.
        inserted = [(start, max(step.end, start + 1)) for start, step in zip(starts, answer.steps) if step.changed]
        if answer.struck and all(start >= answer.struck[0].start for start, _ in inserted):
            before = answer.text[: answer.struck[0].start] + answer.struck[0].text
            deleted = [(answer.struck[0].start, len(before))]
    elif before != answer.text:
        deleted, inserted = diff_words(before, answer.text, ignore_tail=answer.finish_reason == "length")
    if before and answer.kind == "description" and (refuted := _find_refuted_words(answer, before)):
        deleted, inserted = refuted, []  # after a repair the text diverges, so a diff would mark nearly all of it
    before_segments = _split_segments(before, deleted) if before and before != answer.text else []
    return AnswerDiff(before_segments, _split_segments(answer.text, inserted, failed_spans), answer.before is not None)


def _get_failed_spans(answer: AnswerData) -> list[Span]:
    """Return the narrowest spans: a sentence counts only if none of its phrases failed."""
    if answer.kind == "presence" or not any(step.candidates for step in answer.steps):
        return []  # a presence answer, or text that a check forced, mentions an absent object only to deny it
    spans = {check.span for check in answer.checks if check.span and not check.passed}
    return [(start, end) for start, end in spans if sum(start <= s and e <= end for s, e in spans) == 1]


def _find_refuted_words(answer: AnswerData, text: str) -> list[Span]:
    refuted = {(check.text, check.claim or check.text) for check in answer.checks if not (check.span or check.passed)}
    return [
        (match.start(), match.start() + len(words))
        for words, claim in refuted
        for match in re.finditer(rf"(?i)\b{re.escape(claim)}\b", text)
    ]


def diff_words(old_text: str, new_text: str, ignore_tail: bool = False) -> tuple[list[Span], list[Span]]:
    """Return the character spans deleted from `old_text` and those inserted in `new_text`.

    With `ignore_tail`, words that only one text has at its end do not count, as a token limit cut the other.
    """
    old_words, new_words = list(_WORD.finditer(old_text)), list(_WORD.finditer(new_text))
    edits = list(Indel.opcodes([word[0] for word in old_words], [word[0] for word in new_words]))
    if ignore_tail and edits[1:] and (edits[-2].tag, edits[-1].tag) in (("equal", "insert"), ("equal", "delete")):
        edits.pop()
    deleted, inserted = [], []

    def is_match(index: int) -> bool:
        edit, is_at_boundary = edits[index], index in (0, len(edits) - 1)
        return edit.tag == "equal" and (is_at_boundary or edit.src_end - edit.src_start >= MIN_MATCH_WORDS)

    for matches, indices in groupby(range(len(edits)), is_match):
        if matches:
            continue
        group = [edits[index] for index in indices]
        if words := old_words[group[0].src_start : group[-1].src_end]:
            deleted.append((words[0].start(), words[-1].end()))
        if words := new_words[group[0].dest_start : group[-1].dest_end]:
            inserted.append((words[0].start(), words[-1].end()))
    return deleted, inserted


def _split_segments(text: str, changed_spans: Iterable[Span], failed_spans: Iterable[Span] = ()) -> list[TextSegment]:
    changed, failed = ({index for span in spans for index in range(*span)} for spans in (changed_spans, failed_spans))
    groups = groupby(range(len(text)), lambda index: (index in changed, index in failed))
    return [TextSegment("".join(text[index] for index in indices), *flags) for flags, indices in groups]
