"""The `position` check, for questions such as "Is the cup left of the plate?"."""

from collections.abc import Sequence
from itertools import chain

from counterview.agents.checks.closed_ended import (
    correct_label,
    make_first_sentence_predicate,
    read_label,
    record_probes,
    record_relation,
)
from counterview.agents.checks.position_by_halves import check_position_by_halves
from counterview.agents.checks.registry import CheckInputs, register_builtin_check
from counterview.core.confidence_config import sigmoid
from counterview.core.lazy_image import LazyImage
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine, gather_results
from counterview.grounding.grounder import Grounder
from counterview.grounding.heatmap import DIRECTIONS
from counterview.grounding.localization import (
    MIRROR_VIEW,
    LocalizationResult,
    PresenceEstimate,
    average_with_mirror,
    localize_entity,
    requery_crop,
)
from counterview.grounding.spatial_relations import SpatialRelationClassifier
from counterview.nlp.entity import Entity, singularize
from counterview.nlp.questions.answer_extraction import extract_implied_label
from counterview.nlp.questions.types import OPPOSITE_DIRECTIONS, ParsedQuestion


@register_builtin_check("position", make_first_sentence_predicate("position"), MIRROR_VIEW)
def check_position(inputs: CheckInputs, draft: Draft) -> ModelCoroutine[Draft]:
    """Localizes the objects from the model's attention, and corrects an answer that contradicts their positions."""
    context, decoder, views = inputs
    parsed, [image] = context.parsed_question, context.images
    grounder = yield from context.get_grounder()
    if grounder.detects_presence and not context.backend.supports_attention:
        return (yield from check_position_by_halves(inputs, grounder, draft))
    if not grounder.has_heatmaps:
        return draft.add_note("position", "kept the model's answer, as it has no usable heatmaps")
    if not grounder.improves_position:
        return draft.add_note("position", "kept the model's answer, as it does about as well unchecked")

    stated = yield from read_label(context, grounder, draft.unverified_text)
    entities = [entity for entity in (parsed.subject, parsed.reference) if entity]
    results = list(filter(None, (yield from gather_results(localize_entity(grounder, image, e) for e in entities))))
    if len(results) < len(entities):
        return draft
    if not _is_decisive(parsed, grounder, results, stated):
        [mirror] = views[MIRROR_VIEW]
        results = yield from gather_results(average_with_mirror(grounder, mirror, *p) for p in zip(entities, results))
    classifier = SpatialRelationClassifier(grounder.config, *(result.heatmap for result in results))
    label = _classify(parsed, classifier, stated) if _are_distinguished(parsed, classifier) else None
    estimates = [PresenceEstimate(grounder.get_presence_probability(result.margin)) for result in results]
    if label and label == parsed.claimed_direction != stated:  # a yes needs its objects to be present
        for index, (entity, result) in enumerate(zip(entities, results)):
            if estimates[index].probability < 0.5:
                estimates[index] = yield from requery_crop(grounder, image, entity, result.margin)
        is_present = min(estimate.probability for estimate in estimates) >= grounder.config.min_presence_probability
        label = label if is_present else None
    elif (
        label == "lower" != stated
        and "on" in parsed.answer_options
        and (yield from _is_on_top(grounder, image, *entities))
    ):
        label = None

    outcome, corrected = "and kept the model's answer", None
    implied = extract_implied_label(parsed, draft.unverified_text)  # "No, the spoon is left of the cup" implies yes
    if label and {stated, implied or stated} != {label}:
        if label in ("upper", "lower") and (yield from _are_text_labels(grounder, image, entities)):
            return draft.add_note("position", "kept the model's answer, as the question compares written values")
        if corrected := (yield from correct_label(context, grounder, decoder, draft, label)):
            draft, stated, outcome = corrected, label, "which changed the answer"
    probabilities = {entity: estimate.probability for entity, estimate in zip(entities, estimates)}
    rounds = chain(*(result.rounds for result in results), *(estimate.rounds for estimate in estimates))
    draft = record_probes(draft, grounder.config.pass_threshold, probabilities, rounds)
    confidence = None
    if stated and (corrected or not parsed.is_open_ended):  # the model's own open answer says more than a direction
        confidence = _compute_confidence(parsed, classifier, min(probabilities.values()), stated)
        draft = record_relation(draft, grounder.config.pass_threshold, confidence)
    found = (f"the {entity.name} {result.heatmap.describe_position()}" for entity, result in zip(entities, results))
    note = f"located {' and '.join(found)}, {outcome}"
    return draft.copy_with(confidence=confidence).add_note("position", note)


def _is_decisive(
    parsed: ParsedQuestion, grounder: Grounder, results: Sequence[LocalizationResult], stated: str | None
) -> bool:
    """Whether the objects are so clearly present and apart that the mirror image is not worth its encoder pass."""
    if "on" in parsed.answer_options or any(grounder.get_presence_probability(r.margin) <= 0.5 for r in results):
        return False
    classifier = SpatialRelationClassifier(grounder.config, *(result.heatmap for result in results))
    label = _classify(parsed, classifier, stated)
    return label is not None and classifier.get_offset(label) > grounder.config.min_decisive_offset


def _is_on_top(grounder: Grounder, image: LazyImage, entity: Entity, reference: Entity) -> ModelCoroutine[bool]:
    """A table's near edge projects as low as the floor under it, so the model may veto "under"."""
    questions = (f"{entity.copula.title()} the {entity.name} {word} the {reference.name}?" for word in ("on", "under"))
    on_margin, under_margin = yield from gather_results(grounder.prober.compute_margin([image], q) for q in questions)
    return on_margin - under_margin > grounder.config.min_contact_margin


def _are_text_labels(grounder: Grounder, image: LazyImage, entities: Sequence[Entity]) -> ModelCoroutine[bool]:
    """Of the entries in a price list, a table or a chart, "higher" and "above" compare values and not positions."""
    questions = (f'Is the word "{entity.head}" written in the image?' for entity in entities)
    margins = yield from gather_results(grounder.prober.compute_margin([image], question) for question in questions)
    return len(margins) > 1 and min(margins) > grounder.config.min_text_label_margin


def _are_distinguished(parsed: ParsedQuestion, classifier: SpatialRelationClassifier) -> bool:
    """The heatmaps of "the brown horse" and "the white horse" may both cover all horses."""
    entity, reference = parsed.subject, parsed.reference
    if not (entity and reference and classifier.reference) or singularize(entity.head) != singularize(reference.head):
        return True
    return classifier.subject.get_intersection(classifier.reference) < classifier.config.max_heatmap_overlap


def _is_any_instance(parsed: ParsedQuestion) -> bool:
    return bool(parsed.subject and not parsed.subject.is_definite)


def _classify(parsed: ParsedQuestion, classifier: SpatialRelationClassifier, stated: str | None) -> str | None:
    """Return the label that the heatmaps support, or None if they are inconclusive."""
    config = classifier.config
    if claimed := parsed.claimed_direction:
        holds = classifier.verify_direction(claimed, _is_any_instance(parsed))
        return None if holds is None else claimed if holds else OPPOSITE_DIRECTIONS[claimed]
    best = classifier.choose_label(parsed.answer_options)
    if parsed.is_open_ended:  # many answers are correct, so replace only one that is wrong or ignores the reference
        is_wrong = stated in DIRECTIONS and classifier.get_offset(stated or "") < -config.min_confirming_offset
        return best if is_wrong or (parsed.reference and best != "on") else None
    if "on" in parsed.answer_options or not (best and stated):
        return best
    is_equivalent = classifier.get_offset(stated) > config.min_equivalent_offset_ratio * classifier.get_offset(best)
    return stated if is_equivalent else best


def _compute_confidence(
    parsed: ParsedQuestion, classifier: SpatialRelationClassifier, presence_probability: float, label: str
) -> float:
    """`presence_probability` is that of the less probable object. The heatmaps are trusted in proportion to it."""
    config = classifier.config
    reliability = sigmoid(config.heatmap_reliability_slope * presence_probability)

    def to_probability(offset: float) -> float:
        return 0.5 + reliability * (sigmoid(config.offset_confidence_slope * offset) - 0.5)

    if parsed.is_open_ended:
        return to_probability(classifier.get_offset(label) if label in DIRECTIONS else 0)
    if claimed := parsed.claimed_direction:
        if _is_any_instance(parsed):
            evidence = classifier.get_instance_mass(claimed) - config.instance_mass_midpoint
        else:
            evidence = classifier.get_penalized_offset(claimed) - config.claim_offset_midpoint
        exists = sigmoid(config.existence_gate_slope * (presence_probability - config.existence_gate_midpoint))
        yes_probability = to_probability(evidence) * exists
        return yes_probability if label == claimed else 1 - yes_probability
    if "on" in parsed.answer_options:
        is_best = label == classifier.choose_label(parsed.answer_options)
        return to_probability(1) if is_best else to_probability(-1) / (len(parsed.answer_options) - 1)
    runner_up = max(classifier.get_offset(other) for other in parsed.answer_options if other != label)
    return to_probability((classifier.get_offset(label) - runner_up) / 2)
