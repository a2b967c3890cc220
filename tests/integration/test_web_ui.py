"""The demo page in a real browser. The tests assert only on visible state."""

import time
from contextlib import ExitStack

import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect

from counterview import load_method, register_score
from helpers.common import CAT, COFFEE
from helpers.server_fixture import serve_in_thread, wait_until_health

expect.set_options(timeout=30_000)


@pytest.fixture
def open_page(make_pipeline, browser):
    """Opens the demo page of a new server, which has a method `throttled` that decodes five tokens per second."""
    page_errors = []

    @register_score("throttled")
    def compute_throttled_score(logits):
        time.sleep(0.2)
        return logits.z

    def start_server_and_open(width=1000, height=800, **config):
        method = load_method({"name": "throttled", "score": "throttled", "contrast": ["black"]})
        server = stack.enter_context(serve_in_thread(make_pipeline("plain"), method, **config))
        page = stack.enter_context(browser.new_page(viewport={"width": width, "height": height}))
        page.server, page.requested_urls = server, []
        page.on("request", lambda request: page.requested_urls.append(request.url))
        page.on("pageerror", lambda error: page_errors.append(error))
        page.goto(server.url)
        return page

    with ExitStack() as stack:
        yield start_server_and_open
    assert not page_errors


def submit_question(page, question, method, image=COFFEE):
    page.set_input_files("#file", image)
    page.fill("#question", question)
    page.select_option("#method", method)
    page.click("#submit")


def test_each_question_renders_its_report_within_a_phone_viewport(open_page):
    page = open_page(width=390)
    expect(page.locator("#runs")).to_contain_text("tiny-model", use_inner_text=True)
    for question in ("<img src=x onerror=alert(1)> <b>Is it?</b>", "And now?"):
        submit_question(page, question, "sci3")
        expect(page.locator("#report h1")).to_have_text(question)
        for card, method in ((".before", "plain"), (".after", "sci3")):
            expect(text := page.locator(f"{card} .text")).to_be_visible()
            assert (
                text.text_content() == page.server.pipeline.ask(COFFEE, question, method=method, max_new_tokens=24).text
            )
            expect(text.locator("mark").first).to_be_visible()
    expect(page.locator(".cut")).to_be_visible()
    expect(page.locator("#description")).to_have_text(load_method("sci3").description)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("#report").evaluate("report => report.scrollHeight === report.clientHeight")
    assert page.locator(".changes td").evaluate_all("cells => cells.every(c => c.getBoundingClientRect().right < 390)")
    assert all(url.startswith((page.server.url, "data:")) for url in page.requested_urls)


def test_clicking_an_example_submits_it(open_page):
    page = open_page()
    page.select_option("#method", "plain")
    for example in page.locator("#examples button").all():
        example.click()
        expect(page.locator("#report h1")).to_have_text(example.inner_text())
        expect(page.locator(".after")).to_contain_text("the same as the model alone")
        expect(page.locator("#report .before, #report .lead mark")).to_have_count(0)
        assert example.locator("img").evaluate("image => image.naturalWidth") > 0


def test_stop_button_and_new_image_cancel_the_request(open_page):
    page = open_page(max_tokens=256)  # a complete answer would outlast `wait_until_health`
    for cancel_request in (lambda: page.click("#stop"), lambda: page.set_input_files("#file", CAT)):
        submit_question(page, "What?", "throttled")
        expect(page.locator("#text")).to_be_visible()
        expect(page.locator("#status")).to_contain_text("Writing")
        cancel_request()
        wait_until_health(page.server, requests=0, decoding=0)
        expect(page.locator("#stop")).to_be_hidden()
    assert page.inner_text("main").strip() == ""
    submit_question(page, "What?", "plain")
    expect(page.locator("#report h1")).to_be_visible()
    page.set_input_files("#file", CAT)
    expect(page.locator("#report h1")).to_be_hidden()


def test_api_key_prompt_preserves_the_selected_method(open_page):
    page = open_page(api_key="open-sesame")
    for key, message in (("guess", "That API key is wrong."), ("open-sesame", "")):
        page.fill("#key", key)
        page.press("#key", "Enter")
        expect(page.locator("#error")).to_have_text(message)
    page.route("**/completions", lambda route: route.fulfill(status=401), times=1)  # as after a restart
    submit_question(page, "What?", "vcd")
    page.press("#key", "Enter")
    expect(page.locator("#key")).to_be_hidden()
    page.click("#submit")
    expect(page.locator(".after h2")).to_contain_text("with vcd")


def test_heic_preview_invalid_image_and_lost_connection(open_page, tmp_path):
    page = open_page()
    (tmp_path / "notes.png").write_text("notes")
    page.set_input_files("#file", tmp_path / "notes.png")
    expect(page.locator("#error")).to_contain_text("not an image")
    pillow_heif.from_pillow(Image.open(COFFEE).resize((120, 80))).save(tmp_path / "photo.heic")
    page.set_input_files("#file", tmp_path / "photo.heic")
    expect(page.locator("#photo")).to_be_visible()
    expect(page.locator("#photo")).to_have_js_property("naturalWidth", 120)
    expect(page.locator("#error")).to_be_hidden()
    truncated_stream = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    for fail_request in (lambda route: route.abort(), lambda route: route.fulfill(body=truncated_stream)):
        page.route("**/completions", fail_request, times=1)
        submit_question(page, "What?", "plain")
        expect(page.locator("#error")).to_contain_text("connection to the server was lost")
        expect(page.locator("#stop")).to_be_hidden()


def test_errors_and_status_scroll_into_a_phone_viewport(open_page, tmp_path):
    page = open_page(width=360, height=400, max_tokens=256)
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(37_000_000)
    page.set_input_files("#file", tmp_path / "large.png")
    expect(page.locator("#error")).to_have_text("The file has 37.0 MB, and the limit is 36 MB.")
    expect(page.locator("#error")).to_be_in_viewport(ratio=0.9)
    submit_question(page, "   ", "plain")
    expect(page.locator("#error")).to_have_text("Type a question first.")
    expect(page.locator("#error")).to_be_in_viewport(ratio=0.9)
    assert not any(url.endswith("completions") for url in page.requested_urls)
    submit_question(page, "What?", "throttled")
    expect(page.locator("#status.busy")).to_be_in_viewport(ratio=0.9)
    page.click("#stop")


def test_token_tables_do_not_wrap_inside_a_token_on_a_phone(open_page):
    page = open_page(width=320)
    submit_question(page, "What?", "sci3")
    expect(page.locator(".changes td").first).to_be_attached()
    count_lines_per_word = """cells => cells.flatMap(cell => {
        const walker = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), lineCounts = [];
        while (walker.nextNode()) {
            for (const word of walker.currentNode.data.matchAll(/[A-Za-z]+/g)) {
                const range = new Range();
                range.setStart(walker.currentNode, word.index);
                range.setEnd(walker.currentNode, word.index + word[0].length);
                lineCounts.push(range.getClientRects().length);
            }
        }
        return lineCounts;
    })"""
    assert max(page.locator(".changes td").evaluate_all(count_lines_per_word)) == 1
    assert page.evaluate("document.documentElement.scrollWidth") == 320
