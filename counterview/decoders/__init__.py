"""The token loop that fuses rounds, with its scores, candidate rules and sampler."""

from counterview.decoders import candidate_rules as candidate_rules
from counterview.decoders import scores as scores
from counterview.decoders.fusion import (
    CANDIDATE_RULES,
    SCORES,
    Logits,
    LogitsFusion,
    register_candidate_rule,
    register_score,
)

__all__ = ["CANDIDATE_RULES", "SCORES", "Logits", "LogitsFusion", "register_candidate_rule", "register_score"]
