"""Selects the packed runner if it passes a logit parity check against an uncached forward pass."""

import warnings
from typing import Any

import torch
from PIL import Image

from counterview.core.errors import CounterviewError
from counterview.core.lazy_image import LazyImage
from counterview.core.query import Turn
from counterview.models.attention.backend import ATTENTION_IMPLEMENTATION
from counterview.models.attention.masks import SUPPORTED_LAYER_TYPES
from counterview.models.cuda_graphs import capture
from counterview.models.families import FAMILIES
from counterview.models.model_adapter import ModelAdapter, is_per_token_input
from counterview.models.processing.prompt_encoder import PromptEncoder
from counterview.models.runners.packed_runner import PackedModelRunner
from counterview.models.runners.sequential_runner import SequentialModelRunner
from counterview.models.transformers_compat import get_attention_implementation
from counterview.models.types import Prompt

PARITY_CHECK_CACHE_BYTES = 2**31


def create_model_runner(
    adapter: ModelAdapter, encoder: PromptEncoder, cache_bytes: int, compile: bool
) -> PackedModelRunner | SequentialModelRunner:
    incompatibility = get_packing_incompatibility(adapter.config)
    if not (reason := incompatibility or _get_parity_failure(adapter, encoder)):
        can_capture = adapter.is_on_one_device and not adapter.state_manager.layer_indices
        capturer = capture.create_graph_capturer(adapter.device) if can_capture else None
        return PackedModelRunner(adapter, encoder, cache_bytes, compile, capturer)
    message = f"this {adapter.config.model_type} model requires the slower sequential runner: {reason}"
    if compile:
        raise CounterviewError(f"compile=True is not supported, because {message}")
    runner = SequentialModelRunner(adapter, encoder)
    if not incompatibility:
        warnings.warn(message, stacklevel=2)
    return runner


def get_packing_incompatibility(config: Any) -> str | None:
    """Return the reason, if `config` shows one, that sequences cannot be packed into one forward pass."""
    text_config = config.get_text_config(decoder=True)
    is_encoder_decoder = config.is_encoder_decoder or text_config.is_encoder_decoder
    if is_encoder_decoder or getattr(text_config, "cross_attention_layers", None):
        return "it has cross-attention"
    if unsupported_types := set(getattr(text_config, "layer_types", None) or ()) - set(SUPPORTED_LAYER_TYPES):
        return f"it has {min(unsupported_types)} layers"
    if any(rope_type in str(getattr(text_config, "rope_parameters", "")) for rope_type in ("longrope", "'dynamic'")):
        return "its RoPE scaling depends on the longest sequence in the batch"
    if (implementation := get_attention_implementation(text_config)) not in ("sdpa", "eager", ATTENTION_IMPLEMENTATION):
        return f"{implementation} does not accept a custom attention mask"
    return None


def _get_parity_failure(adapter: ModelAdapter, encoder: PromptEncoder) -> str | None:
    try:
        relative_error = _measure_packing_error(adapter, encoder)
    except (CounterviewError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return f"a packed forward pass fails with {type(error).__name__}: {error}"
    if relative_error <= adapter.parity_tolerance:
        return None
    return f"its packed logits have a relative error of {relative_error:.1%}"


def _measure_packing_error(adapter: ModelAdapter, encoder: PromptEncoder) -> float:
    """Pack two sequences, and return the relative logit error of the second, which must ignore the first.

    A vision encoder can take seconds, so a family in `FAMILIES` is checked on text alone.
    """
    image = Image.radial_gradient("L").convert("RGB").resize((96, 64))
    images = () if adapter.config.model_type in FAMILIES else (LazyImage(image),)
    history = (Turn(role="user", content="Hi", images=0), Turn(role="assistant", content="Hi")) if images else ()
    other_prompt, prompt = Prompt("So?", images, history=history), Prompt("Why?", images)
    token_ids = tuple(encoder.encode_continuation("It", " is a round light")[:4])
    runner = PackedModelRunner(adapter, encoder, PARITY_CHECK_CACHE_BYTES)
    matches = map(runner.prefill_prefix, (other_prompt, prompt))
    other, first = runner.extend_sequences([(match.state, match.pending_ids) for match in matches])
    other, second = runner.extend_sequences([(other, token_ids[::-1]), (first, token_ids[:-1])])
    _, third = runner.extend_sequences([(other, token_ids[:1]), (second, token_ids[-1:])])
    actual = torch.stack([first.logits, second.logits, third.logits]).cpu()

    inputs = encoder.encode_prompt(prompt)
    for name in filter(is_per_token_input, inputs):
        suffix = token_ids if name == "input_ids" else [int(name == "attention_mask")] * len(token_ids)
        inputs[name] = torch.cat([inputs[name], inputs[name].new_tensor([suffix])], 1)
    inputs["logits_to_keep"] = inputs["input_ids"].shape[1] - torch.tensor([len(token_ids) + 1, 2, 1])
    expected = (
        adapter.select_module(inputs)(**adapter.move_inputs_to_device(inputs), use_cache=False).logits[0].float().cpu()
    )
    return float(((actual - expected).std(1) / expected.std(1)).mean())
