"""The steps of a query. Each takes the context and the state, and returns an update to the state."""

from dataclasses import replace
from typing import Any

from counterview.agents.answer_builder import build_answer
from counterview.agents.checks.registry import CheckInputs, list_applicable_checks
from counterview.agents.confidence import (
    build_short_answer_prompt,
    estimate_confidence,
    generate_short_answer,
    is_long_description,
    needs_short_answer,
)
from counterview.agents.query_context import QueryContext
from counterview.agents.round_inputs import apply_variant, build_decoder, create_view, get_view, list_plans
from counterview.agents.selection import decode_if_uncontested, is_never_fused, run_selector, select_with_prefill
from counterview.agents.state import QueryState
from counterview.agents.structured_answer import can_edit_fields, parse_answer, verify_fields
from counterview.augmentations import AUGMENTATIONS
from counterview.core.query import SamplingParams
from counterview.decoders import Logits
from counterview.decoders.decoder import FusionDecoder
from counterview.decoders.draft import Draft
from counterview.decoders.reasoning import generate_reasoning
from counterview.engine.coroutines import ModelCoroutine, copy_to_host, gather_results
from counterview.engine.deferred_image import materialize_images

ABSTENTION = "I can't tell from this image."


def run_select(context: QueryContext, state: QueryState) -> ModelCoroutine[QueryState]:
    """Generate a thinking model's reasoning, and run the selector."""
    reasoning = yield from _validate_and_reason(context)
    update: QueryState = {"selection": None, "reasoning": reasoning, "draft": Draft()}
    if context.selector is None or not context.images:
        return update
    can_skip = context.query.skip_selector and not context.selector.is_override
    if can_skip and (draft := (yield from decode_if_uncontested(context, reasoning))):
        return update | {"draft": draft}
    return update | {"selection": (yield from select_with_prefill(context, reasoning))}


def run_augment(context: QueryContext, state: QueryState, name: str) -> ModelCoroutine[QueryState]:
    """Create one view. A plug-in's is computed at once, so that its errors do not depend on the answer's tokens."""
    view = create_view(context, name)
    if AUGMENTATIONS[name].is_plugin:
        yield from materialize_images([context.build_prompt(view.lazy_images)])
    return {"views": {name: view}}


def run_vary(context: QueryContext, state: QueryState, name: str) -> ModelCoroutine[QueryState]:
    """Rewrite the question with one prompt variant."""
    return {"prompts": {name: (yield from apply_variant(context, name))}}


def run_decode(context: QueryContext, state: QueryState) -> ModelCoroutine[QueryState]:
    """Fuse the rounds token by token, to the end of the answer, or of a sentence if a check applies.

    The first call also generates the short answer for the confidence. If its first token is above `skip_above`, the
    built-in rounds are skipped.
    """
    if state["draft"].short_answer or not needs_short_answer(context):
        return {"draft": (yield from _decode_text(context, state))}
    prompt = yield from build_short_answer_prompt(context, state)
    if (max_probability := list_plans(context, state)[-1].config.skip_above) < 1:
        prompts = [prompt, context.build_prompt(reasoning=state.get("reasoning"))]  # they share a forward pass
        output, _ = yield from context.session.compute_logits(prompts, (), 0)
        is_confident = (yield from copy_to_host(output.logits.softmax(-1).amax())) > max_probability
        state = state | {"draft": state["draft"].copy_with(skips_builtin_rounds=is_confident)}
    coroutines: list[ModelCoroutine[Any]] = [_decode_text(context, state), generate_short_answer(context, prompt)]
    draft, short_answer = yield from gather_results(coroutines)
    return {"draft": draft.copy_with(short_answer=short_answer)}


def run_check(context: QueryContext, state: QueryState) -> ModelCoroutine[QueryState]:
    """Run the checks on the unverified text and publish what remains. Build the answer once the draft is final."""
    plan, decoder = yield from build_decoder(context, state)
    draft = state["draft"]
    for check in list_applicable_checks(context, plan, draft):
        if draft.unverified_text:
            views = {name: get_view(context, state, name).lazy_images for name in check.view_names}
            draft = yield from check.run(CheckInputs(context, decoder, views), draft)
    draft = draft.copy_with(verified_end=draft.unverified_end)
    if draft.is_final and context.query.response_format:
        draft = yield from verify_fields(context, decoder, draft)
    elif draft.is_final:
        draft = _abstain_if_unsure(context, decoder, draft, (yield from estimate_confidence(context, draft)))
    context.sink.text = get_published_text(context, draft, draft.is_final)
    if not draft.is_final:
        return {"draft": draft}
    if context.query.explain:
        draft = draft.copy_with(baseline_text=(yield from _generate_baseline(context, state, decoder, draft)))
    answer = build_answer(context, state, plan, decoder, draft)
    if context.query.response_format:
        answer.parsed = yield from parse_answer(context, answer)
    return {"draft": draft, "answer": answer}


def get_published_text(context: QueryContext, draft: Draft, is_complete: bool = False) -> str:
    """Return the text that is safe to stream. With `min_confidence`, it is held back until the confidence is known."""
    if context.query.response_format:
        can_change = can_edit_fields(context)
    else:
        can_change = bool(context.query.min_confidence) and not is_long_description(context, draft)
    return "" if can_change and not is_complete else draft.text[: draft.verified_end]


def _decode_text(context: QueryContext, state: QueryState) -> ModelCoroutine[Draft]:
    plan, decoder = yield from build_decoder(context, state)
    if list_applicable_checks(context, plan, state["draft"]):
        return (yield from decoder.generate_tokens(state["draft"], lambda draft: bool(draft.unverified_text)))

    def publish(draft: Draft) -> bool:
        context.sink.text = get_published_text(context, draft.copy_with(verified_end=len(draft.text)))
        return False

    draft = yield from decoder.generate_tokens(state["draft"], publish)
    return draft.copy_with(verified_end=len(draft.text))


def _abstain_if_unsure(context: QueryContext, decoder: FusionDecoder, draft: Draft, confidence: float | None) -> Draft:
    draft = draft.copy_with(confidence=confidence)
    if confidence is None or confidence >= context.query.min_confidence:
        return draft
    notes = {"confidence": f"withheld the answer, being only {confidence:.0%} sure of it"}
    checks = tuple(check.model_copy(update={"span": None}) for check in draft.checks)
    decoder = replace(decoder, sampling=SamplingParams())  # no token limit or stop string may cut it
    return decoder.append_final_text(
        draft.copy_with(verified_end=0, notes=notes, checks=checks).truncate_at(0), ABSTENTION
    )


def compute_first_logits(context: QueryContext) -> ModelCoroutine[tuple[str | None, Logits]]:
    """Return the choice that applies, and the logits that `run_decode` would fuse at the first non-whitespace token."""
    state: QueryState = {"reasoning": (yield from _validate_and_reason(context))}
    if context.selector and context.images and not is_never_fused(context):
        state["selection"] = yield from run_selector(context)
    plan, decoder = yield from build_decoder(context, state)
    return plan.choice, (yield from decoder.compute_first_logits())


def _validate_and_reason(context: QueryContext) -> ModelCoroutine[str | None]:
    prompt = context.build_prompt()
    yield from context.backend.validate_prompt_length(prompt)
    return (yield from generate_reasoning(context.backend, prompt, context.query))


def _generate_baseline(
    context: QueryContext, state: QueryState, decoder: FusionDecoder, draft: Draft
) -> ModelCoroutine[str]:
    """Return the model's own answer.

    It reuses the tokens before the first change, so rounding cannot separate the two.
    """
    prompt, config = context.build_prompt(reasoning=state.get("reasoning")), decoder.fusion.config
    is_unfused = (config.score, config.candidates) == ("plain", "all")
    draft = draft.original or draft
    if decoder.rounds[0].prompt != prompt or (context.query.temperature and not is_unfused):
        draft = Draft()  # any token may differ
    elif changed_indices := [index for index, step in enumerate(draft.steps) if step.changed]:
        draft = Draft(steps=draft.steps[: changed_indices[0]])
    return (yield from decoder.with_prompt(prompt).generate_tokens(draft)).text
