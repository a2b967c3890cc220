"""Estimates the probability that each leaf of a structured answer is correct.

A small model answers a direct question better than it fills in JSON. So a leaf's confidence combines the probability of
its tokens with a probe: a question that is built from the field's description or key, on the cached image prefix.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from counterview.agents.confidence import generate_short_answer
from counterview.agents.query_context import QueryContext
from counterview.core.confidence_config import apply_linear_map, get_log_odds, sigmoid
from counterview.core.json_leaves import JsonLeaf
from counterview.core.query import ONE_WORD_INSTRUCTION
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine, gather_results
from counterview.models.types import Prompt

MAX_PROBED_LEAVES = 64
MAX_SHORT_ANSWER_WORDS = 3  # a longer string is probed as a claim
MAX_PROBE_CHARACTERS = 500

_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS_BY_WORD = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)}
_PRESENCE_KEY = re.compile(r"(?:has|contains|shows) (.+)|(?:is )?(.+?) (?:is )?(?:present|visible)")
_COUNT_KEY = re.compile(r"(?:num|n|number of|count of) (.+)|(.+) count")


class FieldEstimate(NamedTuple):
    leaf: JsonLeaf
    confidence: float
    is_correctable: bool = False  # a boolean whose probe needs no context from the query


def estimate_fields(
    context: QueryContext, draft: Draft, leaves: Sequence[JsonLeaf]
) -> ModelCoroutine[list[FieldEstimate]]:
    assert context.query.response_format
    descriptions = {field.path: field.description for field in context.query.response_format.fields}
    probed_count = MAX_PROBED_LEAVES if context.images and context.method.confidence.enabled else 0
    return (
        yield from gather_results(
            _estimate_field(context, draft, leaf, descriptions.get(leaf.path, ""), index < probed_count)  # type: ignore[arg-type]
            for index, leaf in enumerate(leaves)
        )
    )


def _estimate_field(
    context: QueryContext, draft: Draft, leaf: JsonLeaf, description: str, can_probe: bool
) -> ModelCoroutine[FieldEstimate]:
    config, prober = context.method.confidence, context.runtime.calibration_store.uncalibrated.prober
    starts = [0, *(step.end for step in draft.steps)]
    steps = [step for start, step in zip(starts, draft.steps) if start < leaf.end and step.end >= leaf.start]
    if not any(step.candidates for step in steps):
        return FieldEstimate(leaf, 1.0)  # the schema allows no other value
    token_log_odds = get_log_odds(math.exp(sum(step.model_logprob or 0.0 for step in steps)))
    token_evidence = config.field_token_weight * token_log_odds
    *parents, key = [_split_key(key) for key in leaf.path if isinstance(key, str)] or [""]
    is_in_array = any(isinstance(key, int) for key in leaf.path)
    is_text = isinstance(leaf.value, str) and bool(leaf.value.strip())
    has_question = can_probe and bool(key or description) and not is_in_array
    scope = f"{' '.join(parents)}: " if parents else ""

    if can_probe and is_text and (is_in_array or len(leaf.value.split()) > MAX_SHORT_ANSWER_WORDS):
        margin = yield from prober.compute_claim_margin(context.images, leaf.value[:MAX_PROBE_CHARACTERS])
        return FieldEstimate(leaf, sigmoid(apply_linear_map(config.description, margin)))
    if has_question and isinstance(leaf.value, bool):
        question, is_self_contained = _build_boolean_question(key, description[:MAX_PROBE_CHARACTERS])
        margin = yield from prober.compute_prompt_margin(Prompt(scope + question, context.images))
        probe_evidence = apply_linear_map(config.field_probe, margin) * (1 if leaf.value else -1)
        return FieldEstimate(leaf, sigmoid(token_evidence + probe_evidence), is_self_contained and not parents)
    if has_question and (is_text or isinstance(leaf.value, int | float)):
        question = scope + _build_open_question(key, description[:MAX_PROBE_CHARACTERS])
        reply = yield from generate_short_answer(context, Prompt(question + ONE_WORD_INSTRUCTION, context.images))
        agrees = _normalize_words(reply.text) == _normalize_words(str(leaf.value).removesuffix(".0"))
        weights = config.field_agreeing if agrees else config.field_disagreeing
        probe_evidence = apply_linear_map(weights, get_log_odds(math.exp(reply.logprob)))
        return FieldEstimate(leaf, sigmoid(token_evidence + probe_evidence))
    return FieldEstimate(leaf, sigmoid(apply_linear_map(config.field_tokens_only, token_log_odds)))


def _build_boolean_question(key: str, description: str) -> tuple[str, bool]:
    """Return the probe, and whether it states all that the field means."""
    if description.endswith("?"):
        return description + ONE_WORD_INSTRUCTION, True
    match = None if description else _PRESENCE_KEY.fullmatch(key)
    claim = (match[1] or match[2]) if match else re.sub(r"(?i)^(?:whether|true if|is) ", "", description or key)
    return f'Does the image show "{claim.rstrip(".")}"? Answer yes or no.', bool(match)


def _build_open_question(key: str, description: str) -> str:
    if description.endswith("?"):
        return description
    match = _COUNT_KEY.fullmatch(key)
    question = f"How many {match[1] or match[2]} are in the image?" if match else f"What is the {key or 'answer'}?"
    return f"{question} {description}".rstrip()


def _split_key(key: str) -> str:
    """Convert snake_case, kebab-case or camelCase to lowercase words."""
    return re.sub(r"[_\W]+|(?<=[a-z])(?=[A-Z])", " ", key[:MAX_PROBE_CHARACTERS]).strip().lower()


def _normalize_words(text: str) -> list[str]:
    return [_DIGITS_BY_WORD.get(word, word) for word in re.findall(r"[^\W_]+", text.casefold())]
