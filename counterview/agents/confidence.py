"""Estimates the probability that an answer is correct.

The probability of a sentence mostly measures its phrasing. So the model also answers in a single word or phrase, and
the confidence rests on that short answer's probability, and on whether the answer agrees with it.
"""

import math
import re

from counterview.agents.query_context import QueryContext
from counterview.agents.round_inputs import get_variant_text
from counterview.agents.state import QueryState
from counterview.core.confidence_config import apply_linear_map, get_log_odds, sigmoid
from counterview.core.query import SamplingParams
from counterview.counterfactuals.short_answer import SHORT_ANSWER_VARIANT
from counterview.decoders.decoder import FusionDecoder
from counterview.decoders.draft import Draft, ShortAnswer
from counterview.engine.coroutines import ModelCoroutine
from counterview.grounding.answer_reading import find_explicit_verdict, read_yes_or_no
from counterview.models.types import Prompt


def needs_short_answer(context: QueryContext) -> bool:
    """False if the answer will itself be short, or will be JSON, a continuation or a description."""
    if context.query.response_format:
        return False
    parsed = context.parsed_question
    is_short = parsed.requests_short_answer or context.query.max_new_tokens == 1 or bool(context.query.assistant_prefix)
    return context.method.confidence.enabled and not is_short and parsed.kind != "description"


def build_short_answer_prompt(context: QueryContext, state: QueryState) -> ModelCoroutine[Prompt]:
    content = yield from get_variant_text(context, state, SHORT_ANSWER_VARIANT)
    return context.build_prompt(content=content, reasoning=state.get("reasoning"))


def generate_short_answer(context: QueryContext, prompt: Prompt) -> ModelCoroutine[ShortAnswer]:
    sampling = SamplingParams(max_new_tokens=context.method.confidence.max_short_answer_tokens)
    draft = yield from FusionDecoder.for_prompt(context.backend, prompt, sampling, context.session).generate_tokens(
        Draft()
    )
    return ShortAnswer(text=draft.text, logprob=draft.model_logprob)


def is_long_description(context: QueryContext, draft: Draft) -> bool:
    """A request that was not parsed, as in another language, counts as a description once its answer is long."""
    is_long = len(draft.steps) > context.method.confidence.max_description_tokens
    return is_long and context.parsed_question.kind in ("description", "other")


def estimate_confidence(context: QueryContext, draft: Draft) -> ModelCoroutine[float | None]:
    """Return a finished answer's confidence. One that a check has set takes precedence."""
    config = context.method.confidence
    if draft.confidence is not None:
        log_odds = get_log_odds(draft.confidence)
    elif not config.enabled or not draft.text or is_long_description(context, draft):
        return None
    elif context.parsed_question.kind == "description" and context.images:
        prober = context.runtime.calibration_store.uncalibrated.prober
        margin = yield from prober.compute_claim_margin(context.images, draft.text)
        log_odds = apply_linear_map(config.description, margin)
    else:
        log_odds = yield from _compare_with_short_answer(context, draft)
    return sigmoid(apply_linear_map(config.calibration, log_odds))


def _compare_with_short_answer(context: QueryContext, draft: Draft) -> ModelCoroutine[float]:
    config = context.method.confidence
    short_answer = draft.short_answer or ShortAnswer(text=draft.text, logprob=draft.model_logprob)
    evidence = get_log_odds(math.exp(short_answer.logprob))
    if draft.short_answer and (verdict := find_explicit_verdict(short_answer.text)):
        grounder = context.runtime.calibration_store.uncalibrated
        is_yes = yield from read_yes_or_no(grounder, context.query.question, draft.text)
        if is_yes is not None:
            return apply_linear_map(config.agreeing, evidence if is_yes == verdict.is_yes else -evidence)
    agrees = _split_words(short_answer.text) <= _split_words(draft.text)
    return apply_linear_map(config.agreeing if agrees else config.disagreeing, evidence)


def _split_words(text: str) -> set[str]:
    """In Chinese and Japanese, every character counts as a word."""
    return set(re.findall(r"[\u2e80-\u9fff](?<=\w)|[^\W\u2e80-\u9fff]+", text.casefold()))
