"""Turns a local model's operations (prefill, extend, score) into work items."""

from collections import Counter
from collections.abc import Sequence

import torch

from counterview.engine.coroutines import ExecutionMode, ModelCoroutine, WorkItem, submit_work
from counterview.engine.deferred_image import materialize_images
from counterview.engine.ngram_drafter import NgramDrafter
from counterview.models.runners.interface import ExtendRequest, PrefixMatch, SequenceState
from counterview.models.types import Prompt
from counterview.models.vlm import VisionLanguageModel

PREFILL_CHUNK_TOKENS = 256  # of a long text, the tokens in one work item
MIN_PREEMPTIBLE_CHARACTERS = 1000
MAX_SPECULATIVE_BATCH_TOKENS = 6  # up to this size, a pass on a CPU is bound by reading the weights


class ModelOps:
    def __init__(self, model: VisionLanguageModel) -> None:
        self.model = model
        self.drafter = NgramDrafter() if model.supports_speculation else None

    def prefill_prompts(self, prompts: Sequence[Prompt], batched: bool = False) -> ModelCoroutine[list[PrefixMatch]]:
        """Look up or compute each prompt's cacheable prefix. With `batched`, short prompts share forward passes."""
        yield from materialize_images(prompts)
        short_mode = ExecutionMode.BATCHED if batched else ExecutionMode.UNBATCHED
        modes = [ExecutionMode.PREEMPTIBLE if _is_long(prompt) else short_mode for prompt in prompts]
        return (yield from submit_work(WorkItem(self._prefill, prompt, mode) for prompt, mode in zip(prompts, modes)))

    def extend_sequences(self, requests: Sequence[ExtendRequest]) -> ModelCoroutine[list[SequenceState]]:
        """Return each sequence's state after its new tokens."""
        return [states[0] for states in (yield from self.extend_with_draft(requests, ()))]

    def extend_with_draft(
        self, requests: Sequence[ExtendRequest], drafted: tuple[int, ...]
    ) -> ModelCoroutine[list[list[SequenceState]]]:
        """Return each sequence's state after its new tokens, and after each drafted token that the pass had room for.

        Long inputs are submitted in chunks.
        """
        results, remainders = [[state] for state, _ in requests], [tokens for _, tokens in requests]
        while any(remainders):
            items = {
                index: WorkItem(
                    self._extend,
                    (state, tokens[:PREFILL_CHUNK_TOKENS], drafted if len(tokens) <= PREFILL_CHUNK_TOKENS else ()),
                    token_count=min(len(tokens), PREFILL_CHUNK_TOKENS),
                    locality=len(tokens) > 1 and state,
                )
                for index, ([state, *_], tokens) in enumerate(zip(results, remainders))
                if tokens
            }
            for index, states in zip(items, (yield from submit_work(items.values()))):
                results[index] = states
            remainders = [tokens[PREFILL_CHUNK_TOKENS:] for tokens in remainders]
        return results

    def score_continuations(
        self, matches: Sequence[PrefixMatch], continuations: Sequence[tuple[int, ...]]
    ) -> ModelCoroutine[list[list[float]]]:
        """Return the log-probability of each token. Continuations of one prompt share its pending tokens."""
        share_counts = Counter(matches)
        items = (
            WorkItem(
                self._score,
                (match, tokens),
                token_count=len(match.pending_ids) // share_counts[match] + len(tokens),
                locality=match.state,
            )
            for match, tokens in zip(matches, continuations)
        )
        return (yield from submit_work(items))

    def _prefill(self, prompts: list[Prompt]) -> list[PrefixMatch]:
        return self.model.runner.prefill_prefixes(prompts)

    def _extend(
        self, requests: list[tuple[SequenceState, tuple[int, ...], tuple[int, ...]]]
    ) -> list[list[SequenceState]]:
        max_drafted = max(0, MAX_SPECULATIVE_BATCH_TOKENS // len(requests) - 1)
        paths = [
            [(state, tokens + drafted[:end]) for end in range(len(drafted[:max_drafted]) + 1)]
            for state, tokens, drafted in requests
        ]
        states = iter(self.model.runner.extend_sequences([request for group in paths for request in group]))
        return [[next(states) for _ in group] for group in paths]

    def _score(self, pairs: list[tuple[PrefixMatch, tuple[int, ...]]]) -> list[list[float]]:
        requests = [
            (match.state, match.pending_ids + tokens[:end]) for match, tokens in pairs for end in range(len(tokens))
        ]
        states = iter(self.model.runner.extend_sequences(requests))
        logprobs = [[next(states).logits.log_softmax(-1)[token] for token in tokens] for _, tokens in pairs]
        return [torch.stack(row).tolist() if row else [] for row in logprobs]


def _is_long(prompt: Prompt) -> bool:
    """A shared prefix is computed once for many prompts, so it does not count."""
    return len(prompt.lazy_images) > 1 or (
        not prompt.shared_prefix and len(prompt.all_text) > MIN_PREEMPTIBLE_CHARACTERS
    )
