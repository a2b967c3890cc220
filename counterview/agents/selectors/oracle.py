"""A stronger LLM as the selector. It is sent the question, and never the image."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from counterview.agents.llm_client import LLMClient
from counterview.agents.selectors.base import Request
from counterview.agents.selectors.sas_prompt import append_question, build_instructions, shorten_question
from counterview.core.answer import Selection

MAX_CONCURRENT_REQUESTS = 4


class OracleSelector:
    """Sends the Self-Aug paper's selection prompt to another LLM.

    Args:
        model: A LangChain chat model, or `provider:model`.
        **options: For `provider:model`, that provider's keyword arguments, such as `base_url` and `api_key`.

    Raises:
        CounterviewError: If the provider is unknown or its package is missing.
    """

    question_only = True

    def __init__(self, model: Any, **options: Any) -> None:
        self._client = LLMClient(model, **options)
        self.name = f"oracle:{self._client.name}"

    def select_many(self, requests: Sequence[Request]) -> list[Selection]:
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            return list(pool.map(self.select, requests))

    def rate(self, question: str, selection: Selection) -> float:
        """Return the oracle's rating of another selector's reason, from 0 to 10."""
        format_instruction = (
            "Reply with one line: 'Rating:' and a number from 0 (nonsense) to 10 (correct and to the point)."
        )
        prompt = (
            "A model had to pick the image edit that would best spoil the answer to a question, and say why.\n\n"
            f"Question: {shorten_question(question)}\nIts reason: {shorten_question(selection.reason)}\n"
            f"Its edit: {selection.augmentation}\n\n"
            f"How well does the reason fit the question and justify the edit? {format_instruction}"
        )
        return self._client.request_parsed(prompt, lambda reply: parse_rating(reply, 10), format_instruction)

    def select(self, request: Request) -> Selection:
        reminder = f"End with the line 'Choice:' and exactly one of: {', '.join(request.names)}."
        prompt = append_question(build_instructions(request.options), request.question)
        return self._client.request_parsed(prompt, lambda reply: parse_selection(reply, request.names), reminder)


def parse_selection(reply: str, names: Sequence[str]) -> Selection | None:
    """Parse the single name after the last `Choice:`, or a bare name. Case, markup and spelling may vary."""
    reply = re.sub(r"<think>.*?</think>|[*`#]", "", reply, flags=re.DOTALL)
    starts = (
        "^ *" if re.search(r"(?im)^ *choice *[:：]", reply) else r"\b"
    )  # a label that starts a line takes precedence
    *before, last = re.split(rf"(?im){starts}choice\b[\"'_ ]*[:：]", reply)
    line = last.strip().partition("\n")[0] if before else last
    line_words, clause_words = (
        _normalize_words(line),
        _normalize_words(re.split(r"\s[-–—(]", line)[0] if before else line),
    )
    matches = [name for name in names if _normalize_words(name) in (line_words, clause_words)]
    if before and not matches and not re.search(r" (not|no|neither|nor) ", line_words):
        matches = [name for name in names if _normalize_words(name) in line_words]
        matches = [
            name
            for name in matches
            if not any(name != other and _normalize_words(name) in _normalize_words(other) for other in matches)
        ]
    if len(matches) != 1:
        return None
    label = r"(?i)\breason(?:ing)?\b[\"'_ ]*[:：]"
    reason = re.split(label, last if re.search(label, last) else before[-1] if before else "")[-1]
    return Selection(augmentation=matches[0], reason=" ".join(reason.split()).strip('", '), is_generated=True)


def parse_rating(reply: str, max_rating: float) -> float | None:
    """Parse the number after the last `Rating:`, or a bare number. Return None unless it is 0 to `max_rating`."""
    reply = re.sub(r"[*`\[\]]", "", reply).strip()
    number = r"(\d+(?:\.\d+)?)"
    matches = re.findall(rf"(?i)\b(?:rating|score)\s*[:：]\s*{number}", reply) or re.findall(rf"\A{number}\.?\Z", reply)
    return float(matches[-1]) if matches and float(matches[-1]) <= max_rating else None


def _normalize_words(text: str) -> str:
    words = re.findall(r"[^\W_]+", text.lower().replace("colour", "color"))
    return f" {' '.join(words)} "
