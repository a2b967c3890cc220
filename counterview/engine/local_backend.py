"""The backend for a transformers model in this process."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from llguidance import LLTokenizer
from PIL import Image
from torch import Tensor

from counterview.core.errors import CounterviewError
from counterview.core.query import SamplingParams
from counterview.engine.backend import NormalizedBox, Size
from counterview.engine.config import GPU_SCHEDULER_CONFIG, SchedulerConfig
from counterview.engine.coroutines import ModelCoroutine, WorkItem, submit_work
from counterview.engine.local_session import LocalSession
from counterview.engine.model_ops import ModelOps
from counterview.models.fingerprint import compute_model_fingerprint
from counterview.models.processing.grammar_tokenizer import build_grammar_tokenizer
from counterview.models.types import AttentionRequest, ImageAttention, Prompt
from counterview.models.vlm import VisionLanguageModel

MAX_IMAGES_PER_BATCH = 8
ASSUMED_VIEWS_PER_IMAGE = 8  # for fitting a batch's prefixes into the prefix cache
TOKENIZED_CHUNK_CHARACTERS = 10_000
MAX_TOKENS_ADDED_BY_CUT = 8  # cutting a text into chunks can add a few tokens to each
PROBE_TOKEN_COUNT = 20  # an estimate of what a probe adds to its cached prefix


class LocalBackend:
    """Implements `Backend`. `revision` is the Hub commit that the model was loaded from."""

    enforces_schemas = False

    def __init__(self, model: VisionLanguageModel, revision: str | None = None) -> None:
        self.model, self.revision = model, revision
        self.device, self.stop_token_ids, self.preemption_points = (
            model.device,
            model.stop_token_ids,
            model.adapter.layers,
        )
        self.scheduler_config = SchedulerConfig() if model.device.type == "cpu" else GPU_SCHEDULER_CONFIG
        self.name = str(model.adapter.config.name_or_path)
        self._ops = ModelOps(model)
        self._grammar_tokenizer: LLTokenizer | None = None

    @property
    def context_length(self) -> int:
        return self.model.context_length

    @property
    def max_processed_pixels(self) -> int:
        return self.model.max_processed_pixels

    @property
    def max_image_pixels(self) -> int:
        return self.model.max_image_pixels

    @property
    def images_per_batch(self) -> int:
        capacity = self.model.cache_bytes // (ASSUMED_VIEWS_PER_IMAGE * self.model.prefix_bytes)
        return max(1, min(MAX_IMAGES_PER_BATCH, capacity))

    @property
    def has_full_logits(self) -> bool:
        return True

    @property
    def supports_attention(self) -> bool:
        return self.model.has_token_map

    def describe(self) -> dict[str, str | None]:
        adapter = self.model.adapter
        return {
            "type": adapter.config.model_type,
            "revision": self.revision,
            "dtype": str(adapter.dtype).removeprefix("torch."),
            "device": adapter.device.type,
        }

    def compute_fingerprint(self) -> str:
        return compute_model_fingerprint(self.model)

    def enter_inference_mode(self) -> AbstractContextManager[object]:
        return self.model.enter_inference_mode()

    def clear_caches(self) -> None:
        self.model.runner.clear()
        if self._ops.drafter:
            self._ops.drafter.clear()

    def get_processed_size(self, size: Size) -> Size:
        return self.model.get_processed_size(size)

    def get_visible_box(self, size: Size) -> NormalizedBox:
        if not self.model.geometry.has_token_map:
            return 0, 0, 1, 1
        [boxes] = self.model.geometry.compute_token_boxes([size])
        boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)]
        left, top, right, bottom = torch.cat([boxes[:, :2].amin(0), boxes[:, 2:].amax(0)]).tolist()
        return left, top, right, bottom

    def pad_for_center_crop(self, image: Image.Image) -> Image.Image:
        return self.model.geometry.pad_for_center_crop(image)

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        return self.model.decode_tokens(tokens)

    def get_token_text(self, token: int) -> str:
        return self.model.decode_token(token)

    def get_token_bytes(self, token: int) -> bytes:
        return self.model.get_token_bytes(token)

    def encode_continuation(self, prefix: str, text: str) -> list[int]:
        return self.model.prompt_encoder.encode_continuation(prefix, text)

    def get_grammar_tokenizer(self) -> LLTokenizer:
        if self._grammar_tokenizer is None:
            self._grammar_tokenizer = build_grammar_tokenizer(self.model.prompt_encoder.vocabulary, self.stop_token_ids)
        return self._grammar_tokenizer

    def render_prompt(self, prompt: Prompt) -> str:
        return self.model.prompt_encoder.render_prompt(prompt)

    def get_reasoning_terminator(self, prompt: Prompt) -> str | None:
        template = self.model.prompt_encoder.template
        return template.reasoning_end if template.is_reasoning_open(self.render_prompt(prompt)) else None

    def validate_prompt_length(self, prompt: Prompt) -> ModelCoroutine[None]:
        """Tokenize in chunks, and stop at the first chunk past the context."""
        text, token_count = prompt.all_text, 0
        for end in range(TOKENIZED_CHUNK_CHARACTERS, len(text), TOKENIZED_CHUNK_CHARACTERS):
            chunk = text[end - TOKENIZED_CHUNK_CHARACTERS : end]
            token_count += len(self.model.prompt_encoder.encode_text(chunk)) - MAX_TOKENS_ADDED_BY_CUT
            if token_count > self.context_length:
                raise CounterviewError(
                    f"the prompt has more tokens than the model's context of {self.context_length:,}"
                )
            yield []

    def create_session(self, sampling: SamplingParams | None = None) -> LocalSession:
        return LocalSession(self._ops)

    def compute_next_logits(self, prompts: Sequence[Prompt]) -> ModelCoroutine[list[Tensor]]:
        matches = yield from self._ops.prefill_prompts(prompts)
        states = yield from self._ops.extend_sequences([(match.state, match.pending_ids) for match in matches])
        return [state.logits.cpu() for state in states]

    def compute_token_logprobs(self, pairs: Sequence[tuple[Prompt, str]]) -> ModelCoroutine[list[list[float]]]:
        matches = yield from self._ops.prefill_prompts([prompt for prompt, _ in pairs])
        continuations = [tuple(self.encode_continuation(prompt.assistant_prefix, text)) for prompt, text in pairs]
        return (yield from self._ops.score_continuations(matches, continuations))

    def compute_attention(self, request: AttentionRequest) -> ModelCoroutine[ImageAttention | None]:
        yield from self._ops.prefill_prompts([request.prompt])  # so that the vision encoder is scheduled like any other
        item = WorkItem(
            self.model.compute_attention, request, token_count=PROBE_TOKEN_COUNT, locality=request.prompt.lazy_images
        )
        [attention] = yield from submit_work([item])
        return attention
