"""Finds the attention heads that localize an object, from samples whose boxes are known."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from counterview.engine.backend import NormalizedBox
from counterview.grounding.grounder import get_log_attention
from counterview.grounding.heatmap import compute_overlap
from counterview.models.types import ImageAttention

LOCALIZATION_HEAD_COUNT = 24
RIDGE_PENALTY = 2.0
MAX_SAMPLE_BYTES = 4 * 2**20  # calibration keeps up to 64 samples
MIN_SAMPLE_TOKENS = 64


@dataclass(frozen=True, eq=False)
class AttentionSample:
    log_attention: Tensor  # (heads × positions, image tokens)
    boxes: Tensor  # (image tokens, 4)
    coverage: Tensor  # the fraction of each token's box that the object covers

    @classmethod
    def from_attention(cls, attention: ImageAttention, box: NormalizedBox) -> Self:
        """Keep a random subset of the image tokens that fits `MAX_SAMPLE_BYTES`, as in sampled softmax."""
        weights, boxes = attention.weights, attention.boxes
        max_tokens = max(MIN_SAMPLE_TOKENS, MAX_SAMPLE_BYTES // (4 * weights[..., 0].numel()))
        if len(boxes) > max_tokens:
            kept = torch.randperm(len(boxes), generator=torch.Generator().manual_seed(0))[:max_tokens]
            weights, boxes = weights[..., kept], boxes[kept]
        x_overlap, y_overlap = (compute_overlap(boxes[:, i], boxes[:, i + 2], box[i], box[i + 2]) for i in (0, 1))
        return cls(get_log_attention(weights), boxes, x_overlap * y_overlap)


def fit_heads(samples: Sequence[AttentionSample]) -> tuple[tuple[float, ...], tuple[int, ...]]:
    """Return weights under which all heads cover the box evenly, and the heads with most attention inside it."""
    samples = [sample for sample in samples if sample.coverage.sum() > 0]
    if not samples:
        return (), ()
    mass_inside = torch.stack([sample.log_attention.softmax(1) @ sample.coverage for sample in samples]).mean(0)
    targets = [sample.coverage / sample.coverage.sum() for sample in samples]
    weights = fit_softmax_regression([sample.log_attention for sample in samples], targets)
    if not weights.isfinite().all():
        return (), ()
    best_heads = mass_inside.argsort(descending=True)[:LOCALIZATION_HEAD_COUNT]
    return tuple(round(weight, 5) for weight in weights.tolist()), tuple(best_heads.tolist())


def fit_softmax_regression(features: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    """Minimize the ridge-penalized cross-entropy between softmax(weights @ features) and each target.

    The gradient is written out, because the caller may be in inference mode.
    """
    weights = torch.zeros(len(features[0]))
    optimizer = torch.optim.LBFGS([weights], max_iter=40, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        loss, gradient = RIDGE_PENALTY * weights @ weights, 2 * RIDGE_PENALTY * weights
        for rows, target in zip(features, targets):
            logprobs = (weights @ rows).log_softmax(0)
            loss -= target @ logprobs / len(targets)
            gradient += rows @ (logprobs.exp() - target) / len(targets)
        weights.grad = gradient
        return loss

    optimizer.step(compute_loss)
    return weights
