"""Parses a chat completion into one next-token distribution per generated token.

A token is a string of whole characters, because a reply can be continued only from text.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Annotated

from pydantic import AliasChoices, BaseModel, Field

STOP_TOKEN = ""
TOP_LOGPROB_COUNT = 20
MIN_LOGPROB = -100.0  # servers write -9999 or the lowest float for a probability of zero
MIN_RESIDUAL_PROBABILITY = 1e-6  # below this, one minus a sum of probabilities is rounding error
TIE_MARGIN = 1e-4  # keeps the server's choice the most probable, as 16-bit logits often tie
REPLACEMENT_CHARACTER = "\ufffd"
STOP_TOKEN_SPELLINGS = frozenset(
    {"</s>", "<eos>", "<end_of_turn>", "<turn|>", "<end_of_utterance>"}
    | {f"<|{name}|>" for name in ("im_end", "endoftext", "end", "eot_id", "end_of_text", "eot")}
)


class TokenLogprob(BaseModel):
    token: str
    logprob: float = Field(allow_inf_nan=False)
    byte_values: list[Annotated[int, Field(ge=0, le=255)]] | None = Field(default=None, alias="bytes")
    top_logprobs: list["TokenLogprob"] | None = None
    id: int | None = None  # only llama.cpp reports it
    logit: float | None = Field(default=None, allow_inf_nan=False)  # only our own server reports it

    @property
    def data(self) -> bytes:
        return self.token.encode() if self.byte_values is None else bytes(self.byte_values)

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")

    @property
    def is_stop_token(self) -> bool:
        """llama.cpp gives a stop token no text. Elsewhere, a token without text may be part of a character."""
        return self.text in STOP_TOKEN_SPELLINGS or (not self.data and self.id is not None)


class ChoiceLogprobs(BaseModel):
    content: list[TokenLogprob] | None = None


class Message(BaseModel):
    content: str | None = None
    reasoning: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))


class Choice(BaseModel):
    message: Message
    logprobs: ChoiceLogprobs | None = None
    finish_reason: str | None = None

    @property
    def entries(self) -> list[TokenLogprob]:
        return (self.logprobs and self.logprobs.content) or []


class Usage(BaseModel):
    prompt_tokens: int = 0


class ChatCompletion(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    usage: Usage | None = None


@dataclass(frozen=True)
class Distribution:
    """What the server reports of one position.

    Attributes:
        token: The token that it generated, which is the most probable in `logprobs`.
        logprobs: By token, those that it listed.
        bound: An upper bound on the log-probability of any other token.
        is_reported: False for a stop token whose position the server omits. It then counts as certain.
        normalizer: The raw logits minus the log-probabilities, if the server reports it.
    """

    token: str
    logprobs: dict[str, float]
    bound: float
    is_reported: bool = True
    normalizer: float | None = None

    def drop_alternatives(self) -> "Distribution":
        return replace(self, logprobs={self.token: self.logprobs[self.token]})


def parse_distributions(choice: Choice) -> list[Distribution]:
    """Return the distributions of a greedy reply. If it ended, the last one's token is `STOP_TOKEN`."""
    entries, content = choice.entries, choice.message.content or ""
    stop_distributions = []
    if entries and _is_stop_entry(entries[-1], content, choice.finish_reason):
        *entries, stop_entry = entries
        stop_distributions = [_build_distribution(STOP_TOKEN, [stop_entry])]
    elif choice.finish_reason == "stop":
        stop_distributions = [Distribution(STOP_TOKEN, {STOP_TOKEN: 0.0}, math.log(0.5), is_reported=False)]
    groups = list(_group_by_character(entries))
    texts = [b"".join(entry.data for entry in group).decode(errors="replace") for group in groups]
    if any(REPLACEMENT_CHARACTER in text for text in texts):
        texts = _recover_characters(texts, content)
    if groups and not stop_distributions and texts[-1].endswith(REPLACEMENT_CHARACTER):
        texts[-1] = texts[-1].rstrip(REPLACEMENT_CHARACTER).rstrip()  # the token limit cut a character
    return [_build_distribution(text, group) for text, group in zip(texts, groups) if text] + stop_distributions


def _is_stop_entry(entry: TokenLogprob, content: str, finish_reason: str | None) -> bool:
    """A stop token of any other spelling is recognized by its absence from the content."""
    text = entry.text.strip()
    is_missing = REPLACEMENT_CHARACTER not in text and not content.rstrip().endswith(text)
    return entry.is_stop_token or (finish_reason == "stop" and (is_missing or not entry.data))


def _group_by_character(entries: Sequence[TokenLogprob]) -> Iterator[list[TokenLogprob]]:
    """Join the tokens that hold the bytes of one character. vLLM gives all but the last of them no bytes."""
    group: list[TokenLogprob] = []
    for entry in entries:
        group.append(entry)
        text = b"".join(member.data for member in group).decode(errors="replace")
        if text and not text.endswith(REPLACEMENT_CHARACTER):
            yield group
            group = []
    if group:
        yield group


def _recover_characters(texts: list[str], content: str) -> list[str]:
    """SGLang reports part of a character as U+FFFD, so the text is aligned with the reply's content."""

    def build_pattern(text: str) -> str:
        runs = groupby(text, REPLACEMENT_CHARACTER.__eq__)
        return "".join(r"[^\x00-\x7f]*?" if is_lost else re.escape("".join(run)) for is_lost, run in runs)

    match = re.search("".join(f"({build_pattern(text)})" for text in texts) + r"\Z", content)
    return list(match.groups()) if match else texts


def _build_distribution(token: str, group: Sequence[TokenLogprob]) -> Distribution:
    """A joined token takes the distribution of its first part."""
    first = group[0]
    alternatives = sorted(first.top_logprobs or [], key=lambda entry: -entry.logprob)
    logprobs = {token: max(first.logprob, MIN_LOGPROB)}
    for entry in alternatives:
        text = STOP_TOKEN if entry.is_stop_token else entry.text
        # An alternative above the generated token was excluded by a grammar.
        is_allowed = MIN_LOGPROB < entry.logprob <= first.logprob and entry.data != first.data
        if is_allowed and (entry.data or entry.is_stop_token) and REPLACEMENT_CHARACTER not in text:
            logprobs.setdefault(text, min(entry.logprob, first.logprob - TIE_MARGIN))
    residual = max(1 - sum(math.exp(entry.logprob) for entry in alternatives), MIN_RESIDUAL_PROBABILITY)
    bound = min([first.logprob, math.log(residual), *(entry.logprob for entry in alternatives)])
    normalizer = None if first.logit is None else first.logit - first.logprob
    return Distribution(token, logprobs, max(bound, MIN_LOGPROB), normalizer=normalizer)
