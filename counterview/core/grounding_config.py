"""The thresholds and weights of the checks. They are part of a method, so every run stores them."""

from typing import Annotated

from pydantic import Field

from counterview.core.confidence_config import LinearMap, Weight
from counterview.core.schema import StrictModel

Fraction = Annotated[float, Field(ge=0, le=1)]
NonNegative = Annotated[float, Field(ge=0, le=1000)]
Count = Annotated[int, Field(ge=0)]


class GroundingConfig(StrictModel):
    """The same values serve every model; what differs between models is in its calibration.

    A *margin* is the logit of "yes" minus that of "no". A *normalized margin* is 0 at the model's median margin for an
    absent object and 1 at its median for a large one. Offsets are fractions of the image's width or height. The
    defaults were chosen on validation images with SmolVLM-500M and SmolVLM-256M.
    """

    # Which checks a model's calibration enables.
    min_margin_spread: NonNegative = 1.0  # logits between the median margins of absent and large objects
    min_heatmap_accuracy: Fraction = 0.75  # of object pairs that held-out heatmaps order correctly
    min_presence_gain: Fraction = 0.025  # of the check's accuracy over the model's own
    min_position_gain: Fraction = 0.1

    # Reading the model's answer.
    min_reading_margin: NonNegative = 1.0  # logits; a reply that the model reads less clearly is matched by its words

    # Presence: probability = sigmoid(slope * (normalized margin - midpoint)).
    presence_midpoint: Fraction = 0.38
    presence_slope: NonNegative = 5.2
    min_override_probability: Fraction = 0.58  # of the other answer, to replace the model's
    requery_probability_range: tuple[Fraction, Fraction] = (0.13, 0.9)  # where a crop is worth a second query
    requery_crop_fraction: Annotated[float, Field(gt=0, le=1)] = 0.4  # of each side
    requery_weight: Fraction = 2 / 3  # of the crop's margin; the whole image's gets the rest
    max_requery_resolution: Count = 1_000_000  # pixels; on a model that sees more, a crop costs too many tiles

    # Heatmaps.
    heatmap_sharpness: NonNegative = 1.25  # inverse softmax temperature
    heatmap_uncertainty_sharpness: NonNegative = 2.0  # added to that, times the probability that the object is absent
    heatmap_box_tail: Annotated[float, Field(gt=0, lt=0.5)] = 0.1  # of the mass, beyond each edge of the box
    extent_exponent: NonNegative = 0.7  # flattens a large object's heatmap toward its whole extent
    min_single_pass_tokens: Count = 256  # with fewer image tokens, the mirror image's heatmap is averaged in

    # Position.
    min_confirming_offset: Fraction = 0.05  # to confirm a claimed direction
    min_decisive_offset: Fraction = 0.15  # from this on, the mirror image's heatmap is not computed
    min_choice_offset: Fraction = 0.01  # to choose a direction among options
    cross_axis_penalty: Fraction = 0.15  # per unit of offset across the claimed direction
    min_detached_offset: Fraction = 0.1  # from the reference's center, to be beside or under it and not on it
    min_above_offset: Fraction = 0.25  # likewise, to be above it
    max_overhang_fraction: Fraction = 1 / 3  # of the reference's mass that may lie beyond an object beside it
    min_instance_offset: Fraction = 0.1  # "a cup on the left" holds if enough mass lies this far to the left
    min_instance_mass: Fraction = 0.2
    max_stray_mass: Fraction = 0.05  # with less mass there, that claim is false
    min_two_sided_mass: Fraction = 0.3  # with this much on each side, the object is on both
    min_equivalent_offset_ratio: Fraction = 0.8  # the model's direction stays if its offset is this close to the best
    min_contact_margin: NonNegative = 1.0  # by which the model must prefer "on" to veto "under"
    min_text_label_margin: float = 0.0  # above this, both names are words in the image, as in a price list
    min_presence_probability: Fraction = 0.35  # of each object, to affirm a claim about its position
    max_heatmap_overlap: Fraction = 0.4  # above this, two objects of one class were not told apart

    # Confidence of an answer about position.
    offset_confidence_slope: NonNegative = 20.0
    claim_offset_midpoint: Fraction = 0.03
    instance_mass_midpoint: Fraction = 0.1
    heatmap_reliability_slope: NonNegative = 3.0  # per unit of presence probability
    existence_gate_midpoint: Fraction = 0.12
    existence_gate_slope: NonNegative = 25.0

    # Claims in a text: log-odds = slope * normalized margin + intercept. They assume that four in five are true.
    object_weights: LinearMap = (4.0, -1.2)
    attribute_weights: LinearMap = (4.0, -0.4)
    count_weights: LinearMap = (2.4, -0.1)
    relation_weights: LinearMap = (1.6, 0.2)
    sentence_weights: LinearMap = (2.4, -0.3)
    crop_weights: LinearMap = (4.0, -2.0)  # added after an object's re-query on a crop
    alternative_weight: NonNegative = 2.0  # subtracted, per normalized margin of an attribute's best alternative
    attribute_crop_weight: NonNegative = 2.2  # per normalized margin by which an attribute beats it on a crop
    quadrant_log_odds: Weight = -0.9  # added to a re-query on the best of four quadrants, as a maximum is biased
    pmi_weights: LinearMap = (0.22, -0.22)  # added for an object, per nat of its noun's PMI with the image
    part_log_odds: NonNegative = 1.0  # added for parts and garments, which models seldom affirm
    premise_log_odds: NonNegative = 0.9  # added to a premise's re-query, since the user sees the image
    unparsed_log_odds: Weight = -0.4  # added for a sentence in another language, whose phrases cannot lower it
    phrase_weight: NonNegative = 0.4  # of a phrase's log-probability, in the log-odds of its sentence
    max_detail_probability: Fraction = 0.85  # an answer's phrases are probed only in a sentence below this
    requery_threshold: Fraction = 0.5  # an object or attribute below this is probed again, on a crop
    pass_threshold: Fraction = 0.35  # a claim below this is marked
    removal_threshold: Fraction = 0.2  # a claim below this, after its re-query, is removed or denied
    max_premises: Count = 4
    min_answer_pmi: NonNegative = 1.0  # nats per token with the image, for a name in the question to be a premise

    # Sentence repair.
    max_repair_attempts: Annotated[int, Field(ge=1, le=100)] = 6  # per sentence
    max_retracted_words_per_token: NonNegative = 0.4  # of `max_new_tokens`
    max_period_logit_gap: NonNegative = 4.0  # a sentence may be cut where a period was this close to the best token
    min_sentence_words: Count = 4
