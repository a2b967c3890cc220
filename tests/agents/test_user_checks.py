"""`register_check`."""

import re

import pytest

from counterview import CheckResult, CounterviewError, register_check
from helpers.common import COFFEE
from helpers.scripted_model import script_answers

TEXT = "A red cup and a red spoon. It is hot. A red dog sleeps."


def register_recolor(name="recolor", color="red", replacement="dark red"):
    @register_check(name)
    def recolor(request):
        for match in re.finditer(color, request.text):
            yield CheckResult(color, 0.1, replacement=replacement, start=match.start())


def test_a_registered_check_reports_spans_under_the_default_and_only_there(make_pipeline):
    requests = []
    register_check("hot")(lambda r: requests.append(r) or [CheckResult("hot", 0.3)] * ("hot" in r.text))
    pipe = script_answers(make_pipeline("fused"), TEXT)
    answer = pipe.ask(COFFEE, "Write a story.")
    assert (answer.text, [(c.span, c.passed) for c in answer.checks]) == (TEXT, [((33, 36), False)])
    assert [request.text for request in requests] == re.split(r"(?<=\.) ", TEXT)
    assert (requests[1].preceding_text, requests[1].images[0].size) == ("A red cup and a red spoon.", (600, 400))
    assert not pipe.ask(COFFEE, "Write a story.", method="plain").checks


def test_replacements_are_streamed_once_and_seen_by_the_next_check(make_pipeline):
    register_recolor()
    register_check("spoon")(lambda r: [CheckResult("spoon", 0.9)] * ("spoon" in r.text))
    register_recolor("shorten", "dark", "dim")
    expected = "A dim red cup and a dim red spoon."
    pipe = script_answers(make_pipeline({"checks": ["recolor", "spoon", "shorten"]}), TEXT, expected + " Bye.")
    stream = pipe.stream(COFFEE, "What?")
    assert "".join(stream) == stream.answer.text == expected + " Bye."
    assert [stream.answer.text[slice(*check.span)] for check in stream.answer.checks if check.span] == ["spoon"]


def test_a_check_that_deletes_every_sentence_ends_the_answer(make_pipeline):
    register_check("all")(lambda request: CheckResult(request.text, 0.0, replacement=""))
    answer = make_pipeline({"checks": ["all"]}).ask(COFFEE, "What?", max_new_tokens=4)
    assert (answer.text, len(answer.struck)) == ("", 6)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ([CheckResult("zebra", 0.5)], "not in the sentence"),
        ([CheckResult("cup", float("nan"))], "probability"),
        (["cup"], "str, not CheckResult"),
        ([CheckResult("red cup", 0, replacement="a"), CheckResult("cup", 0, replacement="b")], "overlap"),
    ],
)
def test_an_invalid_result_names_its_check(output, message, make_pipeline):
    register_check("mine")(lambda request: output)
    with pytest.raises(CounterviewError, match=f"'mine'.*{message}"):
        script_answers(make_pipeline({"checks": ["mine"]}), TEXT).ask(COFFEE, "What?")


def test_a_check_can_ask_a_real_model_about_the_image(pretrained_pipeline):
    outputs = []

    @register_check("ask")
    def ask_model(request):
        outputs.extend(request.ask_yes_no(f"Is there a {name} in the image?") for name in ("cup", "horse"))
        outputs.append(request.ask("What drink is this? Answer with one word.", 4))

    pretrained_pipeline.ask(COFFEE, "What is this?", method={"checks": ["ask"]}, max_new_tokens=1)
    assert outputs[0] > 0.9 > 0.1 > outputs[1] and outputs[2].lower().startswith(("coffee", "espresso"))


@pytest.mark.parametrize("update", [{"selection": "noise"}, {"prompts": {"focus": 3}}, {"prompts": {"fokus": "?"}}])
def test_a_nodes_invalid_update_is_refused(update, make_pipeline):
    with pytest.raises(CounterviewError, match="node 'edit'"):
        make_pipeline("sci3").with_node("edit", lambda state: update).ask(COFFEE, "What?", max_new_tokens=1)
