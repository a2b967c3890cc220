"""Constrains decoding to a JSON Schema, with llguidance."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from counterview.core.errors import CounterviewError

MAX_LEXER_STATES = 50_000  # bounds the time for which one pattern can block the engine

_BRACKET_PAIRS = (("[", "]"), (" [", "]"), ("{", "}"), (" {", "}"))
_NON_STRING_STARTS = "0123456789-tfn[{"  # the first character of every other JSON value


class GrammarMatcher:
    """Each method is a function of the answer's tokens. The parser's state is a cache, so a draft can roll back."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        limits = LLParserLimits(max_lexer_states=MAX_LEXER_STATES, verbose_errors=False)
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        self._consumed_tokens: Sequence[int] = ()
        encode = tokenizer.greedy_tokenize
        self._non_string_tokens = [token for character in _NON_STRING_STARTS for token in encode(character)]
        self._quoted_bracket_tokens = {  # from `[` to `["`
            encode(opening)[0]: encode(opening + '"')[0]
            for opening, closing in _BRACKET_PAIRS
            if all(len(encode(opening + suffix)) == 1 for suffix in ("", '"', closing))
        }

    def compute_mask(self, tokens: Sequence[int], vocabulary_size: int) -> Tensor:
        """Return whether each token may follow `tokens`. A model can have more logits than its tokenizer has tokens."""
        bias = torch.frombuffer(bytearray(self._advance_to(tokens).compute_logit_bias()), dtype=torch.uint8)
        self._raise_if_failed()
        for bracket_token, quoted_token in self._quoted_bracket_tokens.items():
            if bias[bracket_token] and bias[quoted_token] and self._is_bracket_redundant(bracket_token):
                bias[bracket_token] = 0
        return torch.nn.functional.pad(bias, (0, vocabulary_size - len(bias))).bool()

    def compute_forced_tokens(self, tokens: Sequence[int]) -> list[int]:
        """Return the tokens that must follow `tokens`, up to the next choice."""
        return self._advance_to(tokens).compute_ff_tokens()

    def is_complete(self, tokens: Sequence[int]) -> bool:
        """Return whether `tokens` are an instance that no token can extend."""
        return self._advance_to(tokens).is_stopped()

    def _is_bracket_redundant(self, token: int) -> bool:
        """Whether the merged tokens, such as `["` and `[]`, cover every continuation of a bare bracket.

        A model emits a bare bracket before a line break, which the grammar forbids. It then tends to close it at once.
        """
        return all(self._matcher.validate_tokens([token, next_token]) < 2 for next_token in self._non_string_tokens)

    def _advance_to(self, tokens: Sequence[int]) -> LLMatcher:
        shared_count = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(tokens, self._consumed_tokens))))
        if shared_count < len(self._consumed_tokens):
            self._matcher.rollback(len(self._consumed_tokens) - shared_count)
        if shared_count < len(tokens):
            self._matcher.consume_tokens(list(tokens[shared_count:]))
        self._consumed_tokens = tokens
        self._raise_if_failed()
        return self._matcher

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise CounterviewError(f"response_format cannot be enforced: {self._matcher.get_error():.200}")
