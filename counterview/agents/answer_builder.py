"""Builds an `Answer` from a final draft."""

from typing import Any

from counterview.agents.query_context import QueryContext
from counterview.agents.round_planner import RoundPlan
from counterview.agents.state import QueryState
from counterview.core.answer import Round
from counterview.core.messages import get_text
from counterview.core.query import SamplingParams
from counterview.decoders.decoder import FusionDecoder
from counterview.decoders.draft import Draft
from counterview.reports import Answer

_QUESTION_TYPE_NAMES = {
    "presence": "question on presence",
    "position": "question on position",
    "count": "question on a count",
    "description": "description",
    "question": "open question",
    "other": "request",
}


def build_answer(
    context: QueryContext, state: QueryState, plan: RoundPlan, decoder: FusionDecoder, draft: Draft
) -> Answer:
    selection = state.get("selection")
    rounds = [
        Round(
            name=spec.name,
            role=spec.role,
            purpose=spec.purpose,
            prompt=get_text(prompt.text),
            parts=() if isinstance(prompt.text, str) else prompt.text,
            lazy_images=list(prompt.lazy_images),
            ran=spec.name in draft.executed_rounds,
        )
        for spec, prompt in decoder.rounds
    ]
    applied_views = {spec.view for spec, _ in decoder.rounds if spec.name in draft.executed_rounds}
    applied_views |= {plan.user_view, *(round_.name for round_ in draft.check_rounds)}
    is_selector_skipped = selection is None and context.selector is not None and bool(context.images)
    return Answer(
        text=draft.text,
        before=draft.baseline_text,
        reasoning=state.get("reasoning"),
        token_ids=list(draft.tokens),
        finish_reason=draft.finish_reason or "length",
        explanation=_build_explanation(context, draft, rounds, is_selector_skipped),
        kind=context.parsed_question.kind,
        augmentation=selection.augmentation if selection and selection.augmentation in applied_views else None,
        confidence=draft.confidence,
        field_confidence=draft.field_confidence,
        short_answer=draft.short_answer.text if draft.short_answer else None,
        is_exact=context.session.is_exact,
        checks=list(draft.checks),
        struck=list(draft.retracted_spans),
        selection=selection,
        rounds=[*rounds, *draft.check_rounds],
        steps=list(draft.steps),
        question=context.query.question,
        method=context.method.name,
        prompt_tokens=draft.prompt_tokens,
        settings=_collect_settings(context, decoder),
    )


def _build_explanation(context: QueryContext, draft: Draft, rounds: list[Round], is_selector_skipped: bool) -> str:
    clauses = list(draft.notes.values())
    if names := [round_.name for round_ in rounds[1:] if round_.ran]:
        changed_count = sum(step.changed and bool(step.candidates) for step in draft.steps)
        effect = f"{changed_count} of {len(draft.steps)} tokens" if changed_count else "nothing"
        listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        clauses.insert(0, f"weighed the input against {listed}, which changed {effect}")
    elif rounds[1:] or (is_selector_skipped and not context.method.checks):
        clauses.insert(0, "needed no other round, as no token was in doubt")
    summary = ", and ".join(clauses) or "left the model's own answer as it was"
    type_name = (
        "structured answer" if context.query.response_format else _QUESTION_TYPE_NAMES[context.parsed_question.kind]
    )
    return f"For this {type_name}, {context.method.name} {summary}."


def _collect_settings(context: QueryContext, decoder: FusionDecoder) -> dict[str, Any]:
    config, views = decoder.fusion.config, {spec.view for spec, _ in decoder.rounds}
    return {
        "score": config.score,
        "candidates": config.candidates,
        **decoder.fusion.hyperparameters,
        "fuse_tokens": config.fuse_tokens,
        "params": {view: params for view, params in context.method.params.items() if view in views},
        **context.query.model_dump(mode="json", include=set(SamplingParams.model_fields)),
    }
