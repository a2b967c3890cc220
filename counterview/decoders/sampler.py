"""Samples a token from its scores."""

import torch
from torch import Tensor

from counterview.core.query import SamplingParams

MIN_DIVISOR = 1e-30  # does not underflow in float32


def sample_token(scores: Tensor, sampling: SamplingParams, seed: int) -> Tensor:
    """Apply temperature, top-k and top-p, and sample with the Gumbel-max trick.

    Unlike a draw from the cumulative distribution, Gumbel-max gives the same token unless rounding reorders the two
    best perturbed scores. Rounding errors of the other tokens do not add up.
    """
    if sampling.temperature == 0:
        return scores.argmax()
    scores = (scores - scores.max()) / max(sampling.temperature, MIN_DIVISOR)
    if sampling.top_k and sampling.top_k < len(scores):
        scores = _apply_top_k(scores, sampling.top_k)
    if sampling.top_p is not None and sampling.top_p < 1:
        scores = _apply_top_p(scores, sampling.top_p)
    generator = torch.Generator(scores.device).manual_seed(seed)
    exponential = torch.empty_like(scores).exponential_(generator=generator)
    return (scores - exponential.clamp(min=MIN_DIVISOR).log()).argmax()


def _apply_top_k(scores: Tensor, top_k: int) -> Tensor:
    return scores.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)


def _apply_top_p(scores: Tensor, top_p: float) -> Tensor:
    probabilities, order = scores.softmax(-1).sort(descending=True)
    is_outside = probabilities.cumsum(0) - probabilities >= top_p
    return scores.masked_fill(is_outside.scatter(0, order, is_outside), -torch.inf)
