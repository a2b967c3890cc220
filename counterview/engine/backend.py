"""The interface through which selectors, checks and the decoder use a model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch
from llguidance import LLTokenizer
from PIL import Image
from torch import Tensor

from counterview.core.query import SamplingParams
from counterview.engine.config import SchedulerConfig
from counterview.engine.coroutines import ModelCoroutine
from counterview.models.types import AttentionRequest, ImageAttention, Prompt, PromptTokenCounts

type Size = tuple[int, int]  # width, height
type NormalizedBox = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class NextTokenLogits:
    """One round's output at one decoding step."""

    logits: Tensor  # (vocabulary,), float32, on any device
    token_counts: PromptTokenCounts


class DecodingSession(Protocol):
    """Computes the logits of one query's rounds. It caches their states, which only saves work."""

    @property
    def is_exact(self) -> bool:
        """Whether no fused step has depended on a logit that is only a bound."""

    def compute_logits(
        self, prompts: Sequence[Prompt], tokens: tuple[int, ...], committed_count: int
    ) -> ModelCoroutine[list[NextTokenLogits]]:
        """Return each prompt's logits after `tokens`, of which the first `committed_count` are never rolled back."""

    def resolve_candidates(
        self, prompts: Sequence[Prompt], tokens: tuple[int, ...], mask: Tensor, needs_raw_logits: bool
    ) -> ModelCoroutine[Tensor]:
        """Return the candidates that have a logit in every round, after fetching or bounding the missing logits.

        It follows `compute_logits` with the same arguments. If it returns `mask` itself, no logit has changed.
        `needs_raw_logits` says that the step compares logits across rounds, so log-probabilities are inexact.
        """


class GrammarVocabulary(Protocol):
    """What a backend also implements if its `enforces_schemas` is False."""

    def get_grammar_tokenizer(self) -> LLTokenizer:
        """Return the vocabulary over which a grammar computes token masks."""


class Backend(Protocol):
    """A model, local or served. Methods that run the model are coroutines, so the engine can batch them."""

    @property
    def scheduler_config(self) -> SchedulerConfig: ...

    @property
    def preemption_points(self) -> Sequence[torch.nn.Module]:
        """The modules before which a long forward pass can be suspended."""

    @property
    def device(self) -> torch.device:
        """Where augmentations run."""

    @property
    def context_length(self) -> int: ...

    @property
    def stop_token_ids(self) -> frozenset[int]: ...

    @property
    def max_processed_pixels(self) -> int:
        """The maximum number of pixels that the model sees of one image."""

    @property
    def max_image_pixels(self) -> int:
        """A larger image is downscaled as it is read."""

    @property
    def images_per_batch(self) -> int:
        """How many images one batch of queries may hold."""

    @property
    def has_full_logits(self) -> bool:
        """False if only the most probable tokens have logits, and each round's step costs a request."""

    @property
    def supports_attention(self) -> bool: ...

    @property
    def enforces_schemas(self) -> bool:
        """Whether the backend constrains a reply to `Prompt.response_schema` itself."""

    @property
    def name(self) -> str: ...

    def describe(self) -> dict[str, str | None]:
        """Return the model's identity, as a run records it."""

    def compute_fingerprint(self) -> str:
        """Return a key for on-disk caches, which changes with the weights and the image preprocessing."""

    def enter_inference_mode(self) -> AbstractContextManager[object]:
        """Return the context in which the engine runs a step."""

    def clear_caches(self) -> None: ...

    def get_processed_size(self, size: Size) -> Size:
        """Return the size to which the model's preprocessing resizes an image."""

    def get_visible_box(self, size: Size) -> NormalizedBox:
        """Return the part of an image that the preprocessing does not crop."""

    def pad_for_center_crop(self, image: Image.Image) -> Image.Image:
        """Pad an image so that the preprocessing crops none of it."""

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        """Return the tokens' text, without special tokens."""

    def get_token_text(self, token: int) -> str:
        """Return one token's text, with its leading space."""

    def get_token_bytes(self, token: int) -> bytes: ...

    def encode_continuation(self, prefix: str, text: str) -> list[int]:
        """Return tokens that spell `text` after `prefix`."""

    def render_prompt(self, prompt: Prompt) -> str:
        """Return the text that precedes the answer's first token."""

    def get_reasoning_terminator(self, prompt: Prompt) -> str | None:
        """Return the delimiter that ends the reasoning, or None if the model answers this prompt without any."""

    def validate_prompt_length(self, prompt: Prompt) -> ModelCoroutine[None]:
        """Raise early if the prompt's text alone exceeds the context."""

    def create_session(self, sampling: SamplingParams | None = None) -> DecodingSession:
        """`sampling` tells a remote session how far to generate ahead."""

    def compute_next_logits(self, prompts: Sequence[Prompt]) -> ModelCoroutine[list[Tensor]]:
        """Return the next-token logits after each prompt, on the host."""

    def compute_token_logprobs(self, pairs: Sequence[tuple[Prompt, str]]) -> ModelCoroutine[list[list[float]]]:
        """Return the log-probability of each token of each text, as the continuation of its `assistant_prefix`."""

    def compute_attention(self, request: AttentionRequest) -> ModelCoroutine[ImageAttention | None]:
        """Return the attention from some prompt tokens to the image, or None if it is unavailable."""
