"""Drafts tokens for speculative decoding from the n-grams of the text that the model has generated."""

from collections import Counter
from collections.abc import Sequence

from cachetools import LRUCache

MAX_CONTEXTS = 50_000
MIN_ACCEPTANCE_PROBABILITY = 0.1  # verifying one more token costs less than this fraction of a forward pass
# By context length, longest first. Added to a context's count, as a short context predicts less.
PSEUDOCOUNTS = {4: 0.5, 3: 1.0, 2: 1.7, 1: 4.0}


class NgramDrafter:
    """The model verifies every drafted token, so a draft affects only speed."""

    def __init__(self) -> None:
        self._successors: LRUCache[tuple[int, ...], Counter[int]] = LRUCache(MAX_CONTEXTS)

    def record_last_token(self, tokens: Sequence[int]) -> None:
        for length in PSEUDOCOUNTS:
            if len(tokens) > length:
                self._successors.setdefault(tuple(tokens[-length - 1 : -1]), Counter())[tokens[-1]] += 1

    def draft_tokens(self, tokens: Sequence[int], max_count: int) -> tuple[int, ...]:
        """Return the likeliest continuation of `tokens`, as far as all of it is likely enough to be accepted."""
        history, probability = tuple(tokens[-max(PSEUDOCOUNTS) :]), 1.0
        drafted: tuple[int, ...] = ()
        while len(drafted) < max_count:
            contexts = ((history + drafted)[-length:] for length in PSEUDOCOUNTS)
            if (context := next((each for each in contexts if each in self._successors), None)) is None:
                break
            successors = self._successors[context]
            token = max(reversed(successors), key=successors.__getitem__)  # the newest wins a tie
            probability *= successors[token] / (successors.total() + PSEUDOCOUNTS[len(context)])
            if probability < MIN_ACCEPTANCE_PROBABILITY:
                break
            drafted += (token,)
        return drafted

    def clear(self) -> None:
        self._successors = LRUCache(MAX_CONTEXTS)
