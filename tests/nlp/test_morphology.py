"""Articles and grammatical number."""

import os
import subprocess
import sys

import pytest

from counterview.nlp.entity import Entity
from counterview.nlp.mention_extraction import extract_mentions
from counterview.nlp.morphology import singularize
from counterview.nlp.questions.parser import parse_question


@pytest.mark.parametrize(
    "expected",
    ["a USB cable", "an hourglass", "a used car", "a one-way sign", "an x-ray", "an SUV", "an A frame", "an apple"],
)
def test_indefinite_article_follows_pronunciation(expected):
    name = expected.partition(" ")[2]
    assert Entity(name, name.split()[-1]).indefinite_phrase == expected


@pytest.mark.parametrize(
    ("plural", "expected"),
    [("scarves", "scarf"), ("brownies", "brownie"), ("leaves", "leaf"), ("burgers", "burger"), ("oxen", "ox")],
)
def test_singularize_plurals(plural, expected):
    assert singularize(plural) == expected


@pytest.mark.parametrize("word", ["bus", "lens", "cactus", "hummus", "couscous", "jeans", "was", "is", "?", "猫"])
def test_singularize_leaves_other_words_unchanged(word):
    assert singularize(word) == word


@pytest.mark.parametrize("noun", ["scarves", "brownies", "dominoes", "sunglasses"])
def test_plural_nouns_get_plural_probes(noun):
    expected = f"Are there {noun} in the image?"
    assert parse_question(f"Do you see any {noun}?").subject.existence_question == expected
    assert extract_mentions(f"A shop with some {noun}.")[-1].entity.existence_question == expected


def test_inflect_loads_on_use_and_leaves_the_environment_unchanged():
    code = """
import os, sys
from counterview.nlp.entity import Entity
print("inflect" in sys.modules, Entity("hour", "hour").indefinite_phrase, os.environ.get("TYPEGUARD_DISABLE"))
"""
    environment = {key: value for key, value in os.environ.items() if key != "TYPEGUARD_DISABLE"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "False an hour None\n"
