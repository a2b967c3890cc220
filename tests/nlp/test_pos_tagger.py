"""Tokenization and noun chunking."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterview.nlp.pos_tagger import extract_noun_chunks, tag_tokens


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A brown bear stands by skis, a remote and a trash can.", "brown bear|skis|remote|trash can"),
        ("The man's dog passes a stop sign and a teddy bear.", "man|dog|stop sign|teddy bear"),
        ("A man rides a horse near a parked car.", "man|horse|parked car"),
        ("A man and a woman sit at a dining table, eating broccoli.", "man|woman|dining table|broccoli"),
        ("The photo shows a red, white and blue flag.", "photo|red, white and blue flag"),
        ("There are two bears and an orange lying in the kitchen sink.", "bears|orange|kitchen sink"),
        ("A woman reading a book by a small, round, white cake.", "woman|book|small, round, white cake"),
        ("A hood that helps to vent smoke, next to train tracks.", "hood|smoke|train tracks"),
        ("A light blue shirt hangs by the light.", "light blue shirt|light"),
        ("A white remote is on the TV. The sky is blue.", "white remote|TV|sky"),
        ("Trees line the street. The kitchen features white cabinets.", "Trees|street|kitchen|white cabinets"),
    ],
)
def test_noun_chunks(text, expected):
    assert [chunk.text for chunk in extract_noun_chunks(text)] == expected.split("|")


def test_chunk_head_determiner_and_number():
    possessor, possessed = extract_noun_chunks("There isn’t a girl’s red shoes.")
    assert (possessor.determiner, possessor.head.text, possessor.is_plural) == ("a", "girl", False)
    assert (possessed.determiner, possessed.head.text, possessed.is_plural) == ("'s", "shoes", True)


@given(
    st.lists(st.sampled_from(["the ", "dog", "n't", "'s ", "red ", "-", ", ", "İ"]) | st.text(max_size=3)).map("".join)
)
def test_spans_cover_the_text(text):
    assert "".join(text[token.start : token.end] for token in tag_tokens(text)) == "".join(text.split())
    assert all(text[chunk.start : chunk.end] == chunk.text for chunk in extract_noun_chunks(text))
