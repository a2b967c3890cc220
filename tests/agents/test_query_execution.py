"""What a query computes, skips and refuses, whichever interface runs it."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from counterview import (
    CounterviewError,
    load_method,
    register_selector,
)
from counterview.augmentations.registry import Augmentation
from counterview.models.kv_cache.packed_cache import PackedKVCache
from counterview.models.model_adapter import ModelAdapter
from helpers import reference_decoder, tiny_models
from helpers.common import CAT, COFFEE, ROCKET, record_calls

QUERY = {"image": str(COFFEE), "question": "What is it?", "max_new_tokens": 12}


@pytest.mark.usefixtures("disable_cuda_graphs")
def test_the_defaults_selector_takes_no_pass_of_its_own(make_pipeline, monkeypatch):
    pipe, passes = make_pipeline("fused"), record_calls(monkeypatch, ModelAdapter, "forward", lambda self, **inputs: 1)
    pipe.ask(CAT, "Why?", max_new_tokens=1)

    def count(question, method):
        passes.clear()
        pipe.ask(CAT, question, method=method, max_new_tokens=1)
        return len(passes)

    assert count("How so?", "fused") == count("And why?", "plain") == 1


def test_a_view_that_no_round_reads_is_not_drawn(make_pipeline, monkeypatch):
    drawn = record_calls(monkeypatch, Augmentation, "__call__", lambda self, *_, **__: self.name)
    answer = make_pipeline(load_method("vcd").with_settings({"beta": 1})).ask(**QUERY)
    assert not drawn
    assert answer.rounds[1].image != answer.rounds[0].image
    assert len(drawn) == 1


def test_an_answer_says_only_what_ran(make_pipeline):
    pipe = make_pipeline({"base": "vacode", "selector": "fixed", "name": "mine"})
    ran, idle = (
        pipe.ask(COFFEE, "How many cups?", method=pipe.method.with_settings({"beta": beta}), max_new_tokens=4)
        for beta in (0, 1)
    )
    changed = sum(step.changed for step in ran.steps)
    assert (ran.kind, ran.augmentation, ran.rounds[1].ran) == ("count", "noise", True)
    assert (
        ran.explanation
        == f"For this question on a count, mine weighed the input against noise, which changed {changed} of 4 tokens."
    )
    assert (idle.selection.augmentation, idle.augmentation, idle.rounds[1].ran) == ("noise", None, False)
    assert "noise" not in idle.explanation and "contrast round" not in idle.to_html()
    assert "contrast round" in ran.to_html()


def test_results_depend_on_the_seed_and_not_on_order_or_threads(make_pipeline):
    queries = [(photo, f"Is it {n}?") for n in range(3) for photo in (COFFEE, CAT, ROCKET)]
    options = {"max_new_tokens": 8, "temperature": 1.0, "seed": 5}
    alone = [make_pipeline().ask(*query, **options).token_ids for query in queries]
    pipe = make_pipeline()
    assert [answer.token_ids for answer in pipe.ask_many(queries[::-1], **options)][::-1] == alone
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda query: pipe.ask(*query, **options).token_ids, queries)) == alone
    assert pipe.ask(*queries[0], **options | {"seed": 6}).token_ids != alone[0]


def test_stop_strings_and_the_context_limit(make_pipeline, monkeypatch):
    pipe = make_pipeline()
    whole = pipe.ask(**QUERY)
    stop = whole.text[8:12]
    stopped = pipe.ask(**QUERY, stop=stop)
    assert (stopped.text, stopped.finish_reason) == (whole.text.partition(stop)[0].strip(), "stop")
    monkeypatch.setattr(pipe.model, "context_length", whole.prompt_tokens + 5)
    assert len(pipe.ask(COFFEE, QUERY["question"], method="vcd", max_new_tokens=10**6).token_ids) == 5


def test_bulk_skips_the_selector_only_where_no_token_is_contested(make_pipeline):
    asked = []
    register_selector("counting")(lambda request: asked.append(request.question) or "noise")
    queries = [(COFFEE, f"Is it {n}?") for n in range(12)]
    pipe = make_pipeline({"base": "vacode", "selector": "counting", "beta": 0.8})
    answers = pipe.ask_many(queries, max_new_tokens=2)
    assert 0 < len(asked) < len(queries)
    assert [answer.question for answer in answers if answer.selection] == asked
    assert [answer.token_ids for answer in answers] == [
        pipe.ask(*query, max_new_tokens=2).token_ids for query in queries
    ]


@pytest.mark.parametrize("explain", [False, True])
def test_a_half_counts_only_at_the_first_token(explain, make_pipeline, device):
    fixed = {"base": "fused@0.2", "selector": "fixed", "selector_options": {"augmentation": "horizontal-flip"}}
    answer = make_pipeline(fixed).ask(COFFEE, "Is the man on the left smiling?", max_new_tokens=12, explain=explain)
    assert "left-half+if-left" in [round_.name for round_ in answer.rounds]
    assert answer.token_ids == reference_decoder.decode(
        *tiny_models.get_shared_model("idefics3", device), answer, reference_decoder.mirror_square(answer)
    )
    throughout = {"opening": [], "support": ["horizontal-flip+swap-sides", "left-half+if-left"]}
    other = make_pipeline(fixed | {"choices": {"horizontal-flip": throughout}}).ask(
        COFFEE, answer.question, max_new_tokens=12
    )
    assert other.token_ids[0] == answer.token_ids[0]
    assert other.token_ids != answer.token_ids


def test_crops_switch_off_on_a_model_that_sees_enough(make_pipeline):
    recipe = {"support": ["upper-left"], "score": "sci"}  # the tiny model sees 64 x 64
    assert [len(make_pipeline(recipe | {"max_resolution": n}).ask(**QUERY).rounds) for n in (4096, 4095)] == [2, 1]


@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError, None])
def test_a_fault_or_a_dropped_stream_leaves_the_pipeline_usable(fault, make_pipeline, monkeypatch):
    pipe, expected, threads = make_pipeline(), make_pipeline().ask(**QUERY), threading.active_count()
    if fault:
        calls, forward = iter(range(99)), ModelAdapter.forward

        def failing(self, **inputs):
            logits = forward(self, **inputs)
            if next(calls) == 7:
                raise fault
            return logits

        monkeypatch.setattr(ModelAdapter, "forward", failing)
        with pytest.raises(fault):
            pipe.ask(**QUERY)
    else:
        next(pipe.stream(**QUERY))
    assert (pipe.engine.running_count, threading.active_count()) == (0, threads)
    assert pipe.ask(**QUERY).token_ids == expected.token_ids


def test_memory_stays_under_the_caches_bound(make_pipeline):
    def held():
        gc.collect()
        return sum(cache.nbytes for cache in gc.get_objects() if type(cache) is PackedKVCache)

    before, pipe = held(), make_pipeline("vcd", cache_bytes=100_000)
    queries = [(Image.new("RGB", (40, 40), (n, 0, n // 2)), "What?") for n in range(100)]
    answers = pipe.ask_many(queries, max_new_tokens=2)
    assert len(answers) == 100
    assert 50_000 < held() - before <= 100_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "temprature.*temperature"),
        ({"top_p": 2}, "top_p"),
        ({"question": " ", "image": None}, "empty"),
        ({"image": 5}, "not int"),
    ],
)
def test_mistakes_are_named(options, message, make_pipeline):
    with pytest.raises(CounterviewError, match=message):
        make_pipeline().ask(**QUERY | options)
