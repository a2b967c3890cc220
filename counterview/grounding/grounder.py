"""Combines a model's probes with its calibration and a method's thresholds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from counterview.core.confidence_config import LinearMap, apply_linear_map, sigmoid
from counterview.core.grounding_config import GroundingConfig
from counterview.engine.backend import Backend
from counterview.grounding.calibration.schema import ModelCalibration
from counterview.grounding.heatmap import Heatmap
from counterview.grounding.noun_scoring import NounScorer
from counterview.grounding.prober import VisualProber


@dataclass(frozen=True, eq=False)
class Grounder:
    """Converts margins to probabilities and attention to heatmaps, and says which of them this model supports."""

    backend: Backend
    prober: VisualProber
    nouns: NounScorer
    calibration: ModelCalibration
    config: GroundingConfig

    @property
    def detects_presence(self) -> bool:
        """Whether the presence probe separates present objects from absent ones."""
        spread = self.calibration.present_margin - self.calibration.absent_margin
        return spread > 0 and spread >= self.config.min_margin_spread

    @property
    def detects_visibility(self) -> bool:
        absent, present = self.calibration.visibility_margins
        return present > absent and present - absent >= self.config.min_margin_spread

    @property
    def has_heatmaps(self) -> bool:
        calibration = self.calibration
        return bool(calibration.head_weights) and calibration.position.checked >= self.config.min_heatmap_accuracy

    @property
    def improves_presence(self) -> bool:
        """Whether the presence check beat the model's own answers on the synthetic images."""
        was_measured = self.has_heatmaps or not self.backend.has_full_logits
        return was_measured and self.calibration.presence.gain >= self.config.min_presence_gain

    @property
    def improves_position(self) -> bool:
        return self.has_heatmaps and self.calibration.position.gain >= self.config.min_position_gain

    @property
    def benefits_from_crops(self) -> bool:
        """Whether a crop around the heatmap's peak is worth a query."""
        is_low_resolution = self.backend.max_processed_pixels < self.config.max_requery_resolution
        return self.has_heatmaps and self.improves_presence and is_low_resolution

    @property
    def benefits_from_quadrants(self) -> bool:
        """A served model has no heatmap to aim a crop, so a doubtful claim is probed on every quadrant."""
        return self.improves_presence and not self.backend.has_full_logits

    def get_presence_probability(self, margin: float) -> float:
        if not self.detects_presence:
            return 0.5
        absent, present = self.calibration.absent_margin, self.calibration.present_margin
        normalized = (margin - absent) / (present - absent)
        return sigmoid(self.config.presence_slope * (normalized - self.config.presence_midpoint))

    def get_claim_log_odds(self, weights: LinearMap, margin: float) -> float:
        return apply_linear_map(weights, self.normalize_claim_margin(margin))

    def normalize_claim_margin(self, margin: float) -> float:
        absent, present = self.calibration.visibility_margins
        return (margin - absent) / (present - absent)

    def defer_to_model(self, probability: float, margin: float) -> float:
        """If the checks were not shown to improve this model, a claim that it affirms keeps its own probability."""
        return probability if self.improves_presence or margin <= 0 else max(probability, sigmoid(margin))

    def compute_heatmap(self, log_attention: Tensor, boxes: Tensor, margin: float) -> Heatmap:
        """Return the heatmap of a probed object, from `get_log_attention`'s output.

        If the object may be absent, `head_weights` drift to any salient region. The heatmap then relies more on the
        localization heads, and is sharpened.
        """
        uncertainty = 1 - self.get_presence_probability(margin)
        extent = torch.tensor(self.calibration.head_weights) @ log_attention
        peak = log_attention[list(self.calibration.localization_heads)].mean(0)
        sharpness = self.config.heatmap_sharpness + self.config.heatmap_uncertainty_sharpness * uncertainty
        weights = (sharpness * ((1 - uncertainty) * extent + uncertainty * peak)).softmax(0)
        return Heatmap.from_token_weights(weights, boxes)


def get_log_attention(weights: Tensor) -> Tensor:
    """Convert attention of (heads, positions, image tokens) to zero-mean logs of (heads × positions, image tokens)."""
    rows = weights.flatten(0, 1).clamp(min=1e-20).log()
    return rows - rows.mean(1, keepdim=True)
