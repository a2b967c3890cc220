"""Question parsing, and label extraction from answers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterview.core.query import ONE_WORD_INSTRUCTION, Turn
from counterview.nlp.questions.answer_extraction import extract_explicit_label
from counterview.nlp.questions.parser import parse_question
from counterview.nlp.questions.types import ParsedQuestion

LETTER_INSTRUCTION = "\nAnswer with the option's letter from the given choices directly."


def get_names(*entities):
    return [entity.name for entity in entities if entity]


@pytest.mark.parametrize(
    ("question", "kind", "name"),
    [
        ("Is there a hair drier in the image? Please answer yes or no.", "presence", "hair drier"),
        ("any cats here", "presence", "cats"),
        ("do u see a red bike", "presence", "red bike"),
        ("Does this photo contain a pair of scissors?", "presence", "pair of scissors"),
        ("Is the bus in the picture?", "presence", "bus"),
        ("There's a rose in this photo, right?", "presence", "rose"),
        ("any idea if there's a cat hiding in here (yes/no)", "presence", "cat"),
        ("Is anyone visible?", "presence", "person"),
        ("How many teddy bears can you see?", "count", "teddy bears"),
        ("Count the chairs.", "count", "chairs"),
        ("How many people are wearing hats?", "question", None),
        ("Is there a dog on the sofa?", "question", None),
        ("Is the man in the photo a doctor?", "question", None),
        ("Is there no dog in the photo?", "question", None),
        ("What is the woman holding?", "question", None),
        ("Describe this image in detail.", "description", None),
        ("Write alt text for this photo.", "description", None),
        ("what's in this pic", "description", None),
        ("Write a story about this image.", "other", None),
        ("Describe this image as JSON.", "other", None),
        ("Describe this image in French.", "other", None),
        ("Describe how to make a cake.", "other", None),
        ("What does the sign say?", "other", None),
        ("What should I cook with these?", "other", None),
        ("Describe esta imagen.", "other", None),
        ("图中有狗吗？", "other", None),
    ],
)
def test_question_type_and_subject(question, kind, name):
    parsed = parse_question(question)
    assert (parsed.kind, get_names(parsed.subject)) == (kind, [name] if name else [])


@pytest.mark.parametrize(
    ("question", "names", "expected_answers"),
    [
        (
            "Is the brown horse to the right of the white horse?" + ONE_WORD_INSTRUCTION,
            ["brown horse", "white horse"],
            {"right": "Yes", "left": "No", "absent": "No"},
        ),
        (
            "is there a dog over at the top",
            ["dog"],
            {
                "upper": "Yes, there is a dog at the top of the image.",
                "lower": "No, there is no dog at the top of the image.",
                "absent": "No, there is no dog in the image.",
            },
        ),
        (
            "True or false: the skis are under the bench.",
            ["skis", "bench"],
            {
                "lower": "True, the skis are under the bench.",
                "upper": "False, the skis are not under the bench.",
                "absent": "False, there are no skis in the image.",
            },
        ),
        (
            "Is the cup on the left?\nA. No\nB. Yes" + LETTER_INSTRUCTION,
            ["cup"],
            {"left": "B", "right": "A", "absent": "A"},
        ),
        (
            "what side is the lamp on",
            ["lamp"],
            {"left": "The lamp is on the left of the image.", "right": "The lamp is on the right of the image."},
        ),
        (
            "Is the dog at the bottom or the top of the image?" + ONE_WORD_INSTRUCTION,
            ["dog"],
            {"lower": "Bottom", "upper": "Top"},
        ),
        (
            "Between the dog and the cat, which is leftmost?" + ONE_WORD_INSTRUCTION,
            ["dog", "cat"],
            {"left": "Dog", "right": "Cat"},
        ),
        (
            "Which is true?\nA. The cup is above the bowl.\nB. The cup is below the bowl." + LETTER_INSTRUCTION,
            ["cup", "bowl"],
            {"upper": "A", "lower": "B"},
        ),
        (
            "Is the dog left or right of the cup?" + ONE_WORD_INSTRUCTION,
            ["dog", "cup"],
            {"left": "Left", "right": "Right"},
        ),
        (
            "Where is the dog?\nA. Toward the right\nB. Toward the left" + LETTER_INSTRUCTION,
            ["dog"],
            {"right": "A", "left": "B"},
        ),
        (
            "Where is the cat? (a) on the table (b) under the table",
            ["cat", "table"],
            {"on": "a. The cat is on the table.", "lower": "b. The cat is under the table."},
        ),
        (
            "Where is the mug in relation to the armchair? Answer with left, right, on or under.",
            ["mug", "armchair"],
            {"left": "Left", "right": "Right", "on": "On", "lower": "Under"},
        ),
        (
            "Which is higher: the kite or the birds?",
            ["kite", "birds"],
            {"upper": "The kite is higher.", "lower": "The birds are higher."},
        ),
        (
            "Which of these is nearer the right?\nA. bear\nB. sink" + LETTER_INSTRUCTION,
            ["bear", "sink"],
            {"right": "A", "left": "B"},
        ),
    ],
)
def test_position_answers_round_trip_to_their_labels(question, names, expected_answers):
    parsed = parse_question(question)
    assert (parsed.kind, get_names(parsed.subject, parsed.reference)) == ("position", names)
    assert {label: parsed.render_answer(label) for label in parsed.answer_options} == expected_answers
    for label in parsed.answer_options.keys() - {"absent"}:
        assert extract_explicit_label(parsed, parsed.answer_options[label].short_form) == label
        assert extract_explicit_label(parsed, parsed.answer_options[label].sentence) == label


@pytest.mark.parametrize(
    "question",
    [
        "Where is the dog?\nA. On the left\nB. In the middle\nC. On the right",
        "Is the dog on the left?\nA. Yes\nB. No\nC. Can't tell",
        "Which side of the road is the car on?",
        "Which way is the dog facing, left or right?",
        "Where is the dog going?",
        "Which is bigger, the cup or the plate?",
        "If the image were mirrored, is the dog on the left?",
        "From her point of view, is the dog on the left?",
        "Is the dog on the left? Answer with 1 for yes and 0 for no.",
        "Where is Paris?",
        "Who is right, the man or the woman?",
        "Is the dog on the left (of the cat)?",
        "Translate into German: Is the dog on the left?",
    ],
)
def test_hard_negatives_are_not_position_questions(question):
    assert parse_question(question).kind != "position"


@pytest.mark.parametrize(
    ("text", "label"),
    [("It is near the top left.", None), ("On the sofa.", None), ("Not on the left.", None), ("Far right.", "right")],
)
def test_answer_to_an_open_question_may_have_no_label(text, label):
    assert parse_question("Where is the dog?").is_open_ended
    assert extract_explicit_label(parse_question("Where is the dog?"), text) == label


@pytest.mark.parametrize(
    ("earlier_questions", "expected"),
    [
        (["Is there a fridge?"], ["fridge"]),
        (["What colour is the fridge?", "Is it at the top?"], ["fridge"]),
        (["Is there a fridge?", "Is the cup left of the plate?"], []),
        (["Is there a fridge?", "Describe the photo."], []),
    ],
)
def test_pronoun_resolves_to_the_sole_entity_of_the_last_question(earlier_questions, expected):
    history = []
    for question in earlier_questions:
        history += [Turn(role="user", content=question), Turn(role="assistant", content="Yes")]
    assert get_names(parse_question("And is it on the left?", history).subject) == expected


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What colour is the dog?", ["dog"]),
        ("Why is the man's umbrella open?", ["man", "umbrella"]),
        ("what does the dog drink", ["dog"]),
        ("What is the name of the man in the photo?", ["man"]),
        ("What kind of dog is in the picture?", ["dog"]),
        ("Describe the red car.", ["red car"]),
        ("Where is the traffic light?", ["traffic light"]),
        ("How many eyes of the cat can you see? Be brief.", ["cat"]),
        ("Describe this painting.", []),
        ("What is the mood of this scene?", []),
        ("What would happen if the dog jumped?", []),
        ("Who invented the telephone?", []),
        ("How does the heart pump blood?", []),
        ("I lost my dog. Where is the dog likely to go?", []),
        ("What colour is the dog?\nA. Black\nB. Brown", []),
    ],
)
def test_presuppositions(question, expected):
    parsed = parse_question(question)
    assert (get_names(*parsed.presuppositions), parsed.may_be_general_knowledge) == (expected, False)


@pytest.mark.parametrize("question", ["How tall is the Eiffel Tower?", "What is the tallest mountain on the island?"])
def test_a_name_or_a_superlative_may_be_general_knowledge(question):
    assert parse_question(question).may_be_general_knowledge


@pytest.mark.parametrize(
    "question",
    ["Is there a bus in the first image?", "Is the cup on the left in photo 2?", "Describe both pictures."],
)
def test_question_about_specific_images_is_not_parsed(question):
    assert parse_question(question) == ParsedQuestion(refers_to_specific_images=True)


FRAGMENTS = "Is|is|the|there|a|dog|cup|it|on|to|of|in|left|right|above|image|side|which|where|what|how many|or|than|'s"
FRAGMENTS += "|answer with|yes|no|please|describe|kind|can you|?|.|,|:|/|\n|A.|B.|(a)|(b)|“"


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS.split("|")) | st.text(max_size=2), max_size=14).map(" ".join))
def test_arbitrary_text_parses_without_error(text):
    parsed = parse_question(text, [Turn(role="user", content="Is there a dog?")])
    assert extract_explicit_label(parsed, text) in (None, *parsed.answer_options)
    assert bool(parsed.answer_options) == (parsed.kind in ("presence", "position"))
