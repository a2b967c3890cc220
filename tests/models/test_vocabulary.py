"""Byte-exact tokens and continuations on real vocabularies."""

from functools import cache

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from counterview.models.processing.vocabulary import Vocabulary
from counterview.models.vlm import VisionLanguageModel
from helpers import real_vocabularies, tiny_models

FRAGMENTS = [*".:,!'\"*-\n\t 7é猫🙂▁\u0301\ue000", "\n\n", "  ", "no", "Yes", " cup", "Answer", "'s", "12", "<0x41>"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=6).map("".join)

each_vocabulary = pytest.mark.parametrize("name", real_vocabularies.VOCABULARY_LOADERS)


@cache
def load_vocabulary(name):
    tokenizer = real_vocabularies.make_real_tokenizer(name)
    return tokenizer, Vocabulary(tokenizer)


def encode_text(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@each_vocabulary
@given(prefix=TEXTS, text=TEXTS)
@example(prefix="Answer:", text="no")
@example(prefix="a cup.", text="\n")
@example(prefix="a cup.\n", text="\nThere is")
@example(prefix="a cu", text="p")
@example(prefix="a ", text=" cup")
@example(prefix="", text="Yes")
@example(prefix="a", text=" cafe\u0301 ▁")
def test_a_continuation_decodes_to_its_text_after_the_unchanged_prefix(name, prefix, text):
    """The tokenizer's own decoder is the reference."""
    tokenizer, vocabulary = load_vocabulary(name)
    prefix_ids = encode_text(tokenizer, "x" + prefix)  # decoders strip a space from the very first token
    continuation_ids = vocabulary.encode_continuation(prefix, text)
    assert tokenizer.decode(prefix_ids + continuation_ids) == tokenizer.decode(prefix_ids) + text
    assert b"".join(map(vocabulary.get_token_bytes, continuation_ids)) == text.encode()


@each_vocabulary
def test_a_continuation_uses_the_tokens_that_a_model_would_generate(name):
    tokenizer, vocabulary = load_vocabulary(name)
    for word in ("yes", "Yes", "no", "No", " yes", " Yes", " no", " No"):
        [token_id] = vocabulary.encode_continuation("Answer:", word)
        assert tokenizer.convert_ids_to_tokens(token_id) in (word.replace(" ", "Ġ"), word.replace(" ", "▁"))
    prefix, text = "I see a", " teaspoon, 12 cups and a naïve cat."
    token_ids = encode_text(tokenizer, prefix) + vocabulary.encode_continuation(prefix, text)
    assert token_ids == encode_text(tokenizer, prefix + text)


@pytest.mark.parametrize("name", ["qwen", "llama3", "tekken", "sentencepiece-first"])
def test_tokens_that_split_a_character_have_exact_bytes_and_decode_incrementally(name):
    tokenizer, vocabulary = load_vocabulary(name)
    text = "a\n🦩🦩 𓀀 b"
    token_ids = encode_text(tokenizer, text)
    token_bytes = [vocabulary.get_token_bytes(token_id) for token_id in token_ids]
    assert b"".join(token_bytes).lstrip() == text.encode()
    assert any("\ufffd" in chunk.decode(errors="replace") for chunk in token_bytes)
    partial_texts = [vocabulary.decode_tokens(token_ids[: end + 1]).rstrip("\ufffd") for end in range(len(token_ids))]
    assert all(text.startswith(partial_text) for partial_text in partial_texts)
    assert sorted(partial_texts) == partial_texts


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_the_model_exposes_token_bytes(family):
    vlm = VisionLanguageModel(*tiny_models.get_shared_model(family, "cpu"))
    tokenizer = vlm.prompt_encoder.tokenizer
    text = " the cup?\n" if family == "llava" else " the 猫?\n"  # the tiny SentencePiece vocabulary has no byte tokens
    assert b"".join(map(vlm.get_token_bytes, vlm.prompt_encoder.encode_continuation("Is", text))) == text.encode()
    assert vlm.get_token_bytes(tokenizer.eos_token_id) == b"</s>"
    assert (vlm.get_token_bytes(len(tokenizer)), vlm.decode_token(len(tokenizer))) == (b"", "")


def test_a_continuation_escapes_control_tokens_and_tolerates_unknown_characters():
    vlm = VisionLanguageModel(*tiny_models.get_shared_model("llava", "cpu"))
    token_ids = vlm.prompt_encoder.encode_continuation("a", " cup 猫 <image>")
    assert vlm.prompt_encoder.tokenizer.image_token_id not in token_ids
    assert vlm.decode_tokens(token_ids) == "cup  <image>"  # unknown characters decode to nothing
