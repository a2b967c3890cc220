"""Extracting the objects, attributes, counts and relations that a text claims."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterview.nlp.claim_extraction import extract_detail_claims, extract_sentence_claims
from counterview.nlp.coordination import remove_conjunct
from counterview.nlp.mention_extraction import extract_mentions


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("A dog sleeps on a red sofa.", ["dog", "sofa"]),
        ("In the background is a tall glass door.", ["glass door"]),
        ("There is no dog or bird, but a cat sits on a sofa.", ["cat", "sofa"]),
        ("A man without a hat. The dog is not visible. It isn't a bus.", ["man"]),
        ("There is not only a cup but a plate.", ["cup", "plate"]),
        ('The sign says "Beware of the dog. And the cat." A man waves.', ["sign", "man"]),
        ("A sign reads: fresh apples", ["sign"]),
        ("A cloud shaped like a rabbit, and a kite.", ["cloud", "kite"]),
        ("You could add a lamp. If there were a rug, fine. Is there a dog?", []),
        ("A woman faces the camera. The chair is made of wood.", ["woman", "chair"]),
        ('{"animal": "dog", "on": a sofa}', []),
        ("A cup.\n```\nthe dog = a cat\n```\nRun `the horse`.", ["cup"]),
        ("Le chat est sur la table. Die Katze ist auf dem Sofa. 桌子上有一只猫。", []),
        ("1. **Sink:** It holds two plates.", ["Sink", "plates"]),
    ],
)
def test_mentions_are_the_objects_that_a_text_asserts(text, names):
    assert [text[mention.start : mention.end] for mention in extract_mentions(text)] == names


@given(
    st.lists(st.sampled_from(["a dog", "cups", " and ", ", ", " is ", '"', "```", ".", "\n", "İ", "{", " of ", "no "]))
)
def test_any_text_yields_valid_spans(parts):
    text = "".join(parts)
    for mention in extract_mentions(text):
        assert text[mention.start : mention.end].lower().split() == mention.entity.name.split()
        assert len(remove_conjunct(text, mention.start) or "") < len(text)


@pytest.mark.parametrize(
    ("sentence", "item", "expected"),
    [
        ("It holds a cup, a fork, and a plate.", "fork", "It holds a cup and a plate."),
        ("It holds a cup, a fork, and a plate.", "plate", "It holds a cup and a fork."),
        ("It holds cups, forks, bowls, and plates.", "cups", "It holds forks, bowls, and plates."),
        ("It is a truck or a bus.", "truck", "It is a bus."),
        ("It holds a plate and a glass of wine.", "wine", "It holds a plate."),
        ("It holds a fork and knife.", "fork", None),
        ("A cup and a fork are on it.", "fork", None),
        ("It has two things: a cup and a fork.", "fork", None),
        ("It stands between a cup and a fork.", "fork", None),
        ("It holds a cup.", "cup", None),
    ],
)
def test_a_conjunct_is_removed_only_if_a_grammatical_sentence_remains(sentence, item, expected):
    assert remove_conjunct(sentence, sentence.index(item)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The traffic light is green.", [("attribute", "green", "green traffic light")]),
        ("I see three plates.", [("count", "three", "three plates")]),
        (
            "A white dog lies on a sofa.",
            [("attribute", "white", "white dog"), ("relation", "lies on", "dog lies on a sofa")],
        ),
        ("A cup and a spoon.", []),
    ],
)
def test_a_detail_claim_spans_the_words_that_make_it(text, expected):
    [(sentence, mentions)] = extract_sentence_claims(text)
    claims = extract_detail_claims(text, sentence, mentions)
    assert [(claim.kind, text[claim.start : claim.end], claim.statement) for claim in claims] == expected


def test_sentences_in_any_language_are_claims_and_questions_are_not():
    claims = extract_sentence_claims("It costs 3.50 here. Is it hot?\n桌子上有一只猫。它很小。")
    assert [claim.statement for claim, _ in claims] == ["It costs 3.50 here.", "桌子上有一只猫。", "它很小。"]
