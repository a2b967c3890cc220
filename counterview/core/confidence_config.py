"""The weights that turn a model's probabilities into an answer's confidence."""

import math
from typing import Annotated

from pydantic import Field

from counterview.core.schema import StrictModel

MIN_PROBABILITY = 1e-3  # bounds log-odds, so that one certain signal cannot outweigh all others

Weight = Annotated[float, Field(ge=-1000, le=1000)]
LinearMap = tuple[Weight, Weight]  # slope and intercept


class ConfidenceConfig(StrictModel):
    """The defaults were fitted on validation questions with SmolVLM-500M and SmolVLM-256M.

    Each pair is the slope and the intercept of a map to log-odds.

    Attributes:
        enabled: False skips the short answer. Only a check then gives a confidence.
        agreeing: Applies to the log-odds of the short answer, if the answer states it.
        disagreeing: Applies to the same log-odds, if the answer says something else.
        description: Applies to the logit margin of a probe on a short description.
        calibration: Applies to the log-odds of the result. `counterview calibrate` fits it.
        field_probe: Applies to the logit margin of the probe on a boolean field of a structured answer.
        field_agreeing: As `agreeing`, for the short answer to the question on another field.
        field_disagreeing: As `disagreeing`, likewise.
        field_token_weight: Scales the log-odds of a field's tokens, which are added to those of its probe.
        field_tokens_only: Applies to the same log-odds, for a field that has no probe.
        max_description_tokens: A longer description has no confidence.
    """

    enabled: bool = True
    agreeing: LinearMap = (0.55, -0.35)
    disagreeing: LinearMap = (0.1, -0.9)
    description: LinearMap = (0.3, 0.0)
    calibration: LinearMap = (1.0, 0.0)
    field_probe: LinearMap = (0.5, 0.15)
    field_agreeing: LinearMap = (0.3, 0.45)
    field_disagreeing: LinearMap = (0.0, -0.5)
    field_token_weight: Weight = 0.12
    field_tokens_only: LinearMap = (0.28, 0.0)
    max_short_answer_tokens: int = Field(default=8, ge=1, le=256)
    max_description_tokens: int = Field(default=64, ge=0)


def apply_linear_map(weights: LinearMap, evidence: float) -> float:
    return weights[0] * evidence + weights[1]


def sigmoid(x: float) -> float:
    return (1 + math.tanh(x / 2)) / 2


def get_log_odds(probability: float) -> float:
    probability = min(max(probability, MIN_PROBABILITY), 1 - MIN_PROBABILITY)
    return math.log(probability / (1 - probability))
