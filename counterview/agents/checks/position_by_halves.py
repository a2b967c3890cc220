"""The `position` check on a model whose attention cannot be read."""

import math

from counterview.agents.checks.closed_ended import correct_label, read_label, record_relation
from counterview.agents.checks.registry import CheckInputs
from counterview.agents.round_inputs import create_view
from counterview.core.confidence_config import apply_linear_map, sigmoid
from counterview.core.lazy_image import LazyImage
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine
from counterview.grounding.grounder import Grounder
from counterview.grounding.half_image_evidence import compute_half_image_evidence, get_evidence_config
from counterview.nlp.questions.types import OPPOSITE_DIRECTIONS

MIN_OVERRIDE_MARGIN = 0.5  # logits; for a choice between two directions, where the model's own margin is not probed


def check_position_by_halves(inputs: CheckInputs, grounder: Grounder, draft: Draft) -> ModelCoroutine[Draft]:
    """Check a yes/no claim, or a choice between two opposite directions."""
    context, decoder, _ = inputs
    parsed, [image] = context.parsed_question, context.images
    stated = yield from read_label(context, grounder, draft.unverified_text)
    direction, is_choice = parsed.claimed_direction or stated or "", not parsed.claimed_direction
    labels = {direction, OPPOSITE_DIRECTIONS.get(direction)}
    if not (stated and parsed.subject) or (is_choice and (parsed.is_open_ended or labels != {*parsed.answer_options})):
        return draft.add_note("position", "kept the model's answer, as only attention could check it")

    margin = MIN_OVERRIDE_MARGIN
    if not is_choice:
        start, end = parsed.span
        question = (context.query.question + context.query.suffix)[start:end]
        margin = yield from grounder.prober.compute_margin([image], question)
        if abs(margin) > -math.log(get_evidence_config().beta) and (margin > 0) == (stated == direction):
            return draft.add_note("position", "kept the model's answer, which was not in doubt")

    def get_view(name: str | None) -> LazyImage:
        return create_view(context, name).lazy_images[0] if name else image

    evidence = yield from compute_half_image_evidence(
        grounder.prober, get_view, parsed.subject, parsed.reference, direction, is_choice
    )
    margin += evidence.margin
    label, outcome = direction if margin > 0 else OPPOSITE_DIRECTIONS[direction], "and kept the model's answer"
    if (label == direction) != (stated == direction) and (
        corrected := (yield from correct_label(context, grounder, decoder, draft, label))
    ):
        draft, stated, outcome = corrected, label, "which changed the answer"
    weights = context.method.confidence.agreeing
    confidence = sigmoid(apply_linear_map(weights, margin if stated == direction else -margin))
    draft = record_relation(draft, grounder.config.pass_threshold, confidence)
    draft = draft.copy_with(check_rounds=(*draft.check_rounds, *evidence.rounds))
    return draft.add_note("position", f"probed each side of the image for the {parsed.subject.name}, {outcome}")
