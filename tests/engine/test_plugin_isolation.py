"""A plug-in may block, exit or call the pipeline, and only its own query is affected."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import counterview
from counterview import CounterviewError
from counterview.engine.coroutines import WorkItem
from helpers.common import CAT, COFFEE

TIMEOUT_SECONDS = 60
OPTIONS = {"max_new_tokens": 3}
PLUGIN_KINDS = ["augmentation", "variant", "selector", "coroutine-selector", "score", "rule", "check", "node"]


def install_plugin(kind, pipe, action):
    """Return a pipeline and a method whose plug-in of that kind calls `action`."""

    def select_as_coroutine(request):
        yield from request.backend.compute_next_logits([request.prompt(None)])
        return action() and "noise"

    counterview.register_augmentation("augmentation")(lambda image, generator: action() and image)
    counterview.register_prompt_variant("variant")(lambda question: action() and question)
    counterview.register_selector("selector")(lambda request: action() and "noise")
    counterview.register_selector("coroutine-selector")(select_as_coroutine)
    counterview.register_score("score")(lambda logits: action() and logits.z)
    counterview.register_candidate_rule("rule")(lambda logits: action() and logits.z > -1e9)
    counterview.register_check("check")(lambda request: action() and None)
    if kind == "node":
        return pipe.with_node("node", lambda state: action() and None), "plain"
    key = {"augmentation": "contrast", "variant": "contrast", "rule": "candidates", "check": "checks"}.get(kind)
    value = [kind] if key in ("contrast", "checks") else kind
    return pipe, {"base": "vacode", "selector": "fixed"} | {key or kind.rpartition("-")[2]: value}


def run_astream(pipe, *arguments, **options):
    async def collect():
        return [event async for event in pipe.astream(*arguments, **OPTIONS, **options)][-1]

    return asyncio.run(asyncio.wait_for(collect(), TIMEOUT_SECONDS))


@pytest.mark.parametrize("kind", PLUGIN_KINDS)
def test_a_blocked_plugin_delays_no_other_query(kind, make_pipeline):
    has_entered, is_released, other = threading.Event(), threading.Event(), make_pipeline("plain")
    pipe, method = install_plugin(kind, other, lambda: has_entered.set() or is_released.wait(TIMEOUT_SECONDS))
    counterview.register_augmentation("dim")(lambda image, generator: image / 2)
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(lambda: pipe.stream(COFFEE, "What?", method=method, **OPTIONS).answer)
        assert has_entered.wait(TIMEOUT_SECONDS)
        assert len(run_astream(other, CAT, "Why?", method={"base": "vcd", "contrast": ["dim"]}).token_ids) == 3
        assert not blocked.done()
        is_released.set()
        assert len(blocked.result().token_ids) == 3


@pytest.mark.parametrize("kind", PLUGIN_KINDS)
@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError, KeyboardInterrupt])
def test_a_plugin_that_exits_fails_only_its_own_query(kind, error, make_pipeline):
    def raise_error():
        raise error

    other = make_pipeline("plain")
    pipe, method = install_plugin(kind, other, raise_error)
    with pytest.raises(CounterviewError, match=error.__name__):
        run_astream(pipe, COFFEE, "What?", method=method)
    assert len(run_astream(other, CAT, "Why?").token_ids) == 3


@pytest.mark.parametrize("kind", PLUGIN_KINDS)
def test_a_plugin_can_call_the_pipeline_while_other_queries_run(kind, make_pipeline):
    inner, inner_texts = make_pipeline("vcd"), set()
    expected = inner.ask(CAT, "Why?", **OPTIONS).text

    def call_pipeline():
        inner.clear_caches()
        inner_texts.update([inner.ask(CAT, "Why?", **OPTIONS).text, run_astream(inner, CAT, "Why?").text])
        return True

    pipe, method = install_plugin(kind, inner, call_pipeline)
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda image: run_astream(pipe, image, "What?", method=method), [COFFEE, CAT])
        assert [len(answer.token_ids) for answer in answers] == [3, 3]
    assert inner_texts == {expected}


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_ctrl_c_reaches_only_the_main_threads_query(make_pipeline, request):
    """The other query signals the main thread from its own code, in the steps of which it is a part."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    engine, has_main_started, stepping_threads = make_pipeline("plain").engine, threading.Event(), set()

    def run_forever():
        while True:
            has_main_started.set()
            yield [WorkItem(list, "main")]

    def interrupt_main_thread():
        for step in range(200):
            stepping_threads.add(threading.current_thread())
            if step == 100:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            yield [WorkItem(list, "other")]
        return "finished"

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: has_main_started.wait() and engine.run(interrupt_main_thread()))
        with pytest.raises(KeyboardInterrupt):
            engine.run(run_forever())
        assert other.result(TIMEOUT_SECONDS) == "finished"
    assert threading.main_thread() not in stepping_threads
