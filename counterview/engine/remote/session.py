"""Keeps the distributions of one query's rounds on a served model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from counterview.core.messages import get_text
from counterview.core.query import SamplingParams
from counterview.engine.backend import NextTokenLogits
from counterview.engine.coroutines import ModelCoroutine
from counterview.engine.deferred_image import materialize_images
from counterview.engine.remote.completions import TOP_LOGPROB_COUNT, Distribution
from counterview.engine.remote.dialect import CompletionRequest
from counterview.engine.remote.server import RemoteServer
from counterview.engine.remote.vocabulary import HashedVocabulary
from counterview.models.types import Prompt, PromptTokenCounts

FIRST_LOOKAHEAD_TOKENS = 32  # of round 0's first request
MIN_LOOKAHEAD_TOKENS, MAX_LOOKAHEAD_TOKENS = 4, 128
MIN_UNCONTINUED_TOKENS = 16  # covers the short answer on a server that cannot continue
CHARACTERS_PER_TOKEN, TEMPLATE_TOKEN_COUNT = 4, 8  # for estimating the text's share of a prompt


@dataclass
class _Round:
    """Distributions are keyed by the text that precedes them, as the server tokenizes that text again."""

    distributions: dict[str, Distribution] = field(default_factory=dict)
    forced_logprobs: dict[str, dict[str, float]] = field(default_factory=dict)  # or bounds, for unlisted candidates
    prompt_token_count: int = 0
    lookahead: int = 0  # `max_tokens` of the last request
    generated_text: str | None = None  # up to the end of the last response


class RemoteSession:
    """Implements `DecodingSession`. A request generates ahead, and serves every step until the answer departs from it.

    The lookahead doubles while the answer follows a round's own tokens, and is reset when it departs.
    """

    def __init__(self, server: RemoteServer, vocabulary: HashedVocabulary, sampling: SamplingParams) -> None:
        self.is_exact = True
        self._server, self._vocabulary, self._sampling = server, vocabulary, sampling
        self._rounds: dict[Prompt, _Round] = {}

    def compute_logits(
        self, prompts: Sequence[Prompt], tokens: tuple[int, ...], committed_count: int
    ) -> ModelCoroutine[list[NextTokenLogits]]:
        yield from materialize_images(prompts)
        text = "".join(map(self._vocabulary.get_text, tokens))
        rounds = {prompt: self._rounds.setdefault(prompt, _Round()) for prompt in prompts}
        requests = [
            CompletionRequest(prompt, text, self._choose_lookahead(prompt, text, len(tokens), prompt == prompts[0]))
            for prompt, round_ in rounds.items()
            if text not in round_.distributions
        ]
        for request, completion in zip(requests, (yield from self._server.complete_requests(requests))):
            round_ = rounds[request.prompt]
            round_.lookahead, round_.generated_text = request.max_tokens, text
            round_.prompt_token_count = round_.prompt_token_count or max(0, completion.prompt_token_count - len(tokens))
            for distribution in completion.distributions:
                round_.distributions.setdefault(round_.generated_text, distribution)
                round_.generated_text += distribution.token

        outputs, first_tokens = [], rounds[prompts[0]].distributions[text].logprobs
        for prompt in prompts:
            distribution, forced = rounds[prompt].distributions[text], rounds[prompt].forced_logprobs.get(text, {})
            logprobs = dict.fromkeys(first_tokens, distribution.bound) | forced | distribution.logprobs
            token_counts = _estimate_token_counts(prompt, rounds[prompt].prompt_token_count)
            logits = self._vocabulary.build_logits(logprobs) + (distribution.normalizer or 0.0)
            outputs.append(NextTokenLogits(logits, token_counts))
        return outputs

    def resolve_candidates(
        self, prompts: Sequence[Prompt], tokens: tuple[int, ...], mask: Tensor, needs_raw_logits: bool
    ) -> ModelCoroutine[Tensor]:
        sampling, is_fused = self._sampling, len(set(prompts)) > 1
        if not (is_fused or sampling.temperature):
            return mask
        text = "".join(map(self._vocabulary.get_text, tokens))
        distributions = {prompt: self._rounds[prompt].distributions[text] for prompt in prompts}
        sources = [distributions[prompts[0]]] if prompts[0].response_schema or mask.all() else distributions.values()
        token_ids = {token: self._vocabulary.get_id(token) for source in sources for token in source.logprobs}
        candidates = {token: index for token, index in token_ids.items() if mask[index]}
        if not candidates:  # a rule allows only unlisted tokens
            candidates = {token: token_ids[token] for token in distributions[prompts[0]].logprobs}
        resolved = torch.zeros_like(mask)
        resolved[list(candidates.values())] = True

        # If even round 0's last listed token is a candidate, unlisted ones may be too.
        first_logprobs = distributions[prompts[0]].logprobs
        is_truncated = mask.sum() > len(candidates) or (
            len(first_logprobs) > 1 and first_logprobs.keys() <= candidates.keys()
        )
        is_within_top_k = not is_fused and (sampling.top_k or TOP_LOGPROB_COUNT + 1) <= len(first_logprobs)
        if (is_truncated and not is_within_top_k) or (is_fused and not distributions[prompts[0]].is_reported):
            self.is_exact = False
        if needs_raw_logits and any(each.normalizer is None for each in distributions.values()):
            self.is_exact = False
        if len(candidates) > 1:
            requests = [
                CompletionRequest(prompt, text, forced_token=token)
                for prompt, distribution in distributions.items()
                for token in candidates
                if token not in distribution.logprobs
            ]
            yield from self._force_tokens(requests, should_request=not is_truncated)
        return resolved

    def _force_tokens(self, requests: Sequence[CompletionRequest], should_request: bool) -> ModelCoroutine[None]:
        """Store each token's log-probability if the server reports it, and otherwise its round's bound."""
        completions = (yield from self._server.complete_requests(requests)) if should_request else []
        logprobs = {request: completion.forced_logprob for request, completion in zip(requests, completions)}
        for request in requests:
            round_, text = self._rounds[request.prompt], request.generated_text
            if (logprob := logprobs.get(request)) is None:
                logprob, self.is_exact = round_.distributions[text].bound, False
            round_.forced_logprobs.setdefault(text, {})[request.forced_token or ""] = logprob

    def _choose_lookahead(self, prompt: Prompt, text: str, token_count: int, is_first_round: bool) -> int:
        round_, remaining_count = self._rounds[prompt], self._sampling.max_new_tokens - token_count
        if not self._server.dialect.can_continue:
            return max(remaining_count, MIN_UNCONTINUED_TOKENS)
        if prompt.response_schema and not text:
            return remaining_count if is_first_round else 1
        if text == round_.generated_text:
            lookahead = min(max(2 * round_.lookahead, MIN_LOOKAHEAD_TOKENS), MAX_LOOKAHEAD_TOKENS)
        elif not is_first_round:
            lookahead = 1 if text else MIN_LOOKAHEAD_TOKENS  # enough for most short answers
        else:
            lookahead = (
                MIN_LOOKAHEAD_TOKENS if round_.lookahead or self._sampling.temperature else FIRST_LOOKAHEAD_TOKENS
            )
        free_count = self._server.card.context_length - round_.prompt_token_count - token_count
        return max(1, min(lookahead, remaining_count, free_count))


def _estimate_token_counts(prompt: Prompt, total: int) -> PromptTokenCounts:
    """A server reports only the total. M3ID reads the other two."""
    text_count, last_turn_count = (
        len(text) // CHARACTERS_PER_TOKEN + TEMPLATE_TOKEN_COUNT for text in (prompt.all_text, get_text(prompt.text))
    )
    return PromptTokenCounts(total, text_count, last_turn_count)
