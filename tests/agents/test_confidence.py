"""An answer's confidence, and abstention."""

import math

import pytest
import torch

from counterview.agents.steps import ABSTENTION
from counterview.core.presets import get_presets
from counterview.core.query import ONE_WORD_INSTRUCTION
from helpers import tiny_models
from helpers.common import CAT, COFFEE
from helpers.scripted_model import script_answers

HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize("method", [name for name in get_presets() if "@" not in name])
def test_every_method_gives_a_confidence_in_a_chat_in_another_language(method, make_pipeline):
    answer = make_pipeline(method).ask(COFFEE, "这是什么？", system="Be kind.", history=HISTORY, max_new_tokens=3)
    assert 0 < answer.confidence < 1


@torch.no_grad()
def test_a_one_word_answers_confidence_is_its_probability_under_stock_generate(make_pipeline, device):
    model, processor = tiny_models.get_shared_model("idefics3", device)
    question = "What is it?" + ONE_WORD_INSTRUCTION
    content = [{"type": "image", "path": str(COFFEE)}, {"type": "text", "text": question}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(device)
    output = model.generate(
        **inputs, max_new_tokens=1, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    expected = math.prod(float(logits.softmax(-1).max()) for logits in output.logits)
    answer = make_pipeline({"confidence": {"agreeing": (1, 0)}}).ask(COFFEE, question, max_new_tokens=1)
    assert expected > 0.001 and answer.confidence == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("question", "sentence", "agreeing", "disagreeing"),
    [
        ("What is on it?", "There seems to be a red cup on it.", "Cup.", "Plate."),
        ("Is it hot?", "Yes, it is.", "Yes.", "No."),
        ("这是什么？", "这是一个杯子。", "杯子", "盘子"),
    ],
)
def test_a_sentence_is_scored_by_its_content(question, sentence, agreeing, disagreeing, make_pipeline):
    def ask(short_answer, **options):
        pipe = script_answers(make_pipeline("plain"), sentence, by_prompt={"single word": short_answer})
        stream = pipe.stream(COFFEE, question, **options)
        assert "".join(stream) == stream.answer.text
        return stream.answer

    assert ask(agreeing).short_answer == agreeing
    assert ask(agreeing).confidence > 0.8 > 0.5 > ask(disagreeing).confidence
    assert [ask(short, min_confidence=0.6).text for short in (agreeing, disagreeing)] == [sentence, ABSTENTION]


def test_the_token_limit_does_not_cut_an_abstention(make_pipeline):
    assert make_pipeline("plain").ask(COFFEE, "What?", max_new_tokens=2, min_confidence=0.99).text == ABSTENTION


def test_a_long_description_has_no_confidence_and_is_never_withheld(make_pipeline):
    text = " ".join(f"Cup {number} is tall." for number in range(30))
    pipe = script_answers(make_pipeline("plain"), text)
    answer = pipe.ask(COFFEE, "Describe this image.", max_new_tokens=999, min_confidence=0.99)
    assert (answer.text, answer.confidence) == (text, None)


def test_a_real_model_ranks_an_unanswerable_question_below_an_easy_one(pretrained_pipeline):
    queries = [(CAT, "What animal is this?"), (CAT, "What is the name of its owner?")]
    easy, unanswerable = pretrained_pipeline.ask_many(queries, max_new_tokens=16)
    assert "cat" in easy.text.lower() and easy.confidence > 0.6 > 0.4 > unanswerable.confidence
