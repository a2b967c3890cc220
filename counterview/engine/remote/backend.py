"""The backend for a model behind an OpenAI-compatible server."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NoReturn

import torch
from PIL import Image
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from counterview.core.errors import CounterviewError
from counterview.core.messages import append_suffix
from counterview.core.query import SamplingParams
from counterview.core.remote_model import RemoteModel
from counterview.engine.backend import NormalizedBox, Size
from counterview.engine.config import SchedulerConfig
from counterview.engine.coroutines import ModelCoroutine, gather_results
from counterview.engine.remote.completions import Distribution
from counterview.engine.remote.dialect import CompletionRequest
from counterview.engine.remote.server import RemoteServer
from counterview.engine.remote.session import RemoteSession
from counterview.engine.remote.vocabulary import STOP_TOKEN_ID, HashedVocabulary, split_words
from counterview.models.types import AttentionRequest, ImageAttention, Prompt


class RemoteBackend:
    """Implements `Backend`. The server's preprocessing is unknown, so images are sent at their own size."""

    scheduler_config = SchedulerConfig()
    preemption_points = ()
    device = torch.device("cpu")
    stop_token_ids = frozenset({STOP_TOKEN_ID})
    supports_attention = False
    has_full_logits = False
    enforces_schemas = True

    def __init__(self, model: RemoteModel, template_options: Mapping[str, Any]) -> None:
        _reject_thinking(template_options)
        self.model, self.name, self._template_options = model, model.name, dict(template_options)
        self._server, self._vocabulary = RemoteServer(model, template_options), HashedVocabulary()
        self.context_length = self._server.card.context_length
        self.max_processed_pixels = self.max_image_pixels = model.max_image_pixels
        self.images_per_batch = model.max_concurrency

    def describe(self) -> dict[str, str | None]:
        """It omits the URL, so that a run can resume on another replica."""
        card = self._server.card
        return {"type": "remote", "server": card.owner or None, "revision": card.root or None}

    def compute_fingerprint(self) -> str:
        model, card = self.model, self._server.card
        metadata = {key: value for key, value in card.metadata.items() if key != "n_ctx"}
        identity = model.redacted_url, model.name, model.max_image_pixels, card.root, metadata, self._template_options
        return xxh3_64_hexdigest(repr(identity).encode())

    def enter_inference_mode(self) -> AbstractContextManager[object]:
        return torch.no_grad()

    def clear_caches(self) -> None:
        """Only the server caches the model's outputs."""

    def get_processed_size(self, size: Size) -> Size:
        return size

    def get_visible_box(self, size: Size) -> NormalizedBox:
        return 0, 0, 1, 1

    def pad_for_center_crop(self, image: Image.Image) -> Image.Image:
        return image

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        return "".join(map(self._vocabulary.get_text, tokens))

    def get_token_text(self, token: int) -> str:
        return self._vocabulary.get_text(token)

    def get_token_bytes(self, token: int) -> bytes:
        return self._vocabulary.get_text(token).encode()

    def encode_continuation(self, prefix: str, text: str) -> list[int]:
        return list(map(self._vocabulary.get_id, split_words(text)))

    def get_grammar_tokenizer(self) -> NoReturn:
        raise CounterviewError("a served model has no local tokenizer; its server enforces a response schema")

    def render_prompt(self, prompt: Prompt) -> str:
        """The chat template is on the server. This text only ends as it does, with or without whitespace."""
        separator = "" if self._server.dialect.starts_with_space else "\n"
        return f"{prompt.all_text}\nAssistant:{separator}{prompt.assistant_prefix}"

    def get_reasoning_terminator(self, prompt: Prompt) -> str | None:
        _reject_thinking(dict(prompt.template_options))
        return None

    def validate_prompt_length(self, prompt: Prompt) -> ModelCoroutine[None]:
        """The server validates it."""
        yield from ()

    def create_session(self, sampling: SamplingParams | None = None) -> RemoteSession:
        return RemoteSession(self._server, self._vocabulary, sampling or SamplingParams())

    def compute_next_logits(self, prompts: Sequence[Prompt]) -> ModelCoroutine[list[Tensor]]:
        completions = yield from self._server.complete_requests(map(self._build_probe, prompts))
        return [self._vocabulary.build_logits(completion.distributions[0].logprobs) for completion in completions]

    def compute_token_logprobs(self, pairs: Sequence[tuple[Prompt, str]]) -> ModelCoroutine[list[list[float]]]:
        """Return one log-probability per word. Each takes at least one request."""

        def score_text(prompt: Prompt, text: str) -> ModelCoroutine[list[float]]:
            words = split_words(text)
            scores = (self._score_word(prompt, "".join(words[:index]), word) for index, word in enumerate(words))
            return (yield from gather_results(scores))

        return (yield from gather_results(score_text(*pair) for pair in pairs))

    def compute_attention(self, request: AttentionRequest) -> ModelCoroutine[ImageAttention | None]:
        yield from ()
        return None

    def _build_probe(self, prompt: Prompt) -> CompletionRequest:
        """If the server cannot continue a reply, the reply's start goes at the end of the user's turn."""
        if prompt.assistant_prefix and not self._server.dialect.can_continue:
            text = append_suffix(prompt.text, f"\n\n{prompt.assistant_prefix}")
            prompt = replace(prompt, text=text, assistant_prefix="")
        return CompletionRequest(prompt)

    def _score_word(self, prompt: Prompt, preceding_text: str, word: str) -> ModelCoroutine[float]:
        """Follow the longest listed token that starts the word. An unlisted remainder is forced, or else bounded."""
        total = 0.0
        while word:
            request = CompletionRequest(prompt, preceding_text)
            [completion] = yield from self._server.complete_requests([request])
            distribution = completion.distributions[0]
            if not (token := _find_longest_prefix(distribution, word)):
                [forced] = yield from self._server.complete_requests([replace(request, forced_token=word)])
                return total + (distribution.bound if forced.forced_logprob is None else forced.forced_logprob)
            total += distribution.logprobs[token]
            preceding_text, word = preceding_text + token, word[len(token) :]
        return total


def _find_longest_prefix(distribution: Distribution, word: str) -> str:
    """A lone space does not count, as a tokenizer joins it to the word."""
    tokens = (token for token in distribution.logprobs if word.startswith(token) and (token.strip() or token == word))
    return max(tokens, key=len, default="")


def _reject_thinking(template_options: Mapping[str, Any]) -> None:
    if template_options.get("enable_thinking"):
        raise CounterviewError("enable_thinking is not supported with a RemoteModel")
