"""Estimates the probability of each claim that a text makes about an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

from counterview.core.answer import Check, Round
from counterview.core.confidence_config import apply_linear_map, sigmoid
from counterview.core.errors import CounterviewError
from counterview.core.lazy_image import LazyImage
from counterview.engine.coroutines import ModelCoroutine, gather_results
from counterview.grounding.grounder import Grounder
from counterview.grounding.localization import crop_around_entity, crop_quadrants, make_crop_round
from counterview.grounding.prober import format_claim_probe, format_visibility_probe, make_probe_round
from counterview.nlp.claim_extraction import Claim, extract_detail_claims, extract_sentence_claims, make_object_claim
from counterview.nlp.mention_extraction import EntityMention

MAX_REQUERIES = 8  # per text, as each costs a pass of the vision encoder
NEUTRAL_ALTERNATIVE_MARGIN = 0.5  # normalized; for an attribute that has no alternative


@dataclass
class ClaimVerifier:
    """Verifies claims about one query's images. Each claim has one probability, wherever it occurs.

    Attributes:
        probabilities: By kind and statement, those that are known.
        rounds: The re-queries on crops so far.
        requery_log_odds: Added to those of a claim that is probed again.
    """

    grounder: Grounder
    images: Sequence[LazyImage]
    probabilities: dict[tuple[str, str], float] = field(default_factory=dict)
    rounds: list[Round] = field(default_factory=list)
    requery_log_odds: float = 0.0
    _requery_count: int = 0
    _alternatives: dict[Claim, list[Claim]] = field(default_factory=dict)

    def verify_text(self, text: str, start: int = 0, always_probe_details: bool = True) -> ModelCoroutine[list[Check]]:
        """Return the checks of each sentence from `start` on: its phrases in order, then the sentence itself."""
        checks = []
        for sentence, mentions in extract_sentence_claims(text, start):
            checks += yield from self._verify_sentence(text, sentence, mentions, always_probe_details)
        return checks

    def estimate_claims(self, claims: Sequence[Claim]) -> ModelCoroutine[list[float]]:
        keys = [(claim.kind, claim.statement) for claim in claims]
        unknown = {key: claim for key, claim in zip(keys[::-1], claims[::-1]) if key not in self.probabilities}
        self.probabilities |= zip(unknown, (yield from gather_results(map(self._estimate_claim, unknown.values()))))
        return [self.probabilities[key] for key in keys]

    def make_check(self, text: str, claim: Claim, probability: float) -> Check:
        return Check(
            text=text[claim.start : claim.end],
            span=(claim.start, claim.end),
            probability=probability,
            passed=probability >= self.grounder.config.pass_threshold,
            kind=claim.kind,
            claim="" if claim.kind in ("object", "sentence") else claim.statement,
        )

    def can_remove(self, check: Check) -> bool:
        """Only objects and attributes are probed again on a crop, so other claims are never removed."""
        question = _format_probe(check.kind, check.claim or check.text.lower())
        is_confirmed = not self._uses_crops or any(round_.prompt == question for round_ in self.rounds)
        is_refuted = check.probability < self.grounder.config.removal_threshold
        return is_refuted and check.kind in ("object", "attribute") and is_confirmed

    @property
    def _uses_crops(self) -> bool:
        return (self.grounder.benefits_from_crops or self.grounder.benefits_from_quadrants) and len(self.images) == 1

    @cached_property
    def _quadrants(self) -> dict[str, LazyImage]:
        return crop_quadrants(self.images[0])

    def _verify_sentence(
        self, text: str, sentence: Claim, mentions: list[EntityMention] | None, always_probe_details: bool
    ) -> ModelCoroutine[list[Check]]:
        config = self.grounder.config
        if mentions is not None:
            are_concrete = yield from self.grounder.nouns.classify_concreteness([m.entity.head for m in mentions])
            if not (mentions := [mention for mention, is_concrete in zip(mentions, are_concrete) if is_concrete]):
                return []  # such as "The mood is calm."
        claims = [make_object_claim(text, mention) for mention in mentions or ()]
        sentence_probability, *probabilities = yield from self.estimate_claims([sentence, *claims])
        if mentions and (always_probe_details or sentence_probability < config.max_detail_probability):
            details = extract_detail_claims(text, sentence, mentions)
            present = {claim.entity for claim, p in zip(claims, probabilities) if p >= config.pass_threshold}
            claims += [claim for claim in details if claim.entity in (None, *present)]  # a relation has no entity
            probabilities = yield from self.estimate_claims(claims)

        # A phrase that fails takes its sentence with it. A weaker doubt counts less, as the two probes overlap.
        odds = sentence_probability / max(1 - sentence_probability, 1e-9)
        odds *= (
            math.prod(p for claim, p in zip(claims, probabilities) if claim.kind != "relation") ** config.phrase_weight
        )
        if mentions is None:
            odds *= math.exp(config.unparsed_log_odds)
        failed = [p for p in probabilities if p < config.pass_threshold]
        checks = sorted(map(self.make_check, [text] * len(claims), claims, probabilities), key=lambda c: c.span or ())
        return [*checks, self.make_check(text, sentence, odds / (1 + odds) * min(failed, default=1))]

    def _estimate_claim(self, claim: Claim) -> ModelCoroutine[float]:
        grounder, config = self.grounder, self.grounder.config
        probes = [self._probe(self.images, claim)]
        if claim.entity and claim.kind == "object":
            probes.append(grounder.nouns.compute_image_pmi(self.images, claim.entity.head))
        if claim.kind == "attribute":
            probes.append(self._probe_alternatives(self.images, claim))
        margin, *evidence = yield from gather_results(probes)
        log_odds = grounder.get_claim_log_odds(getattr(config, f"{claim.kind}_weights"), margin)
        needs_requery = False
        if claim.kind == "object":
            log_odds += apply_linear_map(config.pmi_weights, evidence[0]) + config.part_log_odds * claim.is_part
            needs_requery = sigmoid(log_odds) < config.requery_threshold
        elif claim.kind == "attribute":
            log_odds -= config.alternative_weight * evidence[0]
            is_contradicted = evidence[0] > grounder.normalize_claim_margin(margin)
            needs_requery = is_contradicted or sigmoid(log_odds) < config.requery_threshold
        if needs_requery:
            log_odds += yield from self._requery_crop(claim)
        return grounder.defer_to_model(sigmoid(log_odds), margin)

    def _probe(self, images: Sequence[LazyImage], claim: Claim) -> ModelCoroutine[float]:
        prober = self.grounder.prober
        if claim.entity and claim.kind == "object":
            margin = yield from prober.compute_visibility_margin(images, claim.entity)
            if margin < 0 and claim.attribute:  # the adjective may be part of the name, as in "hot dog"
                phrase = replace(claim.entity, name=f"{claim.attribute} {claim.entity.name}")
                margin = max(margin, (yield from prober.compute_visibility_margin(images, phrase)))
            return margin
        probes = [prober.compute_claim_margin(images, claim.statement)]
        if claim.entity and claim.attribute:
            probes.append(prober.compute_attribute_margin(images, claim.entity, claim.attribute))
        return fmean((yield from gather_results(probes)))

    def _probe_alternatives(self, images: Sequence[LazyImage], claim: Claim) -> ModelCoroutine[float]:
        """Return the highest normalized margin among the attributes that exclude the claimed one."""
        assert claim.entity
        if claim not in self._alternatives:
            words = yield from self.grounder.prober.propose_alternatives(claim.entity, claim.attribute)
            self._alternatives[claim] = [
                replace(claim, statement=f"{word} {claim.entity.name}", attribute=word) for word in words
            ]
        margins = yield from gather_results(self._probe(images, other) for other in self._alternatives[claim])
        return max(map(self.grounder.normalize_claim_margin, margins), default=NEUTRAL_ALTERNATIVE_MARGIN)

    def _requery_crop(self, claim: Claim) -> ModelCoroutine[float]:
        """Return the log-odds that a probe on a crop adds."""
        grounder = self.grounder
        if not (claim.entity and self._uses_crops):
            return 0.0
        self._requery_count = max(self._requery_count, len(self.rounds)) + 1
        if self._requery_count > MAX_REQUERIES:
            return 0.0
        question, log_odds = _format_probe(claim.kind, claim.statement), self.requery_log_odds
        if grounder.benefits_from_quadrants:
            estimates = yield from gather_results(self._probe_crop(crop, claim) for crop in self._quadrants.values())
            best_estimate, name = max(zip(estimates, self._quadrants))
            purpose = f"Asks again on each quadrant. The {claim.entity.name} is most probable in this one."
            self.rounds.append(make_probe_round(name, self._quadrants[name], question, purpose))
            return log_odds + best_estimate + grounder.config.quadrant_log_odds
        if crop := (yield from crop_around_entity(grounder, self.images[0], claim.entity)):
            self.rounds.append(make_crop_round(crop, question, claim.entity))
            return log_odds + (yield from self._probe_crop(crop, claim))
        return 0.0

    def _probe_crop(self, crop: LazyImage, claim: Claim) -> ModelCoroutine[float]:
        grounder = self.grounder
        if claim.kind == "object":
            return grounder.get_claim_log_odds(grounder.config.crop_weights, (yield from self._probe([crop], claim)))
        probes = [self._probe([crop], claim), self._probe_alternatives([crop], claim)]
        margin, alternative_margin = yield from gather_results(probes)
        return grounder.config.attribute_crop_weight * (grounder.normalize_claim_margin(margin) - alternative_margin)


def _format_probe(kind: str, statement: str) -> str:
    return format_visibility_probe(statement) if kind == "object" else format_claim_probe(statement)


def verify_text(grounder: Grounder, images: Sequence[LazyImage], text: str) -> ModelCoroutine[list[Check]]:
    if not grounder.detects_visibility:
        raise CounterviewError("this model's probes do not separate present objects from absent ones")
    return (yield from ClaimVerifier(grounder, images).verify_text(text))
