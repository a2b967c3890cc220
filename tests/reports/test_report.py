"""The HTML report, and the baseline answer that it shows next to the method's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langgraph.checkpoint.memory import InMemorySaver

from counterview.agents.checks.registry import register_builtin_check
from counterview.core.answer import Check, RetractedSpan, Round
from counterview.decoders import decoder
from counterview.reports.text_diff import diff_words
from helpers.common import COFFEE

THREAD_CONFIG = {"configurable": {"thread_id": "1"}}
HTML_INJECTION = "<script>document.title = 'run'</script><img src=x onerror=alert(1)> {{ 7 * 7 }}"


@pytest.fixture
def open_report(browser, tmp_path):
    def open_answer(answer):
        (path := tmp_path / "why.html").write_text(answer.to_html(), "utf-8")
        page.goto(path.as_uri())
        assert {url for url in requested_urls if not url.startswith("data:")} == {path.as_uri()}
        assert page.locator("script").count() == 0
        return page

    with browser.new_page(viewport={"width": 390, "height": 800}) as page:
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        yield open_answer


def test_report_of_a_fused_answer(make_pipeline, open_report):
    answer = make_pipeline("self-aug").ask(COFFEE, HTML_INJECTION, max_new_tokens=20, explain=True)
    step = next(step for step in answer.steps if step.changed)
    answer.selection.reason = answer.reasoning = step.candidates[0].token = HTML_INJECTION
    answer.before, answer.text = f"It is {HTML_INJECTION}", HTML_INJECTION
    page = open_report(answer)
    assert page.locator("h1, .lead .text").all_text_contents() == [HTML_INJECTION, answer.before, answer.text]
    assert all(HTML_INJECTION in page.text_content(part) for part in (".selection", ".reasoning"))
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    assert page.locator(".changes .step").count() == sum(step.changed for step in answer.steps)
    best, first = step.candidates[0], page.locator(".changes .step").first
    numbers = [f"{number:.2f}" for number in (best.logit, best.support, best.contrast, best.score)]
    assert first.locator(".chosen td").all_text_contents() == [HTML_INJECTION, *numbers]
    assert f"{step.threshold:.2f}" in first.inner_text()
    assert set(first.locator("th").all_inner_texts()[1:]) < set(page.locator("dt").all_inner_texts())
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert answer._repr_html_() in answer.to_html()


def test_report_of_a_checked_answer(make_pipeline, open_report):
    answer = make_pipeline("plain").ask(COFFEE, "Describe it.", max_new_tokens=3)
    images = answer.rounds[0].lazy_images
    answer.text, answer.confidence = "A cup stands by a fork. It is red.", 0.83
    answer.struck = [RetractedSpan(start=23, text=" It is on a <tray>.")]
    answer.checks = [
        Check(text="cup", span=(2, 5), probability=0.999, passed=True),
        Check(text="fork", span=(18, 22), probability=0.6, passed=False),
        Check(text="<tray>", span=None, probability=0.1, passed=False),
    ]
    answer.rounds += [
        Round(name="look", role="check", prompt="A cup?", lazy_images=images, box=(0.25, 0.5, 0.5, 1)),
        Round(name="never-ran", role="contrast", prompt="Describe it.", lazy_images=images, ran=False),
    ]
    page = open_report(answer)
    assert page.inner_text(".before .text") == "A cup stands by a fork. It is on a <tray>."
    assert page.locator(".answer u").all_inner_texts() == ["fork"]
    assert "83%" in page.inner_text(".confidence")
    assert [" ".join(text.split()) for text in page.locator(".claims li").all_inner_texts()] == [
        "<tray> object, 10% likely: failed",
        "fork object, 60% likely: failed",
        "cup object, 99% likely",
    ]
    view, box = (page.locator(f".check {part}").bounding_box() for part in ("img", ".box"))
    assert (box["x"] - view["x"], box["height"]) == pytest.approx((view["width"] / 4, view["height"] / 2), abs=1)
    page.click(".struck summary")
    assert page.locator("del:visible").all_text_contents() == [" It is on a <tray>."]
    assert "never-ran" not in page.content()
    assert "contrast" not in page.inner_text("body")

    answer.before = "A cup stands by a fork. It is on a <tray>."
    page = open_report(answer)
    assert page.locator(".lead mark").all_inner_texts() == ["on a <tray>", "red"]

    answer.steps = [
        step.model_copy(update={"candidates": []}) for step in answer.steps
    ]  # as if a check forced the text
    assert open_report(answer).locator(".answer u").count() == 0


def test_markdown_is_rendered_without_links_images_or_html(make_pipeline, open_report):
    answer = make_pipeline("plain").ask(COFFEE, "Describe it.", max_new_tokens=3)
    answer.text = "1. **Cup:** white\n2. ![a](http://127.0.0.1:9/a.png) [b](javascript:alert(1)) <i>c</i>"
    page = open_report(answer)
    assert page.locator(".answer li strong").all_inner_texts() == ["Cup:"]
    assert page.locator(".answer a, .answer img, .answer i").count() == 0
    assert "<i>c</i>" in page.inner_text(".answer")


@pytest.fixture
def register_test_checks(one_word_sentences):
    @register_builtin_check("ban", lambda context, draft: True)
    def suppress_token(inputs, draft):
        yield from ()
        is_second_word = draft.verified_end and not draft.suppressed_tokens
        return draft.truncate_at(draft.verified_end + 1, suppress_token=True) if is_second_word else draft

    @register_builtin_check("overrule", lambda context, draft: not draft.verified_end)
    def force_answer(inputs, draft):
        yield from ()
        return inputs.decoder.append_final_text(draft.truncate_at(0), "No.")


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "method", ["plain", "vcd", "sci5", {"checks": ["ban"]}, {"checks": ["overrule"]}, {"round0": "black"}], ids=str
)
def test_before_equals_the_plain_answer(method, temperature, make_pipeline, register_test_checks):
    pipeline, options = make_pipeline(method), {"max_new_tokens": 16, "temperature": temperature}
    answer, plain = (
        pipeline.ask(COFFEE, "What?", explain=True, **options),
        pipeline.ask(COFFEE, "What?", method="plain", **options),
    )
    assert answer.before == plain.text
    assert answer.text == pipeline.ask(COFFEE, "What?", **options).text
    assert (answer.text == plain.text) == (method == "plain")


@pytest.mark.parametrize("method", [{"base": "vcd", "alpha": 0}, {"checks": ["overrule"]}], ids=str)
def test_baseline_tokens_are_sampled_once(method, make_pipeline, register_test_checks, monkeypatch):
    """Otherwise, in a low-precision dtype, rounding alone could make the two answers diverge."""
    pipeline, sampled_ids = make_pipeline(method | {"confidence": {"enabled": False}}, checkpointer=InMemorySaver()), []
    monkeypatch.setattr(
        decoder, "sample_token", lambda scores, *_: sampled_ids.append(int(scores.argmax())) or scores.argmax()
    )
    answer = pipeline.ask(COFFEE, "What?", max_new_tokens=9, explain=True, config=THREAD_CONFIG)
    assert (answer.before, len(sampled_ids)) == (pipeline.backend.decode_tokens(sampled_ids).strip(), 9)
    assert pipeline.graph.get_state(THREAD_CONFIG).values["draft"].baseline_text == answer.before


@given(*[st.lists(st.sampled_from(["a", "cup", "is", "red", ",", "猫"]), max_size=14).map(" ".join)] * 2)
def test_words_outside_the_diff_are_equal(first, second):
    def get_unchanged_words(text, spans):
        return "".join(
            char for index, char in enumerate(text) if not any(start <= index < end for start, end in spans)
        ).split()

    deleted, inserted = diff_words(first, second)
    assert get_unchanged_words(first, deleted) == get_unchanged_words(second, inserted)
    assert bool(deleted or inserted) == (first != second)
