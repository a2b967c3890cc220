"""Builds the views and prompts that a round plan names, and the decoder that fuses them."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from counterview.agents.checks.registry import list_applicable_checks
from counterview.agents.query_context import QueryContext
from counterview.agents.round_planner import RoundPlan, finalize_round_plan, list_round_plans
from counterview.agents.runtime import ModelRuntime
from counterview.agents.state import QueryState, View
from counterview.augmentations import AUGMENTATIONS
from counterview.core.grounding_config import GroundingConfig
from counterview.core.lazy_image import LazyImage
from counterview.core.messages import Content, rewrite_last_text
from counterview.core.method import NO_IMAGE
from counterview.counterfactuals import PROMPT_VARIANTS
from counterview.counterfactuals.rounds import RoundSpec
from counterview.decoders import LogitsFusion
from counterview.decoders.decoder import FusionDecoder, RoundInput
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine, call_isolated
from counterview.engine.deferred_image import DeferredImage
from counterview.grounding.localization import localize_entity, localize_question
from counterview.nlp.entity import Entity, is_concrete_noun
from counterview.nlp.pos_tagger import extract_noun_chunks

MAX_SEARCHED_CHARACTERS = 1000  # of a question, for the object that an attention-guided view targets


def list_plans(context: QueryContext, state: QueryState) -> list[RoundPlan]:
    if not context.images:
        return [RoundPlan()]
    plans = list_round_plans(context.method, state.get("selection"), context.backend.max_processed_pixels)
    if context.query.check_mode == "flag" and context.method.checks:
        return [plans[-1].drop_all_rounds()]
    skips_builtin_rounds = "draft" in state and state["draft"].skips_builtin_rounds
    # Rounds that `skip_above` gates serve one short answer, and a structured answer has none.
    skips_builtin_rounds |= context.query.response_format is not None and plans[-1].config.skip_above < 1
    if plans[-1].checks and context.method.fitted_selector:  # a check with a view of its own decides such an answer
        skips_builtin_rounds |= any(check.view_names for check in list_applicable_checks(context, plans[-1], Draft()))
    return [plan.drop_builtin_rounds() for plan in plans] if skips_builtin_rounds else plans


def get_view(context: QueryContext, state: QueryState, name: str) -> View:
    return state.get("views", {}).get(name) or create_view(context, name)


def get_variant_text(context: QueryContext, state: QueryState, name: str) -> ModelCoroutine[Content | None]:
    if name not in state.get("prompts", {}):
        return (yield from apply_variant(context, name))
    text = state["prompts"][name]
    return tuple(text) if isinstance(text, list) else text  # a checkpoint stores a tuple as a list


def create_view(context: QueryContext, name: str) -> View:
    """Return the view without computing it. Its pixels are built when a round or the user first needs them."""
    runtime, augmentation = context.runtime, AUGMENTATIONS[name]
    params, seed, config = context.method.params.get(name, {}), context.query.seed, context.method.grounding
    target: Entity | str | None = None
    if augmentation.aimed:
        target = context.query.question if augmentation.aimed == "question" else _find_target_entity(context)

    # An answer keeps this closure, so it must not refer to `context`, which holds the rounds' KV caches.
    def build_image(image: LazyImage) -> ModelCoroutine[LazyImage]:
        heatmap = (yield from _compute_guidance_heatmap(runtime, config, image, target)) if target else None
        view = runtime.view_cache.get_view(image, augmentation.bind_heatmap(heatmap), params, seed)
        yield from call_isolated(lambda: view.pixels, augmentation.is_plugin)
        return view

    if not (augmentation.aimed or augmentation.is_plugin):
        return View(
            lazy_images=[runtime.view_cache.get_view(image, augmentation, params, seed) for image in context.images]
        )
    return View(
        lazy_images=[DeferredImage(partial(build_image, image), runtime.engine.run) for image in context.images]
    )


def apply_variant(context: QueryContext, name: str) -> ModelCoroutine[Content | None]:
    variant = PROMPT_VARIANTS[name]
    return (yield from call_isolated(partial(rewrite_last_text, context.query.content, variant), variant.is_plugin))


def build_decoder(context: QueryContext, state: QueryState) -> ModelCoroutine[tuple[RoundPlan, FusionDecoder]]:
    """Use the state's views and prompts. Any that it lacks, as after a user edited the selection, are built here."""
    plans = list_plans(context, state)
    prompts: dict[str, Content | None] = {}
    for name in dict.fromkeys(name for plan in plans for name in plan.variant_names):
        prompts[name] = yield from get_variant_text(context, state, name)
    plan = finalize_round_plan(plans, prompts)
    views = {name: get_view(context, state, name) for name in plan.view_names}

    def build_round(spec: RoundSpec) -> RoundInput:
        images: Sequence[LazyImage] | None = None
        if spec.view:
            images = () if spec.view == NO_IMAGE else views[spec.view].lazy_images
        content = prompts[spec.variant] if spec.variant else None
        requests_short_answer = spec.variant is not None and PROMPT_VARIANTS[spec.variant].brief
        return RoundInput(spec, context.build_prompt(images, content, state.get("reasoning"), requests_short_answer))

    query, fusion = context.query, LogitsFusion(plan.config, context.method.params)
    rounds = list(map(build_round, plan.specs))
    return plan, FusionDecoder(context.backend, context.session, query, rounds, fusion, query.logprobs, context.grammar)


def _find_target_entity(context: QueryContext) -> Entity | None:
    parsed = context.parsed_question
    if entity := parsed.subject or next(iter(parsed.presuppositions), None):
        return entity
    chunks = extract_noun_chunks(context.query.question[:MAX_SEARCHED_CHARACTERS])
    return next((Entity(c.text, c.head.text, c.is_plural) for c in chunks if is_concrete_noun(c.head.text)), None)


def _compute_guidance_heatmap(
    runtime: ModelRuntime, config: GroundingConfig, image: LazyImage, target: Entity | str
) -> ModelCoroutine[Tensor | None]:
    grounder = yield from runtime.calibration_store.get_grounder(config)
    if isinstance(target, str):
        heatmap = yield from localize_question(grounder, image, target)
        return heatmap.cells if heatmap else None
    result = yield from localize_entity(grounder, image, target)
    return result.heatmap.cells if result else None
