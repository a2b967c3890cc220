"""Byte-exact conversion between token ids and text."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

ANCHOR_CHARACTERS = 16  # length of the left context with which a continuation is tokenized

_BYTE_LEVEL_ALPHABET: dict[int, str] = bytes_to_unicode()
_BYTE_LEVEL_VALUES = {character: value for value, character in _BYTE_LEVEL_ALPHABET.items()}
_BYTE_FALLBACK_PATTERN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added_tokens = tokenizer.added_tokens_decoder
        self.special_token_ids = {token_id for token_id, token in self._added_tokens.items() if token.special}
        self._is_byte_level = self._decode_piece("Ġa") == " a"
        self._has_byte_fallback = self._decode_piece("<0x41>") == "A"
        self.get_token_bytes = cache(self._compute_token_bytes)

    def __len__(self) -> int:
        return len(self._tokenizer)

    def is_added_token(self, token_id: int) -> bool:
        """Return whether the tokenizer splits text at this token, so that it never merges with its neighbors."""
        return token_id in self._added_tokens

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        """Decode `token_ids`, skipping special tokens. Appending tokens can change only a trailing U+FFFD."""
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        if not (self._has_byte_fallback and "\ufffd" in text):
            return text
        # The tokenizer replaces a whole run of byte tokens if its last character is incomplete.
        text_ids = [token_id for token_id in token_ids if token_id not in self.special_token_ids]
        exact_text = self._join_bytes(text_ids).decode(errors="replace")
        return exact_text if text.startswith(" ") else exact_text.removeprefix(" ")

    def encode_continuation(self, prefix: str, text: str) -> list[int]:
        """Return token ids whose bytes are exactly `text`, to append to the unchanged tokens of `prefix`.

        A vocabulary without byte tokens, such as T5's, cannot represent every character.
        """
        # Tokenizing in context fails if `text` merges with the prefix (":" + "no"), and tokenizing alone fails if
        # SentencePiece prepends a space. A newline or a private-use character separates it in both cases.
        for anchor in (prefix[-ANCHOR_CHARACTERS:], "", "\n", "\ue000"):
            token_ids = self._encode_after(anchor, text)
            if self._join_bytes(token_ids) == text.encode():
                return token_ids
        # The normalizer changes `text`, so isolate the words and then the characters that it changes.
        words = re.findall(r"\s*\S+|\s+", text)
        if len(text) > 1:
            parts = words if len(words) > 1 else text
            return [token_id for part in parts for token_id in self.encode_continuation("", part)]
        if self._is_byte_level or self._has_byte_fallback:
            pieces = [_BYTE_LEVEL_ALPHABET[b] if self._is_byte_level else f"<0x{b:02X}>" for b in text.encode()]
            return list(self._tokenizer.convert_tokens_to_ids(pieces))
        return self._encode_after("a", text)

    def _encode_after(self, anchor: str, text: str) -> list[int]:
        anchor_ids, joint_ids = self._tokenizer([anchor, anchor + text], add_special_tokens=False)["input_ids"]
        return list(joint_ids[len(anchor_ids) :])

    def _join_bytes(self, token_ids: Sequence[int]) -> bytes:
        return b"".join(map(self.get_token_bytes, token_ids))

    def _compute_token_bytes(self, token_id: int) -> bytes:
        piece = self._tokenizer.convert_ids_to_tokens(token_id)
        if piece is None:  # the embedding matrix can have more rows than the vocabulary
            return b""
        if self._has_byte_fallback and (match := _BYTE_FALLBACK_PATTERN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        if self._is_byte_level and _BYTE_LEVEL_VALUES.keys() >= set(piece):
            return bytes(map(_BYTE_LEVEL_VALUES.__getitem__, piece))
        return self._decode_piece(piece).encode()

    def _decode_piece(self, piece: str) -> str:
        """Decode after a dummy token, because decoders strip the leading space of the first token."""
        return self._tokenizer.convert_tokens_to_string(["a", piece])[1:]
