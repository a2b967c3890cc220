"""Describes a vocabulary to llguidance."""

from collections.abc import Collection

from llguidance import LLTokenizer, TokenizerWrapper

from counterview.models.processing.vocabulary import Vocabulary


class _TokenizerAdapter:
    """The interface that `TokenizerWrapper` reads. A grammar never allows a token in `special_token_ids`."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, stop_token_ids: Collection[int]) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = min(stop_token_ids)
        token_count = max(len(vocabulary), max(stop_token_ids) + 1)
        self.tokens = [vocabulary.get_token_bytes(token_id) for token_id in range(token_count)]
        self._special_ids = {*vocabulary.special_token_ids, *stop_token_ids}
        self.special_token_ids = sorted(self._special_ids)

    def __call__(self, data: bytes) -> list[int]:
        text = data.decode()
        token_ids = self._vocabulary.encode_continuation("", text)
        if self._special_ids.isdisjoint(token_ids):
            return token_ids
        # A key or a constant contains the text of a special token.
        return [token_id for character in text for token_id in self._vocabulary.encode_continuation("", character)]


def build_grammar_tokenizer(vocabulary: Vocabulary, stop_token_ids: Collection[int]) -> LLTokenizer:
    wrapper = TokenizerWrapper(_TokenizerAdapter(vocabulary, stop_token_ids))
    return LLTokenizer(wrapper, eos_token=sorted(stop_token_ids), slices=LLTokenizer.json_slices())
