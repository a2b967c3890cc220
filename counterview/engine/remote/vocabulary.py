"""Assigns ids to the server's tokens, so that the decoder can fuse dense logits without the model's tokenizer."""

import math
import re
import threading
from collections.abc import Mapping
from itertools import count

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from counterview.engine.remote.completions import MIN_RESIDUAL_PROBABILITY, STOP_TOKEN

VOCABULARY_SIZE = 2**17
STOP_TOKEN_ID = 0
MAX_PROBE_COUNT = 16  # slots that a token may occupy
UNLISTED_MARGIN = 5.0  # nats between the least probable listed token and an unlisted id

_PERMANENT_TOKENS = (STOP_TOKEN, "yes", "Yes", " yes", " Yes", "no", "No", " no", " No")  # the prober keeps their ids
_WORD = re.compile(r"\s*\S+(?:\s+\Z)?|\s+")


class HashedVocabulary:
    """A hash table whose slot index is the token id, so that seeded sampling does not depend on earlier queries.

    Only a collision moves a token to a later slot. If all its slots are taken, the least recently used is evicted.
    """

    def __init__(self, size: int = VOCABULARY_SIZE) -> None:
        self.size = size
        self._lock, self._clock = threading.Lock(), count()
        self._ids, self._texts = {STOP_TOKEN: STOP_TOKEN_ID}, {STOP_TOKEN_ID: STOP_TOKEN}
        self._use_times: dict[int, float] = {}
        for token in _PERMANENT_TOKENS:
            self._use_times[self.get_id(token)] = math.inf

    def get_id(self, token: str) -> int:
        with self._lock:
            if (token_id := self._ids.get(token)) is None:
                start = xxh3_64_intdigest(token.encode())
                slots = ((start + offset) % self.size for offset in range(MAX_PROBE_COUNT))
                token_id = min(slots, key=lambda slot: self._use_times.get(slot, -1))
                if token_id in self._texts:
                    del self._ids[self._texts[token_id]]
                self._ids[token], self._texts[token_id] = token_id, token
            self._use_times[token_id] = max(self._use_times.get(token_id, 0), next(self._clock))
            return token_id

    def get_text(self, token_id: int) -> str:
        """An unassigned id has no text."""
        return self._texts.get(token_id, "")

    def build_logits(self, logprobs: Mapping[str, float]) -> Tensor:
        """The unlisted ids share the remaining probability, so that a softmax returns the server's probabilities."""
        residual = max(1 - sum(map(math.exp, logprobs.values())), MIN_RESIDUAL_PROBABILITY)
        fill = min(math.log(residual / self.size), min(logprobs.values()) - UNLISTED_MARGIN)
        logits = torch.full((self.size,), fill, dtype=torch.float32)
        logits[list(map(self.get_id, logprobs))] = torch.tensor(list(logprobs.values()), dtype=torch.float32)
        return logits


def split_words(text: str) -> list[str]:
    """Split before whitespace. These are the tokens of a text that the server did not generate."""
    return _WORD.findall(text)
