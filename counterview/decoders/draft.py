"""The generation state. It is immutable plain data, so a checkpointer can store it and a rollback is a slice."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from counterview.core.answer import Check, RetractedSpan, Round, Step
from counterview.decoders.detokenizer import find_last_sentence_end

_FIELDS_RENAMED_IN_FORMAT_2 = {
    "passed": "verified_end",
    "bans": "suppressed_tokens",
    "ran": "executed_rounds",
    "first": "original",
    "before": "baseline_text",
    "struck": "retracted_spans",
    "rounds": "check_rounds",
}


class ShortAnswer(BaseModel):
    """The model's greedy reply when it is asked for a single word or phrase."""

    text: str
    logprob: float


class Draft(BaseModel):
    """An answer in progress. Format 1, which release 0.3 wrote, has no `format` field."""

    model_config = ConfigDict(frozen=True)

    format: Literal[2] = 2
    steps: tuple[Step, ...] = ()
    text: str = ""  # the part that no later token can change
    finish_reason: Literal["stop", "length"] | None = None
    prompt_tokens: int = 0
    executed_rounds: tuple[str, ...] = ()
    suppressed_tokens: tuple[tuple[int, int], ...] = ()  # (position, token id)
    verified_end: int = 0  # text up to this offset has passed every check. It is streamed, and never retracted
    rewritten_end: int = 0  # the end of a sentence that a check rewrote, which no whitespace follows yet
    original: "Draft | None" = None  # the state before the first rollback
    short_answer: ShortAnswer | None = None
    skips_builtin_rounds: bool = False  # because the short answer leaves no doubt
    baseline_text: str | None = None  # with `explain`, once final: the answer without the method

    # The checks' results.
    checks: tuple[Check, ...] = ()
    retracted_spans: tuple[RetractedSpan, ...] = ()
    check_rounds: tuple[Round, ...] = ()
    notes: dict[str, str] = {}  # per check, its clause of the explanation, in the past tense
    confidence: float | None = None
    field_confidence: dict[str, float] = {}

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "format" in data:
            return data
        return {_FIELDS_RENAMED_IN_FORMAT_2.get(key, key): value for key, value in data.items()}

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(step.token_id for step in self.steps)

    @property
    def model_logprob(self) -> float:
        """The log-probability of the generated tokens under round 0."""
        return sum(step.model_logprob or 0.0 for step in self.steps)

    @property
    def unverified_end(self) -> int:
        """The end of the text that awaits checking: the last complete sentence, or the finished answer."""
        if self.finish_reason:
            return len(self.text)
        return max(self.rewritten_end, find_last_sentence_end(self.text, self.verified_end))

    @property
    def unverified_text(self) -> str:
        return self.text[self.verified_end : self.unverified_end]

    @property
    def is_final(self) -> bool:
        return self.finish_reason is not None and self.verified_end == len(self.text)

    def copy_with(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def add_note(self, check_name: str, note: str) -> Self:
        return self.copy_with(notes=self.notes | {check_name: note})

    def truncate_at(self, offset: int, suppress_token: bool = False) -> Self:
        """Roll back the token that holds the character at `offset`, and all later ones. Verified text always stays.

        With `suppress_token`, that token cannot be generated again at its position.
        """
        ends = [0, *(step.end for step in self.steps)]
        kept_count = sum(end <= offset for end in ends[1:])
        while kept_count < len(self.steps) and ends[kept_count] < self.verified_end:
            kept_count += 1
        while kept_count and "\ufffd" in self.steps[kept_count - 1].token and ends[kept_count - 1] == ends[kept_count]:
            kept_count -= 1  # the first bytes of that character
        text = self.text[: ends[kept_count]].rstrip()
        suppressed = [entry for entry in self.suppressed_tokens if entry[0] <= kept_count]
        if suppress_token and kept_count < len(self.steps):
            suppressed.append((kept_count, self.steps[kept_count].token_id))
        retracted = [RetractedSpan(start=min(span.start, len(text)), text=span.text) for span in self.retracted_spans]
        if (removed := self.text[len(text) : self.unverified_end]).strip():
            retracted.append(RetractedSpan(start=len(text), text=removed))
        return self.copy_with(
            steps=self.steps[:kept_count],
            text=text,
            finish_reason=None,
            rewritten_end=0,
            original=self.original or self.copy_with(check_rounds=()),
            suppressed_tokens=tuple(suppressed),
            retracted_spans=tuple(retracted),
        )
