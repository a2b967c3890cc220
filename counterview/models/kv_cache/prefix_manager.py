"""Looks up or prefills the prefix of a prompt: its tokens up to the end of the last image."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor
from transformers import DynamicCache
from xxhash import xxh3_128

from counterview.core.lazy_image import LazyImage
from counterview.models.kv_cache.history_cache import HistoryCache
from counterview.models.kv_cache.packed_cache import PackedKVCache, PackedSequenceState
from counterview.models.kv_cache.prefix_cache import PrefixCache, PrefixKey
from counterview.models.model_adapter import ModelAdapter, ModelInputs, is_per_token_input
from counterview.models.processing.prompt_encoder import PromptEncoder
from counterview.models.runners.batched_prefill import MAX_PREFILL_TOKENS, BatchedPrefill
from counterview.models.runners.interface import PrefixMatch
from counterview.models.types import Prompt

_EMPTY_KEY = PrefixKey("", ())


class PrefixManager:
    """Vision encoder outputs are cached too, for prompts that put different text before the same images."""

    def __init__(
        self, adapter: ModelAdapter, encoder: PromptEncoder, cache: PrefixCache, batched_prefill: BatchedPrefill | None
    ) -> None:
        self._adapter, self._encoder, self._cache, self._batched_prefill = adapter, encoder, cache, batched_prefill
        self.history_cache = HistoryCache(encoder, cache)
        self._key_memo: LRUCache[Hashable, PrefixKey] = LRUCache(4096)  # avoids rerunning the processor on an image
        first_position = adapter.compute_position_ids({"input_ids": torch.zeros(1, 1, dtype=torch.long)})[..., 0, 0]
        empty_cache = PackedKVCache(0, is_prefix=True)
        self._empty_prefix = PackedSequenceState(empty_cache, np.empty(0, np.int64), first_position.numpy())

    def match_prefixes(self, prompts: Sequence[Prompt]) -> list[PrefixMatch[PackedSequenceState]]:
        prefixes = {_EMPTY_KEY: self._empty_prefix}  # strong references, which survive eviction during this call
        encoder_batch: dict[PrefixKey, ModelInputs] = {}

        def try_reuse_prefix(key: PrefixKey) -> bool:
            if prefix := self._cache.get(key):
                prefixes[key] = prefix
            return key in prefixes or key in encoder_batch

        def flush_encoder_batch() -> None:
            if self._batched_prefill and encoder_batch:
                prefixes.update(self._batched_prefill.create_pending_prefixes(encoder_batch))
                encoder_batch.clear()

        splits = []
        for prompt in prompts:
            if prompt.lazy_images:
                key, token_ids, inputs = self._split_image_prompt(prompt, try_reuse_prefix)
            else:
                key, token_ids, inputs = self._split_text_prompt(prompt)
            splits.append((key, tuple(token_ids[len(key.token_ids) :]), self._adapter.count_prompt_tokens(token_ids)))
            if try_reuse_prefix(key):
                continue
            if self._batched_prefill and self._batched_prefill.supports_prefix(key):
                if sum(len(queued_key.token_ids) for queued_key in (*encoder_batch, key)) > MAX_PREFILL_TOKENS:
                    flush_encoder_batch()
                encoder_batch[key] = inputs
            else:
                prefixes[key] = self._prefill_prefix(key, inputs)
        flush_encoder_batch()
        return [
            self.history_cache.extend_match(prompt, key, PrefixMatch(prefixes[key], suffix_ids, token_counts))
            for prompt, (key, suffix_ids, token_counts) in zip(prompts, splits)
        ]

    def _split_image_prompt(
        self, prompt: Prompt, try_reuse_prefix: Callable[[PrefixKey], bool]
    ) -> tuple[PrefixKey, list[int], ModelInputs]:
        """Return the prefix key, all token ids, and the model inputs, which are empty if the prefix is reused."""
        encoder, text = self._encoder, self._encoder.render_prompt(prompt)
        prefix_text, suffix_ids = text, []
        if encoder.family.shares_prefix and encoder.image_placeholder in text:
            prefix_text, _, suffix_text = text.rpartition(encoder.image_placeholder)
            suffix_ids = encoder.encode_after_image(suffix_text)
        memo_key = (prefix_text, *(image.digest for image in prompt.lazy_images))
        if (key := self._key_memo.get(memo_key)) and try_reuse_prefix(key):
            return key, [*key.token_ids, *suffix_ids], {}

        device = self._adapter.device
        inputs = encoder.build_model_inputs(text, prompt.lazy_images, device if device.type == "cuda" else None)
        token_ids = inputs["input_ids"][0].tolist()
        ends_with_suffix = bool(suffix_ids) and token_ids[-len(suffix_ids) :] == suffix_ids
        prefix_ids = token_ids[: -len(suffix_ids) if ends_with_suffix else -1]
        key = PrefixKey(_hash_images(inputs, prompt.lazy_images), tuple(prefix_ids))
        # If the processor appends ordinary text to an image, that text can merge with another suffix.
        if ends_with_suffix and encoder.vocabulary.is_added_token(prefix_ids[-1]):
            self._key_memo[memo_key] = key
        return key, token_ids, inputs

    def _split_text_prompt(self, prompt: Prompt) -> tuple[PrefixKey, list[int], ModelInputs]:
        encoder, text = self._encoder, self._encoder.render_prompt(prompt)
        token_ids, shared_text = encoder.encode_text(text), encoder.escape_control_tokens(prompt.shared_prefix).strip()
        prefix_ids = []
        if shared_text and shared_text in text:
            # The last token is excluded because it can merge with the next text.
            prefix_ids = encoder.encode_text(text[: text.index(shared_text) + len(shared_text)])[:-1]
        key = PrefixKey("", tuple(prefix_ids)) if token_ids[: len(prefix_ids)] == prefix_ids else _EMPTY_KEY
        return key, token_ids, {"input_ids": torch.tensor([token_ids])}

    def _prefill_prefix(self, key: PrefixKey, inputs: ModelInputs) -> PackedSequenceState:
        """Prefill and cache one prefix with an ordinary, unpacked forward pass."""
        adapter, length = self._adapter, len(key.token_ids)
        position_ids = adapter.compute_position_ids(inputs)
        inputs = {name: value[:, :length] if is_per_token_input(name) else value for name, value in inputs.items()}
        if encoder_output := self._cache.get(key.image_digest):
            inputs.pop("pixel_values", None)
            inputs["mm_encoder_outputs"] = {"image": encoder_output}
        elif "pixel_values" in inputs and self._encoder.family.shares_prefix:
            inputs["on_encoder_output"] = partial(self._cache.put, key.image_digest)
        dynamic_cache = DynamicCache()  # without a config, sliding-window layers keep every token
        dynamic_cache.layers += adapter.state_manager.create_cache_layers()
        adapter.forward(**inputs, position_ids=position_ids[..., :length], cache=dynamic_cache, logits_to_keep=1)

        layers = dict(enumerate(dynamic_cache.layers))
        recurrent_states = {index: layers.pop(index).extract_state(0) for index in adapter.state_manager.layer_indices}
        kv_cache = PackedKVCache(length, is_prefix=True)
        kv_cache.kv_tensors = {
            index: (layer.keys, layer.values) for index, layer in layers.items() if layer.is_initialized
        }
        kv_cache.commit(np.arange(length))
        next_position_id = position_ids[..., 0, length].numpy().copy()
        prefix = PackedSequenceState(
            kv_cache, np.arange(length), next_position_id, recurrent_states, prefix_token_ids=np.array(key.token_ids)
        )
        self._cache.put(key, prefix)
        return prefix


def _hash_images(inputs: ModelInputs, images: Sequence[LazyImage]) -> str:
    """Single-color images are hashed after processing, so that black views of different sizes can share a prefix."""
    is_blank = all(image.pixels.getcolors(1) for image in images)
    digest = xxh3_128(b"" if is_blank else " ".join(image.digest for image in images).encode())
    for name, value in inputs.items():
        if not is_per_token_input(name):
            is_tensor = isinstance(value, Tensor)
            digest.update(f"{name}{value.shape if is_tensor else value}".encode())
            if is_tensor and (is_blank or "pixel" not in name):
                digest.update(value.cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
