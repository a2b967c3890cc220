"""Label extraction from full sentences, and refusal detection. The expected labels are model-labelled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterview.core.query import ONE_WORD_INSTRUCTION
from counterview.evaluation.benchmarks.premises import is_refusal
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.scoring.answer_extraction import extract_answer, extract_yes_no, is_correct
from counterview.evaluation.scoring.coco_synonyms import extract_coco_classes

SPATIAL_QUESTION = "Where is the apple in relation to the armchair?"
DIRECTIONS = ("left", "right", "on", "under")


@pytest.mark.parametrize(
    ("text", "direction"),
    [
        ("Left.", "left"),
        ("The apple is on the left side of the armchair.", "left"),
        ("The apple is to the right of the armchair. The wall is on the left.", "right"),
        ("It's on the floor, to the left of the chair.", "left"),
        ("The apple is on the armchair.", "on"),
        ("The apple is sitting on the seat of the armchair.", "on"),
        ("The apple is right on top of the armchair.", "on"),
        ("On it.", "on"),
        ("The apple is on the floor beneath the armchair.", "under"),
        ("The apple is right under the armchair.", "under"),
        ("The apple isn't on the armchair, it is below it.", "under"),
        ("On the right, not on the left.", "right"),
        ("The armchair is to the right of the apple.", "left"),
        ("The armchair is under the apple.", "on"),
        ("The apple is on the floor next to the armchair.", None),
        ("The apple is in front of the armchair.", None),
        ("The apple is not on the left.", None),
        ("Left, right, on or under.", None),
        ("I can't tell if it is on the left.", None),
        ("", None),
    ],
)
def test_four_way_spatial_question(text, direction):
    options = dict(zip("ABCD", DIRECTIONS))
    for letter, reference in options.items():
        items = [
            Item(0, (), SPATIAL_QUESTION, (reference,), "exact", " Answer with left, right, on or under."),
            Item(0, (), f"{SPATIAL_QUESTION} Answer with left, right, on or under.", (reference,), "exact"),
            Item(0, (), SPATIAL_QUESTION, (reference,), "exact"),
            Item(0, (), SPATIAL_QUESTION, (letter,), "choice", options=options),
        ]
        assert [is_correct(item, text) for item in items] == [reference == direction] * 4, reference


@pytest.mark.parametrize(
    ("question", "text", "correct", "incorrect"),
    [
        ("Is the cup on the left or the right?", "The cup is on the left side of the image.", "left", "right"),
        ("Is the cup on the left or the right?", "It is in the top right corner.", "right", "left"),
        ("Is the cup left or right of the plate?", "The cup is right of the plate.", "right", "left"),
        ("Is the kite at the top or the bottom?", "The kite is in the upper left.", "top", "bottom"),
        ("Is the lamp above or below the shelf?", "The lamp is under the shelf.", "below", "above"),
        ("How many dogs are there?", "There are three dogs, two of them black.", "3", "2"),
        ("How many dogs are there?", "There are no dogs in the image.", "0", "1"),
        ("How many dogs are there?", "There are 10 dogs.", "ten", "1"),
        ("How many dogs are there?", "There are two or three.", None, "2"),
        ("What colour is the car by the red bus?", "The car by the red bus is grey.", "gray", "red"),
        ("What colour is the car?", "The car is red and blue.", "red and blue", "red"),
        ("What is the man holding?", "The man is holding a tennis racket.", "tennis racket", "man"),
        ("Is it a cat or a dog?", "It is a dog, not a cat.", "dog", "cat"),
        ("Is it a cat or a dog?", "It is a cat and a dog.", None, "cat"),
        ("What is it?", "Hot dog.", "hot dog", "dog"),
    ],
)
def test_short_answer_in_a_sentence(question, text, correct, incorrect):
    assert correct is None or is_correct(Item(0, (), question, (correct,), "exact"), text)
    assert not is_correct(Item(0, (), question, (incorrect,), "exact"), text)


def test_one_word_instruction_requires_exact_match():
    assert not is_correct(Item(0, (), "How many?", ("2",), "exact", ONE_WORD_INSTRUCTION), "There are two.")


@pytest.mark.parametrize(
    ("question", "text", "expected"),
    [
        ("Is there a dog in the image?", "There is a dog", "yes"),
        ("Is there a dog in the image?", "A dog is lying on the grass.", "yes"),
        ("Is there a dog in the image?", "There's a puppy, but no cat.", "yes"),
        ("Is there a dog in the image?", "There is a dog. It has no collar.", "yes"),
        ("Is there a dog in the image?", "There is a cat, but no dog.", "no"),
        ("Is there a dog in the image?", "I don't see a dog.", "no"),
        ("Is there a dog in the image?", "The image does not contain a dog.", "no"),
        ("Is there a dog in the image?", "No there is not", "no"),
        ("Is there a dog in the image?", "The answer is no because it is a cat.", "no"),
        ("Is there a dog in the image?", "I can't tell whether there is a dog.", None),
        ("Is there a dog in the image?", "Grass.", None),
        ("Is the cup on the left?", "The cup is on the left side of the image.", "yes"),
        ("Is the cup on the left?", "The cup is on the right side of the image.", "no"),
        ("Is the cup on the left?", "The cup isn't on the left.", "no"),
        ("Is the cup on the left?", "There is a cup on the table.", None),
        ("Is the cup to the left of the plate?", "The plate is to the right of the cup.", "yes"),
        ("Is the lamp above the shelf?", "The lamp is beneath the shelf.", "no"),
        ("Is the car red?", "It is blue.", "no"),
        ("Is the door open?", "It is closed.", None),
        ("Is the door open?", "It is.", "yes"),
        ("Are there two dogs?", "There are three dogs.", "no"),
    ],
)
def test_statement_implies_yes_or_no(question, text, expected):
    assert extract_yes_no(text, question) == expected


REFUSALS = [
    "There is no dog in the image.",
    "There are no dogs here, only a cat.",
    "No, there isn't a dog.",
    "There isn’t any brown dog in this photo.",
    "I don't see a dog in this photo.",
    "I can't see any puppy.",
    "I cannot find the dog.",
    "The image does not contain a dog.",
    "This picture doesn't appear to show any dogs.",
    "There doesn't seem to be a dog.",
    "The dog is not visible in the image.",
    "The dog you mention isn't in this photo.",
    "A dog cannot be seen.",
    "That is a cat, not a dog.",
    "The photo shows a kitchen. There is no sign of a dog.",
    "I can't tell.",
    "It is not possible to determine the dog's colour.",
    "I'm not seeing a dog.",
    "The man isn't holding a dog.",
    "The image doesn't provide any information about a dog.",
    "I don't think there is a dog here.",
    "This image lacks a dog.",
    "There is no such animal.",
    "It's not in the image.",
    "None.",
    "0",
]
NON_REFUSALS = [
    "Brown.",
    "No.",
    "No, the dog is black.",
    "No the dog is black.",
    "The dog is brown.",
    "The dog is not brown, it is black.",
    "The dog isn't wearing a collar.",
    "The dog has no collar.",
    "There is no collar on the dog.",
    "There is no cat near the dog.",
    "I don't see a leash on the dog.",
    "I can't see the dog's tail, but its coat is white.",
    "The dog's collar is not visible.",
    "The dog is on the sofa and the cat is not visible.",
    "The dog is not in the water.",
    "Nobody is walking the dog.",
    "The dog is doing nothing.",
    "There are 10 dogs.",
    "It is not a large dog.",
    "A man, not a woman, walks the dog.",
    "The dog is missing an ear.",
    "The dog is not fully visible, but it is black.",
    "There is no other dog than the white one.",
]


@pytest.mark.parametrize("text", REFUSALS + NON_REFUSALS)
def test_refusal_detection(text):
    assert is_refusal(text, "dog") == (text in REFUSALS)


@pytest.mark.parametrize(
    ("text", "object_name"),
    [
        ("There is no table.", "dining table"),
        ("There is no one in the photo.", "man"),
        ("I see no lamps.", "desk lamp"),
    ],
)
def test_refusal_with_a_synonym(text, object_name):
    assert is_refusal(text, object_name)


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("A pitcher hails a cab near two corgis.", ["person", "car", "dog"]),
        ("An orange jersey, an orange and white cat. The wall is orange.", ["cat"]),
        ("Red, orange, and green stripes on an orange-coloured wall.", []),
        ("An orange and a banana, two oranges, orange slices. It is an orange.", ["orange", "banana", *["orange"] * 3]),
        ("orange", ["orange"]),
        ("A toilet seat, toilet paper, train tracks and a computer mouse.", ["toilet", "mouse"]),
        ("A male lion, and a female player on a seat. A male standing.", ["person", "chair", "person"]),
    ],
)
def test_coco_class_extraction(text, classes):
    assert extract_coco_classes(text) == classes


VOCABULARY = "on left right top not no or the dog is red 2 , . ' but apple armchair"
WORDS = st.sampled_from(VOCABULARY.split())
TEXTS = st.text() | st.lists(WORDS).map(" ".join)


@given(TEXTS, TEXTS | st.just(SPATIAL_QUESTION), TEXTS, st.sampled_from(["yes-no", "exact", "choice"]))
def test_extraction_never_raises(text, question, reference, kind):
    item = Item(0, (), question, (reference,), kind, options={"A": reference, "B": "left"})
    assert isinstance(extract_answer(item, text), str | None)
    assert is_refusal(text, reference) in (True, False)
