"""Runs the selector for a query, or shows that no choice could change the answer."""

from functools import partial

from counterview.agents.confidence import build_short_answer_prompt, needs_short_answer
from counterview.agents.query_context import QueryContext
from counterview.agents.round_inputs import build_decoder, create_view
from counterview.agents.round_planner import plan_choice
from counterview.agents.selectors.base import Request
from counterview.agents.selectors.pool import get_choice_pool, resolve_all_fusion_configs
from counterview.core.answer import Selection
from counterview.core.errors import CounterviewError
from counterview.core.method import ORIGINAL, FusionConfig
from counterview.decoders import Logits, LogitsFusion
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine, call_isolated, gather_results
from counterview.models.types import Prompt


def run_selector(context: QueryContext) -> ModelCoroutine[Selection]:
    """The selector's prompts hold no reasoning, so `select` and `ask` make the same choice."""
    if context.selector is None:
        raise CounterviewError(f"method {context.method.name} has no selector")

    def build_prompt(view: str | None) -> Prompt:
        return context.build_prompt(create_view(context, view).lazy_images if view else None)

    query, runtime = context.query, context.runtime
    pool = get_choice_pool(context.method)
    request = Request(
        query.question, pool, query.seed, runtime.backend, runtime.engine, build_prompt, runtime.selector_cache
    )
    return (yield from context.selector.select(request))


def select_with_prefill(context: QueryContext, reasoning: str | None) -> ModelCoroutine[Selection]:
    """Prefill round 0 and the short answer in the selector's forward passes, unless some choice replaces round 0."""
    if any(config.round0 != ORIGINAL for config in resolve_all_fusion_configs(context.method).values()):
        return (yield from run_selector(context))
    prompts = [context.build_prompt(reasoning=reasoning)]
    if needs_short_answer(context):
        prompts.append((yield from build_short_answer_prompt(context, {"reasoning": reasoning})))
    prefill = context.session.compute_logits(prompts, (), 0)
    selection, _ = yield from gather_results([run_selector(context), prefill])
    assert isinstance(selection, Selection)
    return selection


def is_never_fused(context: QueryContext) -> bool:
    """Whether every choice decodes round 0 alone, with the same checks."""
    if any(choice.checks is not None for choice in context.method.choices.values()):
        return False
    return all((c.score, c.candidates, c.round0) == ("plain", "all", ORIGINAL) for c in _list_fusion_configs(context))


def decode_if_uncontested(context: QueryContext, reasoning: str | None) -> ModelCoroutine[Draft | None]:
    """Decode round 0 alone. Return None at the first token that some choice could change."""
    query = context.query
    fusions = [LogitsFusion(config, context.method.params) for config in _list_fusion_configs(context)]
    if query.explain or any(fusion.reads_support or fusion.config.round0 != ORIGINAL for fusion in fusions):
        return None
    if is_never_fused(context):
        return Draft()
    if query.temperature or context.method.checks or query.logprobs is not None:
        return None
    _, decoder = yield from build_decoder(context, {"reasoning": reasoning})
    draft = Draft()
    while not draft.finish_reason:
        logits = yield from decoder.compute_logits(draft, decoder.rounds)
        for fusion in fusions:
            if (yield from call_isolated(partial(_can_change_token, fusion, logits), fusion.has_plugin)):
                return None
        draft = yield from decoder.generate_tokens(draft, should_stop=lambda draft: True)
    return draft


def _list_fusion_configs(context: QueryContext) -> list[FusionConfig]:
    method, resolution = context.method, context.backend.max_processed_pixels
    return [plan_choice(method, choice, None, resolution).config for choice in resolve_all_fusion_configs(method)]


def _can_change_token(fusion: LogitsFusion, logits: Logits) -> bool:
    mask = fusion.select_candidates(logits).mask
    return not mask[logits.z.argmax()] or bool(fusion.is_contested(logits, mask))
