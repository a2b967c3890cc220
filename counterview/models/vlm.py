"""`VisionLanguageModel`, the interface between this package and the rest of Counterview."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import torch
from PIL import Image

from counterview.core.errors import CounterviewError
from counterview.core.lazy_image import LazyImage
from counterview.models.attention.image_attention import compute_image_attention
from counterview.models.loader.checkpoint import suppress_transformers_logging
from counterview.models.loader.prepacked_linear import Float16Linear, PrepackedLinear
from counterview.models.model_adapter import ModelAdapter
from counterview.models.processing.box_ops import Size
from counterview.models.processing.image_geometry import ImageGeometry
from counterview.models.processing.prompt_encoder import PromptEncoder
from counterview.models.runners.factory import create_model_runner
from counterview.models.runners.interface import ModelRunner, SequenceState
from counterview.models.runners.packed_runner import PackedModelRunner
from counterview.models.types import AttentionRequest, ImageAttention, Prompt

DEFAULT_CPU_CACHE_BYTES = 2**30
DEFAULT_GPU_CACHE_FRACTION = 0.1
MIN_IMAGE_PIXEL_LIMIT = 4_200_000


class VisionLanguageModel:
    """A transformers model with its processor and its runner.

    Args:
        model: An image-text-to-text model, optionally wrapped by PEFT or `torch.compile`.
        processor: The model's processor.
        cache_bytes: The capacity of the prefix cache. None selects a tenth of a CUDA device's memory, or 1 GiB.
        compile: Whether decoding steps run under `torch.compile`. It has no effect with `Float16Linear` layers.
        chat_template_kwargs: Default values of chat template variables.

    Raises:
        CounterviewError: The model or the processor is not supported.
    """

    def __init__(
        self,
        model: Any,
        processor: Any,
        cache_bytes: int | None = None,
        compile: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
            raise CounterviewError(f"{type(processor).__name__} lacks an image processor or a tokenizer (text-only?)")
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise CounterviewError("prompt-learning PEFT adapters are not supported; use LoRA or a similar adapter")
        self.adapter = adapter = ModelAdapter(model)
        self.device = adapter.device
        # The compiler cannot trace FBGEMM's layers, and the fragments between them take twice as long as eager mode.
        compile = compile and not any(isinstance(module, Float16Linear) for module in adapter.model.modules())
        self.context_length = adapter.context_length
        self.enter_inference_mode = adapter.enter_inference_mode
        if cache_bytes is None:
            cache_bytes = int(DEFAULT_GPU_CACHE_FRACTION * adapter.gpu_memory_bytes) or DEFAULT_CPU_CACHE_BYTES
        self.cache_bytes = cache_bytes
        self.prompt_encoder = PromptEncoder(processor, adapter.config, chat_template_kwargs)
        self.geometry = ImageGeometry(self.prompt_encoder, adapter.config)
        with adapter.enter_inference_mode(), suppress_transformers_logging():
            runner = create_model_runner(adapter, self.prompt_encoder, cache_bytes, compile)
            # Callers treat states as opaque handles, and pass them only to the runner that created them.
            self.runner = cast(ModelRunner[SequenceState], runner)
            self.prompt_encoder.template.always_thinks = self._detect_unprompted_reasoning()
        can_record_attention = isinstance(runner, PackedModelRunner) and not adapter.state_manager.has_indexed_attention
        # Whether `compute_attention` is supported.
        self.has_token_map = can_record_attention and self.geometry.has_token_map
        # Only prepacked layers run several tokens in about the time of one. In 16 bits, the other tokens of a pass
        # change its rounding enough to flip a close call.
        self.supports_speculation = (
            isinstance(runner, PackedModelRunner)
            and adapter.dtype == torch.float32
            and any(isinstance(module, PrepackedLinear) for module in adapter.model.modules())
            and not (adapter.state_manager.layer_indices or compile)
        )
        self.stop_token_ids = self._collect_stop_token_ids()

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        """Decode `token_ids`, skipping special tokens."""
        return self.prompt_encoder.vocabulary.decode_tokens(token_ids)

    def decode_token(self, token_id: int) -> str:
        """Decode one token, keeping its leading space. An incomplete UTF-8 sequence becomes U+FFFD."""
        return self.get_token_bytes(token_id).decode(errors="replace")

    def get_token_bytes(self, token_id: int) -> bytes:
        """Return the exact bytes of a token, which may be part of a UTF-8 character. An unused id has none."""
        return self.prompt_encoder.vocabulary.get_token_bytes(token_id)

    def compute_attention(self, requests: Sequence[AttentionRequest]) -> list[ImageAttention | None]:
        """Compute text-to-image attention on cached prefixes. A request whose tokens cannot be mapped yields None."""
        if not self.has_token_map:
            return [None] * len(requests)
        runner, image_token_id = cast(PackedModelRunner, self.runner), self.adapter.image_token_id
        with self.enter_inference_mode():
            return compute_image_attention(runner, self.prompt_encoder, self.geometry, image_token_id, requests)

    def get_processed_size(self, size: Size) -> Size:
        return self.geometry.get_processed_size(size)

    @cached_property
    def max_processed_pixels(self) -> int:
        """The maximum pixel count of a processed image."""
        return self.geometry.compute_max_pixels()

    @property
    def max_image_pixels(self) -> int:
        """An image with more pixels is downscaled when it is read."""
        return max(MIN_IMAGE_PIXEL_LIMIT, 4 * self.max_processed_pixels)

    @cached_property
    def prefix_bytes(self) -> int:
        """The estimated KV cache size of a prompt with one 1280×960 image."""
        inputs = self.prompt_encoder.encode_prompt(Prompt("?", (LazyImage(Image.new("RGB", (1280, 960))),)))
        config = self.adapter.text_config
        kv_head_count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        kv_width = config.hidden_size * kv_head_count // config.num_attention_heads
        return int(inputs["input_ids"].shape[1] * config.num_hidden_layers * 2 * kv_width * self.adapter.dtype.itemsize)

    def _detect_unprompted_reasoning(self) -> bool:
        """Return whether the model generates the reasoning start delimiter when the template does not supply it."""
        encoder, prompt = self.prompt_encoder, Prompt("What is 17 times 23?")
        if not encoder.template.reasoning_start or encoder.template.is_reasoning_closed(encoder.render_prompt(prompt)):
            return False
        match = self.runner.prefill_prefix(prompt)
        [state] = (
            self.runner.extend_sequences([(match.state, match.pending_ids)]) if match.pending_ids else [match.state]
        )
        token_id = int(state.logits.argmax())
        if not self.decode_token(token_id).strip():
            [state] = self.runner.extend_sequences([(state, (token_id,))])
            token_id = int(state.logits.argmax())
        first_token = self.decode_token(token_id).strip()
        is_added_token = first_token in encoder.tokenizer.get_added_vocab()
        return is_added_token and encoder.template.reasoning_start.startswith(first_token)

    def _collect_stop_token_ids(self) -> frozenset[int]:
        tokenizer, family = self.prompt_encoder.tokenizer, self.prompt_encoder.family
        token_ids = [tokenizer.eos_token_id, *map(tokenizer.get_added_vocab().get, family.end_of_turn_tokens)]
        for model in (self.adapter.model, self.adapter.text_decoder):
            eos_token_id = model.generation_config.eos_token_id
            token_ids += eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]
        return frozenset(token_id for token_id in token_ids if token_id is not None)
