"""Parsing a completion's tokens, and assigning their ids."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterview.engine.remote.completions import Choice, parse_distributions
from counterview.engine.remote.vocabulary import HashedVocabulary, split_words

EMOJI = "😀".encode()


def make_entry(data, logprob=-0.5, **fields):
    return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": logprob, **fields}


def parse_entries(content, entries, finish_reason="stop"):
    choice = {"message": {"content": content}, "logprobs": {"content": entries}, "finish_reason": finish_reason}
    return parse_distributions(Choice.model_validate(choice))


@pytest.mark.parametrize(
    "parts",
    [[EMOJI[:2], EMOJI[2:]], [b"", EMOJI], [EMOJI], ["\ufffd".encode()] * 2],
    ids=["exact bytes", "vllm", "llama.cpp", "sglang"],
)
def test_a_character_that_spans_tokens_is_kept(parts):
    entries = list(map(make_entry, [b"Hi ", *parts, b"!", b"<|an_unknown_stop|>"]))
    tokens = [distribution.token for distribution in parse_entries("Hi 😀!", entries)]
    assert ("".join(tokens), tokens[-1]) == ("Hi 😀!", "")


def test_a_character_that_the_token_limit_cuts_is_dropped():
    distributions = parse_entries("Hi", [make_entry(b"Hi"), make_entry(EMOJI[:2])], "length")
    assert [distribution.token for distribution in distributions] == ["Hi"]


def test_whole_characters_before_the_token_limit_are_recovered():
    distributions = parse_entries("😀😀\ufffd", [make_entry("\ufffd".encode())] * 5, "length")
    assert [distribution.token for distribution in distributions] == ["😀😀"]


@pytest.mark.parametrize(("fields", "expected"), [({"id": 7}, {"a", ""}), ({}, {"a"})], ids=["llama.cpp", "vllm"])
def test_an_empty_alternative_is_a_stop_token_only_on_llama_cpp(fields, expected):
    entry = make_entry(b"a", top_logprobs=[make_entry(b"a"), make_entry(b"", -2, **fields), make_entry(EMOJI[:1], -3)])
    assert parse_entries("a", [entry], "length")[0].logprobs.keys() == expected


def test_the_servers_choice_wins_a_tie():
    entry = make_entry(b"b", -1, top_logprobs=[make_entry(b"a", -1), make_entry(b"b", -1)])
    [distribution] = parse_entries("b", [entry], "length")
    assert distribution.logprobs["b"] > distribution.logprobs["a"] == pytest.approx(-1, abs=1e-3)


@given(st.text())
def test_words_spell_their_text(text):
    assert "".join(split_words(text)) == text


def test_a_full_vocabulary_keeps_recent_tokens_and_the_probes_words():
    vocabulary = HashedVocabulary(64)
    yes_id = vocabulary.get_id(" Yes")
    for index in range(0, 1000, 4):
        tokens = [f"t{index + offset}" for offset in range(4)]
        assert list(map(vocabulary.get_text, list(map(vocabulary.get_id, tokens)))) == tokens
    assert (vocabulary.get_text(yes_id), vocabulary.get_text(0)) == (" Yes", "")


def test_logits_keep_the_servers_probabilities():
    vocabulary = HashedVocabulary()
    probabilities = vocabulary.build_logits({"a": math.log(0.3), "b": math.log(0.1)}).double().softmax(0)
    assert float(probabilities[vocabulary.get_id("a")]) == pytest.approx(0.3, abs=1e-4)
    assert int(probabilities.argmax()) == vocabulary.get_id("a")
