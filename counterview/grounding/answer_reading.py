"""Reads whether a free-form reply means yes or no, from the model's own probabilities."""

import re
from typing import NamedTuple

from counterview.engine.coroutines import ModelCoroutine
from counterview.grounding.grounder import Grounder

MAX_READ_CHARACTERS = 400

_EXPLICIT_VERDICT = re.compile(r"(?i)(?:^|(?<=[^\w\s])\s*|\bis\s+)(yes|no)(?=\s*(?:[^\w\s'’-]|$))")


class ExplicitVerdict(NamedTuple):
    is_yes: bool
    start: int


def find_explicit_verdict(reply: str) -> ExplicitVerdict | None:
    """Find a "yes" or "no" that punctuation sets apart, as in `Well, **yes**,` or `{"answer": "no"}`."""
    match = _EXPLICIT_VERDICT.search(reply[:MAX_READ_CHARACTERS])
    return ExplicitVerdict(match[1].lower() == "yes", match.start(1)) if match else None


def read_yes_or_no(grounder: Grounder, question: str, reply: str) -> ModelCoroutine[bool | None]:
    """Return the reply's meaning, or None if it is unclear."""
    if verdict := find_explicit_verdict(reply):
        return verdict.is_yes
    question, reply = (" ".join(text.split())[:MAX_READ_CHARACTERS] for text in (question, reply))
    margin = yield from grounder.prober.compute_reading_margin(question, reply)
    return margin > 0 if abs(margin) >= grounder.config.min_reading_margin else None
