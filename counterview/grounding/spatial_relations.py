"""Classifies an object's direction from a reference object, or from the image's center."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from counterview.core.grounding_config import GroundingConfig
from counterview.grounding.heatmap import DIRECTIONS, Heatmap
from counterview.nlp.questions.types import OPPOSITE_DIRECTIONS

HORIZONTAL = ("left", "right")


@dataclass(frozen=True)
class SpatialRelationClassifier:
    config: GroundingConfig
    subject: Heatmap
    reference: Heatmap | None = None

    @property
    def origin(self) -> tuple[float, float]:
        return self.reference.center if self.reference else (0.5, 0.5)

    def get_offset(self, direction: str) -> float:
        """Return the subject's signed offset from the origin, in a direction."""
        axis, sign = DIRECTIONS[direction]
        return sign * (self.subject.center[axis] - self.origin[axis])

    def get_penalized_offset(self, direction: str) -> float:
        """Return the offset, reduced if the subject lies mostly in another direction from the reference."""
        cross_offset = abs(self.get_offset("upper" if direction in HORIZONTAL else "left")) if self.reference else 0
        return self.get_offset(direction) - self.config.cross_axis_penalty * cross_offset

    def get_instance_mass(self, direction: str) -> float:
        """Return the subject's mass that lies clearly in a direction."""
        axis, sign = DIRECTIONS[direction]
        return self.subject.get_mass_beyond(direction, self.origin[axis] + sign * self.config.min_instance_offset)

    def verify_direction(self, direction: str, is_any_instance: bool) -> bool | None:
        """Return whether the subject, or any instance of its class, lies in a direction. None means inconclusive."""
        config, mass = self.config, self.get_instance_mass(direction)
        if is_any_instance:
            return True if mass > config.min_instance_mass else False if mass < config.max_stray_mass else None
        offset = self.get_penalized_offset(direction)
        if offset > config.min_confirming_offset:
            return True
        smaller_mass = min(mass, self.get_instance_mass(OPPOSITE_DIRECTIONS[direction]))
        is_on_both_sides = not self.reference and smaller_mass > config.min_two_sided_mass
        return False if offset < 0 and not is_on_both_sides else None

    def choose_label(self, labels: Collection[str]) -> str | None:
        """Return the best label: a direction, or "on" the reference. None means that none fits."""
        if "on" in labels and self.reference:
            # An object beside furniture stands on the floor and is lower too, so left and right are tried first.
            extended = replace(self, reference=self.reference.raise_to_power(self.config.extent_exponent))
            directions = (direction for direction in (*HORIZONTAL, "lower", "upper") if direction in labels)
            return next(filter(extended._is_detached, directions), "on")
        best = max((label for label in labels if label in DIRECTIONS), key=self.get_offset)
        return best if self.get_offset(best) > self.config.min_choice_offset else None

    def _is_detached(self, direction: str) -> bool:
        """An object on a wide reference can be far from its center."""
        config = self.config
        if self.reference and direction in HORIZONTAL:
            overhang = self.reference.get_mass_beyond(direction, self.subject.center[0])
            if overhang > config.max_overhang_fraction:
                return False
        min_offset = config.min_above_offset if direction == "upper" else config.min_detached_offset
        return self.get_offset(direction) > min_offset
