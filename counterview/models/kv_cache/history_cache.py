"""Caches the earlier turns of a chat as a longer prefix, so that each turn prefills only its new tokens.

This needs no extra forward pass: the pass that prefills a prompt gets one more request, which ends with the history.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from counterview.models.kv_cache.packed_cache import PackedSequenceState
from counterview.models.kv_cache.prefix_cache import PrefixCache, PrefixKey
from counterview.models.processing.prompt_encoder import SENTINEL, PromptEncoder
from counterview.models.runners.interface import ExtendRequest, PrefixMatch
from counterview.models.types import Prompt

MIN_NEW_HISTORY_TOKENS = 32  # fewer do not justify copying the prefix


@dataclass(frozen=True)
class PendingHistoryPrefix:
    """A history that will be cached when a sequence reaches its end."""

    key: PrefixKey
    superseded_key: PrefixKey | None  # the same chat at an earlier turn
    remaining_ids: tuple[int, ...]

    def is_completed_by(self, token_ids: tuple[int, ...]) -> bool:
        return token_ids[: len(self.remaining_ids)] == self.remaining_ids

    def consume_tokens(self, token_ids: tuple[int, ...]) -> "PendingHistoryPrefix | None":
        """Return the remainder after `token_ids`, or None if they complete the history or diverge from it."""
        consumed_ids, remaining_ids = self.remaining_ids[: len(token_ids)], self.remaining_ids[len(token_ids) :]
        return replace(self, remaining_ids=remaining_ids) if remaining_ids and token_ids == consumed_ids else None


class HistoryCache:
    def __init__(self, encoder: PromptEncoder, cache: PrefixCache) -> None:
        self._encoder, self._cache = encoder, cache

    def extend_match(
        self, prompt: Prompt, base_key: PrefixKey, match: PrefixMatch[PackedSequenceState]
    ) -> PrefixMatch[PackedSequenceState]:
        """Extend `match`, which ends at the prefix `base_key`, over the longest cached part of the history."""
        if not (history_ids := self._get_history_ids(prompt, match.pending_ids)):
            return match
        key = PrefixKey(base_key.image_digest, base_key.token_ids + history_ids)
        cached_key = self._cache.find_longest_prefix(key)
        if cached_key and len(cached_key.token_ids) > len(base_key.token_ids):
            state = self._cache.get(cached_key)
        else:
            state, cached_key = match.state, None
        cached_length = len(state.prefix_token_ids)
        if len(remaining_ids := key.token_ids[cached_length:]) >= MIN_NEW_HISTORY_TOKENS:
            history = PendingHistoryPrefix(key, cached_key, remaining_ids)
            # All prompt variants with this history share one state.
            state = self._cache.live_prefixes.setdefault(history, replace(state, prefix=state, pending_history=history))
        return PrefixMatch(state, match.pending_ids[cached_length - len(base_key.token_ids) :], match.token_counts)

    def get_history_requests(
        self, requests: Sequence[ExtendRequest[PackedSequenceState]]
    ) -> dict[ExtendRequest[PackedSequenceState], PendingHistoryPrefix]:
        """For each pending history that `requests` complete, return a request that ends exactly with it."""
        return {
            (state, history.remaining_ids): history
            for state, token_ids in requests
            if (history := state.pending_history) and history.is_completed_by(token_ids)
        }

    def store_history(self, history: PendingHistoryPrefix, state: PackedSequenceState) -> None:
        nbytes = state.kv_cache.bytes_per_slot * len(state.slot_mapping)
        if self._cache.get(history.key) is None and self._cache.can_store(nbytes):
            prefix = state.copy_as_prefix(np.array(history.key.token_ids))
            self._cache.evict(history.superseded_key)
            self._cache.put(history.key, prefix)

    def _get_history_ids(self, prompt: Prompt, pending_ids: tuple[int, ...]) -> tuple[int, ...]:
        """Return the part of `pending_ids` that precedes the text of the last turn."""
        encoder = self._encoder
        if not prompt.history or len(pending_ids) <= MIN_NEW_HISTORY_TOKENS:
            return ()
        text = encoder.render_prompt(replace(prompt, text=SENTINEL, assistant_prefix="", reasoning="")).rpartition(
            SENTINEL
        )[0]
        if prompt.lazy_images and encoder.image_placeholder:
            text = text.rpartition(encoder.image_placeholder)[2]
        token_ids = encoder.encode_after_image(text) if prompt.lazy_images else encoder.encode_text(text)
        history_ids = tuple(token_ids[:-1])  # the last token can merge with the next text
        return history_ids if pending_ids[:-1][: len(history_ids)] == history_ids else ()
