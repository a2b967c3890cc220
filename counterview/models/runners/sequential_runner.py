"""The fallback runner: one sequence at a time, through the model's own generation methods.

It supports cross-attention, recurrent layers and encoder-decoder models, and shares no work between prompts.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from counterview.core.errors import CounterviewError
from counterview.core.lazy_image import LazyImage
from counterview.models.model_adapter import ModelAdapter
from counterview.models.processing.prompt_encoder import PromptEncoder
from counterview.models.runners.interface import ExtendRequest, PrefixMatch
from counterview.models.transformers_compat import run_generation_prefill, update_generation_kwargs
from counterview.models.types import Prompt

_GREEDY_OPTIONS = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "cache_implementation": None}


@dataclass(frozen=True, eq=False)
class _GenerationState:
    module: Any
    input_ids: Tensor
    model_kwargs: dict[str, Any]
    logits: Tensor


class SequentialModelRunner:
    batches_prefill = False

    def __init__(self, adapter: ModelAdapter, encoder: PromptEncoder) -> None:
        self._adapter, self._encoder = adapter, encoder
        try:
            self._check_generate_parity()
        except Exception as error:
            reason = error if isinstance(error, CounterviewError) else f"{type(error).__name__}: {error}"
            raise CounterviewError(f"{adapter.config.model_type} can't be decoded exactly: {reason}") from error

    def prefill_prefix(self, prompt: Prompt) -> PrefixMatch[_GenerationState]:
        inputs = self._adapter.move_inputs_to_device(self._encoder.encode_prompt(prompt))
        token_counts = self._adapter.count_prompt_tokens(inputs["input_ids"][0].tolist())
        states: list[_GenerationState] = []

        def prefill_only(
            module: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> Tensor:
            output = run_generation_prefill(module, input_ids, generation_config, model_kwargs)
            states.append(_create_state(module, input_ids, model_kwargs, output))
            return input_ids

        module = self._adapter.select_module(inputs)
        module.generate(**inputs, **_GREEDY_OPTIONS, max_new_tokens=1, custom_generate=prefill_only)
        if not states:
            raise CounterviewError("its generate method ignores custom_generate")
        return PrefixMatch(states[0], (), token_counts)

    def prefill_prefixes(self, prompts: Sequence[Prompt]) -> list[PrefixMatch[_GenerationState]]:
        return [self.prefill_prefix(prompt) for prompt in prompts]

    def extend_sequences(self, requests: Sequence[ExtendRequest[_GenerationState]]) -> list[_GenerationState]:
        transitions: dict[tuple[_GenerationState, int], _GenerationState] = {}
        final_states = []
        for state, token_ids in requests:
            for token_id in token_ids:
                if (state, token_id) not in transitions:
                    transitions[state, token_id] = _append_token(state, token_id)
                state = transitions[state, token_id]
            final_states.append(state)
        return final_states

    def clear(self) -> None:
        """This runner has no caches."""

    def _check_generate_parity(self) -> None:
        """Interleave two sequences and compare one with `generate`, which detects state stored on the model."""
        image = Image.radial_gradient("L").convert("RGB")
        prompt = Prompt("What is this?", (LazyImage(image),))
        other_prompt = Prompt("Say what this wide picture shows.", (LazyImage(image.resize((384, 128))),))
        reference = self._adapter.model.generate(
            **self._adapter.move_inputs_to_device(self._encoder.encode_prompt(prompt)),
            **_GREEDY_OPTIONS,
            max_new_tokens=3,
            min_new_tokens=3,
            output_logits=True,
            return_dict_in_generate=True,
        )
        state, other_state = self.prefill_prefix(prompt).state, self.prefill_prefix(other_prompt).state
        tolerance = 16 * torch.finfo(self._adapter.dtype).eps ** 0.75
        for token_id, expected in zip(reference.sequences[0, -3:].tolist(), reference.logits):
            if not torch.allclose(state.logits, expected[0].to(state.logits), rtol=tolerance, atol=tolerance):
                raise CounterviewError("its logits differ from those of generate when sequences are interleaved")
            other_state, state = self.extend_sequences([(other_state, (token_id,)), (state, (token_id,))])


def _append_token(state: _GenerationState, token_id: int) -> _GenerationState:
    model_kwargs = dict(state.model_kwargs)
    if "cache" in model_kwargs:
        model_kwargs["cache"] = copy.deepcopy(model_kwargs["cache"])
    input_ids = torch.cat([state.input_ids, state.input_ids.new_tensor([[token_id]])], dim=1)
    new_length = 1 if model_kwargs.get("use_cache") else None
    inputs = state.module.prepare_inputs_for_generation(input_ids, next_sequence_length=new_length, **model_kwargs)
    return _create_state(state.module, input_ids, model_kwargs, state.module(**inputs, return_dict=True))


def _create_state(module: Any, input_ids: Tensor, model_kwargs: dict[str, Any], output: Any) -> _GenerationState:
    model_kwargs = update_generation_kwargs(module, output, model_kwargs)
    return _GenerationState(module, input_ids, model_kwargs, output.logits[0, -1].float().cpu())
