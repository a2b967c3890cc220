"""VACoDe's selector."""

from dataclasses import replace

import torch

from counterview.agents.selectors.base import BuiltinSelector, Request, register_selector
from counterview.core.answer import Selection
from counterview.core.errors import CounterviewError
from counterview.core.query import SamplingParams
from counterview.counterfactuals.rounds import RoundSpec
from counterview.decoders.decoder import FusionDecoder, RoundInput
from counterview.engine.coroutines import ModelCoroutine


@register_selector("vacode")
class VacodeSelector(BuiltinSelector):
    """Chooses the view whose first-token distribution is farthest from round 0's."""

    def select(self, request: Request) -> ModelCoroutine[Selection]:
        if not request.prompt(None).lazy_images:
            raise CounterviewError("the vacode selector needs the image")
        prompts = [request.prompt(None), *(request.prompt(option.augmentation) for option in request.options)]
        decoder = FusionDecoder.for_prompt(request.backend, prompts[0], SamplingParams())
        decoder = replace(decoder, rounds=[RoundInput(RoundSpec(), prompt) for prompt in prompts])
        probabilities = (yield from decoder.compute_first_logits()).support.softmax(-1)
        distances = torch.linalg.vector_norm(probabilities[1:] - probabilities[0], dim=-1)
        best = int(distances.argmax())
        reason = f"It moves the first token's distribution farthest (L2 distance {distances[best]:.2f})."
        return Selection(augmentation=request.names[best], reason=reason)
