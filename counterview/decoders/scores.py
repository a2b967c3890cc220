"""The built-in scores. docs/methods.md gives their formulas."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from counterview.decoders.candidate_rules import compute_apc_threshold
from counterview.decoders.fusion import Logits, register_score

MAX_EXPONENT = 30.0  # M3ID's weight grows without bound; e^30 already dominates the other term

register_builtin = partial(register_score, is_plugin=False)


@register_builtin("plain", only_where=lambda logits: False)
def score_plain(logits: Logits) -> Tensor:
    """Round 0's logits, unchanged."""
    return logits.z


@register_builtin("vcd")
def score_vcd(logits: Logits, alpha: float) -> Tensor:
    """Round 0, extrapolated away from the contrast rounds."""
    return logits.z + alpha * (logits.z - logits.c)


@register_builtin("tie")
def score_tie(logits: Logits) -> Tensor:
    """The difference between round 0 and the contrast rounds."""
    return logits.z - logits.c if len(logits.contrast) else logits.z


@register_builtin("sci")
def score_sci(logits: Logits, tau1: float, tau2: float) -> Tensor:
    """The maximum over the support rounds, plus the difference from the contrast rounds."""
    return logits.support.amax(0) / tau1 + (logits.z - logits.c) / tau2


def _is_below_gate(logits: Logits, gate: float, **_: Any) -> Tensor:
    return logits.peak < gate


@register_builtin("m3id", only_where=_is_below_gate)
def score_m3id(logits: Logits, lambda_: float, gate: float) -> Tensor:
    """A contrast whose weight grows with the distance from the image, applied at low-confidence steps."""
    conditional, unconditional = logits.z.log_softmax(-1), logits.c.log_softmax(-1)
    return conditional + _is_below_gate(logits, gate) * _compute_contrast_weight(lambda_, logits.since_image) * (
        conditional - unconditional
    )


@register_builtin("m3id-sci")
def score_m3id_sci(logits: Logits, lambda_: float) -> Tensor:
    """A contrast whose weight grows with the prompt's length."""
    return logits.z + _compute_contrast_weight(lambda_, logits.text_tokens) * (logits.z - logits.c)


@register_builtin("balance")
def score_balance(logits: Logits, alpha: float) -> Tensor:
    """Round 0, plus each support round's difference from it, minus each contrast round's."""
    z = logits.z
    return z + alpha * ((logits.support - z).sum(0) - len(logits.contrast) * (logits.c - z))


def _has_close_candidates(logits: Logits, beta: float, **_: Any) -> Tensor:
    return (logits.z >= compute_apc_threshold(logits, beta)).sum(-1, keepdim=True) > 1


@register_builtin("blend", only_where=_has_close_candidates)
def score_blend(logits: Logits, alpha: float, delta: float, beta: float) -> Tensor:
    """Redistributes the probability of round 0's close candidates, toward the support and away from the contrast."""
    z, others = logits.z, logits.support[1:]
    fused = z + delta * (z - logits.c) + (alpha * (others.mean(0) - z) if len(others) else 0)
    is_close = z >= compute_apc_threshold(logits, beta)
    close_mass = z.masked_fill(~is_close, -torch.inf).logsumexp(-1, keepdim=True)
    return torch.where(is_close, fused.masked_fill(~is_close, -torch.inf).log_softmax(-1) + close_mass, z)


@register_builtin("evidence")
def score_evidence(logits: Logits, alpha: float, delta: float) -> Tensor:
    """Round 0, plus the mean of the other support rounds minus the weighted contrast."""
    return logits.z + alpha * (logits.support[1:].mean(0) - delta * logits.c) if len(logits.support) > 1 else logits.z


def _compute_contrast_weight(rate: float, t: int | Tensor) -> Tensor:
    return (rate * torch.as_tensor(t)).clamp(max=MAX_EXPONENT).expm1()
