"""Uniform calls into a transformers model, which restore any model state that they change."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from counterview.models.families import get_family_config
from counterview.models.kv_cache.recurrent_state import RecurrentStateManager
from counterview.models.transfer import copy_to_device
from counterview.models.transformers_compat import prepare_position_ids
from counterview.models.types import PromptTokenCounts
from counterview.torch_compat import get_forward_hooks, unwrap_compiled_module

type ModelInputs = dict[str, Any]  # keyword arguments of a forward pass

_UNUSED_OUTPUTS = ("last_hidden_state", "hidden_states", "attentions")  # of the vision encoder


class ModelAdapter:
    def __init__(self, model: Any) -> None:
        model = unwrap_compiled_module(model)
        # PEFT injects its layers into the base model, so calling the base model applies the adapter.
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.config = self.model.config
        self.text_config = self.config.get_text_config(decoder=True)
        self.context_length: int = getattr(self.text_config, "max_position_embeddings", None) or 2**31
        self.image_token_id: int | None = getattr(self.config, "image_token_id", None)
        decoder_name = get_family_config(self.config).text_decoder_name
        self.text_decoder = getattr(self.model, decoder_name) if decoder_name else self.model
        self.state_manager = RecurrentStateManager(self.model, self.text_config)

        embeddings = self.model.get_input_embeddings().weight
        self.device: torch.device = torch.device("cpu") if embeddings.is_meta else embeddings.device
        self.dtype: torch.dtype = self.model.dtype
        is_cuda = self.device.type == "cuda"
        self.gpu_memory_bytes: int = torch.cuda.get_device_properties(self.device).total_memory if is_cuda else 0
        self.logits_device = self.device if is_cuda else torch.device("cpu")  # sampling needs float64, which MPS lacks
        is_full_precision = torch.finfo(self.dtype).bits >= 32 and not hasattr(self.model, "hf_quantizer")
        self.parity_tolerance = 0.005 if is_full_precision else 0.1  # std(actual - expected) / std(expected)

        self._modules = list(self.model.modules())
        self._weights = [*self.model.parameters(), *self.model.buffers()]
        self._rope_delta_modules = [module for module in self._modules if hasattr(module, "rope_deltas")]
        self.layers = [layer for module in self._modules if isinstance(module, nn.ModuleList) for layer in module]

    @contextmanager
    def enter_inference_mode(self) -> Iterator[None]:
        """Disable gradients and dropout. On exit, restore each module's `training` and `rope_deltas`."""
        training_modules = [module for module in self._modules if module.training]
        saved_rope_deltas = [module.rope_deltas for module in self._rope_delta_modules]
        try:
            for module in training_modules:
                module.training = False
            with torch.no_grad(), disable_cudnn_attention(self.device):
                yield
        finally:
            for module in training_modules:
                module.training = True
            for module, rope_deltas in zip(self._rope_delta_modules, saved_rope_deltas):
                module.rope_deltas = rope_deltas

    @property
    def is_on_one_device(self) -> bool:
        return all(weight.device == self.device for weight in self._weights)

    def get_weight_addresses(self) -> list[int]:
        return [weight.data_ptr() for weight in self._weights]

    def requires_eager_execution(self) -> bool:
        """Return whether third-party hooks or autocast are active, which a CUDA graph replay would bypass."""
        hooks = (hook for module in self._modules for hook in get_forward_hooks(module))
        has_external_hook = any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)
        return has_external_hook or torch.is_autocast_enabled(self.device.type)

    def count_prompt_tokens(self, token_ids: Sequence[int]) -> PromptTokenCounts:
        return PromptTokenCounts.from_token_ids(token_ids, self.image_token_id, self.context_length)

    def compute_position_ids(self, inputs: ModelInputs) -> Tensor:
        """Return a prompt's position ids on the CPU: (1, tokens), or (axes, 1, tokens) with multimodal RoPE."""
        return prepare_position_ids(self.text_decoder, inputs).cpu()

    def move_inputs_to_device(self, inputs: ModelInputs) -> ModelInputs:
        """Move the tensors in `inputs` to the model's device, and cast floating-point ones to its dtype."""

        def move_tensor(tensor: Tensor) -> Tensor:
            return copy_to_device(tensor, self.device).to(self.dtype if tensor.is_floating_point() else tensor.dtype)

        return {name: move_tensor(value) if isinstance(value, Tensor) else value for name, value in inputs.items()}

    def forward(self, on_encoder_output: Callable[[Any], None] | None = None, **inputs: Any) -> Tensor:
        """Run a forward pass, and return float32 logits on `logits_device`: (logits_to_keep, vocab_size).

        `on_encoder_output` receives the vision encoder's output if the model accepts that as `mm_encoder_outputs`.
        """
        output = self.select_module(inputs)(**self.move_inputs_to_device(inputs), use_cache=True)
        encoder_output = getattr(output, "image_outputs", None)
        if on_encoder_output and encoder_output and encoder_output.pooler_output is not None:
            fields = {name: None if name in _UNUSED_OUTPUTS else value for name, value in encoder_output.items()}
            on_encoder_output(type(encoder_output)(**fields))
        return output.logits[0].to(self.logits_device, torch.float32)

    def select_module(self, inputs: ModelInputs) -> Any:
        return self.model if inputs.keys() & {"pixel_values", "mm_encoder_outputs"} else self.text_decoder


def is_per_token_input(name: str) -> bool:
    """Return whether the model input `name` has one value for each prompt token."""
    return name in ("input_ids", "attention_mask") or name.endswith("token_type_ids")


@contextmanager
def disable_cudnn_attention(device: torch.device) -> Iterator[None]:
    """Disable cuDNN's SDPA backend process-wide: planning each new sequence length costs more than a forward pass."""
    # If it is already disabled, another thread may be inside this context and will restore it.
    should_restore = device.type == "cuda" and torch.backends.cuda.cudnn_sdp_enabled()
    try:
        if should_restore:
            torch.backends.cuda.enable_cudnn_sdp(False)
        yield
    finally:
        if should_restore:
            torch.backends.cuda.enable_cudnn_sdp(True)
