"""The prompt variant registry, and the SCI and spatial variants."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterview import register_prompt_variant
from counterview.counterfactuals import PROMPT_VARIANTS


def test_only_user_variants_are_plugins():
    register_prompt_variant("upper-case")(str.upper)
    assert [name for name in PROMPT_VARIANTS if PROMPT_VARIANTS[name].is_plugin] == ["upper-case"]


def test_registration_order():
    names = list(PROMPT_VARIANTS)
    assert names[:4] == ["focus", "language", "student", "claimed-left"]
    assert names.index("claimed-last") + 1 == names.index("swap-sides")


@pytest.mark.parametrize(("description", "expected"), [(None, "From the docstring."), ("Explicit.", "Explicit.")])
def test_description_defaults_to_the_docstring(description, expected):
    @register_prompt_variant("identity", description=description)
    def return_question(question):
        """From the docstring."""
        return question

    assert PROMPT_VARIANTS["identity"].description == expected


@pytest.mark.parametrize("name", ["focus", "language", "student"])
@given(st.text(min_size=1).filter(str.strip))
def test_sci_variants_end_with_the_unchanged_question(name, question):
    assert PROMPT_VARIANTS[name](question).endswith("\n" + question)


def test_language_variant_uses_the_other_language():
    assert not PROMPT_VARIANTS["language"]("What is it?").partition("\n")[0].isascii()
    assert PROMPT_VARIANTS["language"]("这是什么？").partition("\n")[0].isascii()


@pytest.mark.parametrize(
    ("name", "question", "expected"),
    [
        ("swap-sides", "Is the cup to the left of the plate?", "Is the cup to the right of the plate?"),
        ("swap-sides", "Right of the door, what is there?", "Left of the door, what is there?"),
        ("swap-sides", "Where?\nA. On the left\nB. On the right", "Where?\nA. On the right\nB. On the left"),
        ("swap-sides", "Is it on the left or the right?", None),
        ("swap-sides", "Is this the right answer?", None),
        ("swap-sides", "How much cake is left?", None),
        ("swap-sides", 'Does the sign say "keep to the left"?', None),
        ("swap-sides", "杯子在左边吗？", None),
        ("swap-heights", "Is the kite above the tree?", "Is the kite below the tree?"),
        ("swap-heights", "Is it on top of the box?", "Is it underneath the box?"),
        ("swap-heights", "Is the laptop open?", None),
        ("swap-heights", "Is it above or under the box?", None),
        ("swap-sides", "How much cake is left on the left plate?", "How much cake is left on the right plate?"),
        ("swap-sides", "What is the left person holding?", "What is the right person holding?"),
        ("swap-sides", "How much is left of the pizza?", None),
        ("swap-sides", "Is this the right one?", None),
        ("swap-sides", "Is the box right side up?", None),
        ("swap-sides", "Is the man looking right at the camera?", None),
        ("swap-heights", "Is the ball higher or lower than the net?", None),
        ("swap-heights", "Is the cat on or under the table?", None),
        ("swap-heights", "Is the cat on top of or below the table?", None),
        ("swap-heights", "What is on top?\nA. None of the above", "What is on bottom?\nA. None of the above"),
        ("swap-heights", "Is the road under construction?", None),
        ("swap-heights", "Which item has the highest price?", None),
        ("swap-heights", "Is the word below on the sign?", None),
        ("if-sides", "Which side is it on?", "Which side is it on?"),
        ("if-sides", "Where?\nA. Left\nB. Right", "Where?\nA. Left\nB. Right"),
        ("if-sides", "Is there any coffee left?", None),
        ("if-heights", "Is it at the top or the bottom?", "Is it at the top or the bottom?"),
        ("if-heights", "Is the road under construction?", None),
        ("if-left", "What is on the left wing?", None),
        ("if-left", "Is the dog on the left side?", "Is the dog on the left side?\nAnswer in one word."),
        ("if-left", "What is the man on the left holding?", "What is the man on the left holding?"),
        ("if-left", "Is the dog on the left of the cat?", None),
        ("if-left", "Is the bird facing left?", None),
        ("if-right", "Is the car on the right side of the road?", None),
        ("if-upper", "Is it near the top of the frame?", "Is it near the top of the frame?\nAnswer in one word."),
        ("if-upper", "Is the book on the top shelf?", None),
    ],
)
def test_spatial_variants(name, question, expected):
    assert PROMPT_VARIANTS[name](question) == expected
