"""The built-in candidate rules. Each returns the minimum logit of a candidate."""

import math
from functools import partial

import torch
from torch import Tensor

from counterview.decoders.fusion import Logits, register_candidate_rule

register_builtin = partial(register_candidate_rule, is_plugin=False)


@register_builtin("all")
def allow_all(logits: Logits) -> Tensor:
    """Every token is a candidate."""
    return torch.tensor(-math.inf)


@register_builtin("apc")
def compute_apc_threshold(logits: Logits, beta: float) -> Tensor:
    """Adaptive plausibility constraint: tokens at least beta times as probable as the best."""
    return logits.z.amax(-1, keepdim=True) + _compute_log(beta)


@register_builtin("apc-support", reads_support=True)
def compute_support_apc_threshold(logits: Logits, beta: float, tau1: float) -> Tensor:
    """The adaptive plausibility constraint, on the maximum over the support rounds."""
    # SCI truncates after dividing by tau1, which equals scaling the cutoff by tau1.
    return logits.support.amax(0).amax(-1, keepdim=True) + _compute_log(beta) * tau1


@register_builtin("sat")
def compute_sat_threshold(logits: Logits, gamma: float) -> Tensor:
    """Sparsity adaptive truncation: the cutoff falls as the entropy rises."""
    return logits.z.amax(-1, keepdim=True) + torch.nn.functional.logsigmoid(gamma * logits.entropy)


def _compute_log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf
