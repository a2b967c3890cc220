"""The token loop: which rounds each step needs, and how their logits become a token."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile
from typing import NamedTuple, Self

import torch
from torch import Tensor

from counterview.core.answer import Step
from counterview.core.method import FusionConfig
from counterview.core.query import SamplingParams
from counterview.core.seeds import derive_seed
from counterview.counterfactuals.rounds import RoundSpec
from counterview.decoders.detokenizer import get_stable_text, truncate_at_stop
from counterview.decoders.draft import Draft
from counterview.decoders.fusion import Logits, LogitsFusion
from counterview.decoders.grammar import GrammarMatcher
from counterview.decoders.logprobs import build_step, reject_nan
from counterview.decoders.sampler import sample_token
from counterview.engine.backend import Backend, DecodingSession
from counterview.engine.coroutines import ModelCoroutine, call_isolated, copy_to_host
from counterview.models.types import Prompt

MAX_LEADING_WHITESPACE_TOKENS = 4
SUPPRESSION_PENALTY = 1e4  # finite, so that scores which subtract logits do not produce NaN


class RoundInput(NamedTuple):
    spec: RoundSpec
    prompt: Prompt


@dataclass(frozen=True, eq=False)
class FusionDecoder:
    """Appends tokens to a `Draft`. All state is in the draft; `session` is only a cache.

    Attributes:
        rounds: Round 0 first.
        top_logprob_count: How many log-probabilities each step records; None records none.
        grammar: Masks the support rounds' logits, before the candidate set is taken.
    """

    backend: Backend
    session: DecodingSession
    sampling: SamplingParams
    rounds: Sequence[RoundInput]
    fusion: LogitsFusion
    top_logprob_count: int | None = None
    grammar: GrammarMatcher | None = None

    @classmethod
    def for_prompt(
        cls, backend: Backend, prompt: Prompt, sampling: SamplingParams, session: DecodingSession | None = None
    ) -> Self:
        """Return a decoder that runs a single round without fusion."""
        rounds = [RoundInput(RoundSpec(), prompt)]
        session = session or backend.create_session(sampling)
        return cls(backend, session, sampling, rounds, LogitsFusion(FusionConfig()))

    def with_prompt(self, prompt: Prompt) -> Self:
        """Return a decoder that shares this session, and runs a single round without fusion."""
        return replace(self, rounds=[RoundInput(RoundSpec(), prompt)], fusion=LogitsFusion(FusionConfig()))

    def generate_tokens(
        self, draft: Draft, should_stop: Callable[[Draft], bool] = lambda draft: False
    ) -> ModelCoroutine[Draft]:
        """Decode until the answer is finished, or `should_stop` is true after a token."""
        while not draft.finish_reason:
            if not self._list_grammar_tokens(draft):
                draft = yield from self._decode_token(draft)
            while forced_tokens := self._list_grammar_tokens(draft):
                draft = self._append_forced_tokens(draft, forced_tokens, changed=False)
            if should_stop(draft):
                break
        return draft

    def append_forced_text(self, draft: Draft, text: str) -> Draft:
        """Append exactly `text` without running the model. It is still subject to checks."""
        return self._append_forced_tokens(
            draft, self.backend.encode_continuation(self._get_preceding_text(draft), text)
        )

    def append_final_text(self, draft: Draft, text: str) -> Draft:
        """Finish the answer with `text`, which skips the checks."""
        separator = "" if self._get_preceding_text(draft)[-1].isspace() else " "
        draft = self.append_forced_text(draft, separator + text)
        return draft.copy_with(verified_end=len(draft.text), finish_reason=draft.finish_reason or "stop")

    def compute_logits(
        self, draft: Draft, rounds: Sequence[RoundInput], on_host: bool = True
    ) -> ModelCoroutine[Logits]:
        """Return the given rounds' logits for the draft's next token."""
        tokens = draft.tokens
        committed_count = sum(step.end <= draft.verified_end for step in draft.steps)
        outputs = yield from self.session.compute_logits([prompt for _, prompt in rounds], tokens, committed_count)
        support, contrast = (
            [output.logits for (spec, _), output in zip(rounds, outputs) if spec.role == role]
            for role in ("support", "contrast")
        )
        rows = torch.stack(support + contrast).to("cpu" if on_host else support[0].device)
        if rows.is_cpu:  # before a plug-in score is blamed for them
            reject_nan(self.backend, float(rows.amax()))
        token_counts = outputs[0].token_counts
        logits = Logits(
            support=rows[: len(support)],
            contrast=rows[len(support) :] if contrast else torch.empty(0),
            since_image=token_counts.after_image + len(tokens) + 1,
            text_tokens=token_counts.text,
            prompt_tokens=token_counts.total,
        )
        if self.grammar:
            logits.allowed = self.grammar.compute_mask(tokens, rows.shape[-1]).to(rows.device, non_blocking=True)
            logits.support.masked_fill_(~logits.allowed, -SUPPRESSION_PENALTY)
        if suppressed := [token for position, token in draft.suppressed_tokens if position == len(tokens)]:
            logits.support[:, suppressed] = logits.support.amin() - SUPPRESSION_PENALTY
        return logits

    def compute_first_logits(self) -> ModelCoroutine[Logits]:
        """Return all rounds' logits at the first step where round 0's best token is not whitespace."""
        draft = Draft()
        while True:
            logits = yield from self.compute_logits(draft, self.rounds)
            token = int(logits.z.argmax())
            if self.backend.get_token_text(token).strip() or len(draft.steps) == MAX_LEADING_WHITESPACE_TOKENS:
                return logits
            draft = draft.copy_with(steps=(*draft.steps, self._make_forced_step(token)))

    def _decode_token(self, draft: Draft) -> ModelCoroutine[Draft]:
        """Run the rounds that the candidate rule needs. Run the rest only if the token is contested."""
        position = len(list(dropwhile(lambda step: not step.token.strip(), draft.steps)))  # after leading whitespace
        rounds = [round_ for round_ in self.rounds if not (position and round_.spec.opening)]
        # A local round that has started shares round 0's forward pass. A remote one would cost a request.
        fusion, started_names = self.fusion, draft.executed_rounds if self.backend.has_full_logits else ()
        if 0 < fusion.config.fuse_tokens <= position:
            fusion, started_names = LogitsFusion(FusionConfig()), ()
        active_rounds = rounds[:1] + [
            round_
            for round_ in rounds[1:]
            if self.sampling.explain
            or round_.spec.name in started_names
            or (fusion.reads_support and round_.spec.role == "support")
        ]
        call = partial(call_isolated, is_plugin=fusion.has_plugin)

        logits = yield from self.compute_logits(draft, active_rounds, on_host=fusion.has_plugin)
        candidates = yield from call(partial(fusion.select_candidates, logits))
        if len(active_rounds) < len(rounds):
            is_contested = yield from call(partial(fusion.is_contested, logits, candidates.mask))
            if (yield from copy_to_host(is_contested)):
                active_rounds = rounds
                logits = yield from self.compute_logits(draft, rounds, on_host=fusion.has_plugin)
        if not self.backend.has_full_logits:
            prompts = [prompt for _, prompt in active_rounds]
            needs_raw_logits = len(logits.support) > 1 and (fusion.reads_support or fusion.config.score == "sci")
            mask = yield from self.session.resolve_candidates(prompts, draft.tokens, candidates.mask, needs_raw_logits)
            if mask is not candidates.mask:
                candidates = candidates._replace(mask=mask)
                logits = yield from self.compute_logits(draft, active_rounds)

        columns: dict[str, Tensor] = {"logit": logits.z}
        if len(logits.support) == sum(spec.role == "support" for spec, _ in rounds):
            columns["support"] = logits.support.amax(0)
        if len(active_rounds) == len(rounds):
            scores = columns["score"] = yield from call(partial(fusion.compute_scores, logits, candidates.mask))
            columns |= {"contrast": logits.c} if len(logits.contrast) else {}
        else:
            scores = logits.z.masked_fill(~candidates.mask, -math.inf)

        token = sample_token(scores, self.sampling, self._derive_step_seed(draft))
        step = yield from build_step(self.backend, token, scores, candidates, columns, self.top_logprob_count)
        executed = tuple(dict.fromkeys([*draft.executed_rounds, *(spec.name for spec, _ in active_rounds)]))
        return self._append_step(draft.copy_with(executed_rounds=executed, prompt_tokens=logits.prompt_tokens), step)

    def _derive_step_seed(self, draft: Draft) -> int:
        """The seed depends on the token's position, so neither a rollback nor a resume shifts later samples."""
        if not self.sampling.temperature:
            return 0
        prompt = self.rounds[0].prompt
        digests = (image.digest for image in prompt.lazy_images)
        return derive_seed(self.sampling.seed, prompt.text, *digests, len(draft.steps))

    def _get_preceding_text(self, draft: Draft) -> str:
        return self.backend.decode_tokens(draft.tokens) or self.backend.render_prompt(self.rounds[0].prompt)

    def _list_grammar_tokens(self, draft: Draft) -> list[int]:
        """Return the tokens that the grammar forces next. The next model step catches up with them in one pass."""
        if not self.grammar or draft.finish_reason:
            return []
        tokens = self.grammar.compute_forced_tokens(draft.tokens)
        # Only a model step counts the prompt's tokens, so even a constant answer needs one.
        is_constant = not draft.prompt_tokens and self.grammar.is_complete((*draft.tokens, *tokens))
        return [] if is_constant else tokens

    def _append_forced_tokens(self, draft: Draft, tokens: Sequence[int], changed: bool = True) -> Draft:
        for token in tokens:
            if not draft.finish_reason:
                draft = self._append_step(draft, self._make_forced_step(token, changed))
        return draft

    def _make_forced_step(self, token: int, changed: bool = True) -> Step:
        text = self.backend.get_token_text(token)
        return Step(token_id=token, token=text, candidates=[], candidate_count=1, threshold=None, changed=changed)

    def _append_step(self, draft: Draft, step: Step) -> Draft:
        is_stop_token = step.token_id in self.backend.stop_token_ids
        decoded = self.backend.decode_tokens(draft.tokens + (() if is_stop_token else (step.token_id,))).lstrip()
        step.end = len(decoded.rstrip("\ufffd"))
        text, has_stop_string = truncate_at_stop(decoded, self.sampling.stop)
        steps = (*draft.steps, step)
        if (
            is_stop_token
            or has_stop_string
            or (self.grammar and self.grammar.is_complete((*draft.tokens, step.token_id)))
        ):
            return draft.copy_with(steps=steps, text=text.strip(), finish_reason="stop")
        if len(steps) >= min(self.sampling.max_new_tokens, self.backend.context_length - draft.prompt_tokens):
            return draft.copy_with(steps=steps, text=text.strip(), finish_reason="length")
        return draft.copy_with(steps=steps, text=get_stable_text(text, self.sampling.stop))


def generate_text(
    backend: Backend, prompt: Prompt, max_new_tokens: int, stop: Sequence[str] = ()
) -> ModelCoroutine[str]:
    """Return the greedy continuation of a prompt."""
    decoder = FusionDecoder.for_prompt(backend, prompt, SamplingParams(max_new_tokens=max_new_tokens, stop=tuple(stop)))
    return (yield from decoder.generate_tokens(Draft())).text
