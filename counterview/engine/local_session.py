"""Keeps the sequence states of one query's rounds on a local model."""

from collections.abc import Sequence
from typing import NamedTuple

from counterview.engine.backend import NextTokenLogits
from counterview.engine.coroutines import ModelCoroutine
from counterview.engine.deferred_image import materialize_images
from counterview.engine.model_ops import MAX_SPECULATIVE_BATCH_TOKENS, ModelOps
from counterview.models.runners.interface import ExtendRequest, SequenceState
from counterview.models.types import Prompt, PromptTokenCounts


class _CachedState(NamedTuple):
    tokens: tuple[int, ...]  # of the answer
    state: SequenceState


class LocalSession:
    """Implements `DecodingSession`. A round that starts late catches up with the answer in its prefill."""

    is_exact = True

    def __init__(self, ops: ModelOps) -> None:
        self._ops = ops
        self._latest: dict[Prompt, _CachedState] = {}
        self._committed: dict[Prompt, _CachedState] = {}  # where a rollback restarts
        self._speculated: dict[Prompt, list[_CachedState]] = {}  # after each drafted token
        self._token_counts: dict[Prompt, PromptTokenCounts] = {}

    def compute_logits(
        self, prompts: Sequence[Prompt], tokens: tuple[int, ...], committed_count: int
    ) -> ModelCoroutine[list[NextTokenLogits]]:
        yield from materialize_images(prompts)
        self._committed |= {
            prompt: cached for prompt, cached in self._latest.items() if len(cached.tokens) <= committed_count
        }
        requests: dict[Prompt, ExtendRequest] = {}
        for prompt in prompts:
            if cached := self._find_state(prompt, tokens):
                requests[prompt] = cached.state, tokens[len(cached.tokens) :]
        new_prompts = [prompt for prompt in prompts if prompt not in requests]
        matches = yield from self._ops.prefill_prompts(new_prompts, self._ops.model.runner.batches_prefill)
        for prompt, match in zip(new_prompts, matches):
            requests[prompt], self._token_counts[prompt] = (match.state, match.pending_ids + tokens), match.token_counts
        drafted = self._draft_tokens(prompts[0], tokens)
        for prompt, states in zip(requests, (yield from self._ops.extend_with_draft(list(requests.values()), drafted))):
            self._latest[prompt], *speculated = (_CachedState(tokens + drafted[:n], s) for n, s in enumerate(states))
            if requests[prompt][1]:
                self._speculated[prompt] = speculated
        return [NextTokenLogits(self._latest[prompt].state.logits, self._token_counts[prompt]) for prompt in prompts]

    def _draft_tokens(self, prompt: Prompt, tokens: tuple[int, ...]) -> tuple[int, ...]:
        if (drafter := self._ops.drafter) is None:
            return ()
        if prompt in self._latest and self._latest[prompt].tokens != tokens:
            drafter.record_last_token(tokens)
        return drafter.draft_tokens(tokens, MAX_SPECULATIVE_BATCH_TOKENS - 1)

    def _find_state(self, prompt: Prompt, tokens: tuple[int, ...]) -> _CachedState | None:
        """Return the cached state that covers most of `tokens`."""
        candidates = [states[prompt] for states in (self._latest, self._committed) if prompt in states]
        candidates += self._speculated.get(prompt, ())
        matches = (cached for cached in candidates if cached.tokens == tokens[: len(cached.tokens)])
        return max(matches, key=lambda cached: len(cached.tokens), default=None)
