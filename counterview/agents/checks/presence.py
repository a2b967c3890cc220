"""The `presence` check, for questions such as "Is there a cup?"."""

from counterview.agents.checks.closed_ended import (
    correct_label,
    make_first_sentence_predicate,
    read_label,
    record_probes,
)
from counterview.agents.checks.registry import CheckInputs, register_builtin_check
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine
from counterview.grounding.localization import CROP_VIEW, requery_crop


@register_builtin_check("presence", make_first_sentence_predicate("presence"), CROP_VIEW)
def check_presence(inputs: CheckInputs, draft: Draft) -> ModelCoroutine[Draft]:
    """Probes for the object, and probes a crop around it if that is inconclusive."""
    context, decoder, views = inputs
    entity, [image] = context.parsed_question.subject, context.images
    grounder = yield from context.get_grounder()
    if not (entity and grounder.detects_presence):
        return draft
    label = yield from read_label(context, grounder, draft.unverified_text)
    margin = yield from grounder.prober.compute_margin([image], entity.existence_question)
    estimate = yield from requery_crop(grounder, image, entity, margin, views[CROP_VIEW][0])
    probabilities = {"present": estimate.probability, "absent": 1 - estimate.probability}
    best = max(probabilities, key=probabilities.__getitem__)

    outcome = "and kept the model's answer"
    should_override = best != label and probabilities[best] >= grounder.config.min_override_probability
    can_override = should_override and grounder.improves_presence
    if can_override and (corrected := (yield from correct_label(context, grounder, decoder, draft, best))):
        draft, label, outcome = corrected, best, "which changed the answer"
    draft = record_probes(draft, grounder.config.pass_threshold, {entity: estimate.probability}, estimate.rounds)
    note = f"probed the image{' and a crop' if estimate.rounds else ''} for {entity.indefinite_phrase}, {outcome}"
    return draft.copy_with(confidence=probabilities[label] if label else None).add_note("presence", note)
