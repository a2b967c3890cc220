"""The graph and the pipeline, as users drive them."""

import asyncio
import itertools
import json
import os
import pickle
import runpy
import shutil
import subprocess
import sys
import threading
from types import MappingProxyType, SimpleNamespace
from typing import Any, TypedDict

import numpy as np
import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from PIL import Image

from counterview import (
    Answer,
    CounterviewError,
    Selection,
    load_method,
    register_check,
    register_score,
)
from helpers import reference_decoder, tiny_models
from helpers.common import CAT, COFFEE, ROOT

QUERY = {"image": str(COFFEE), "question": "What is it?", "max_new_tokens": 12}
IMAGE_MESSAGES = [
    {"role": "user", "content": [{"type": "image", "url": str(COFFEE)}, {"type": "text", "text": "What?"}]}
]
THREAD = {"configurable": {"thread_id": "1"}}


@pytest.mark.parametrize("method", ["plain", "sci5", "self-aug"])
def test_every_way_to_run_gives_one_answer(method, make_pipeline):
    pipe = make_pipeline(method)
    text = pipe.ask(**QUERY).text
    assert text
    assert pipe.graph.invoke(QUERY)["answer"].text == text
    assert [out["answer"].text for out in pipe.graph.batch([QUERY] * 3)] == [text] * 3
    assert asyncio.run(pipe.graph.ainvoke(QUERY))["answer"].text == text
    assert "".join(event.get("text", "") for event in pipe.graph.stream(QUERY, stream_mode="custom")) == text
    stream = pipe.stream(**QUERY)
    assert "".join(stream) == stream.answer.text == text
    assert pipe.ask_many([(COFFEE, QUERY["question"])], max_new_tokens=12)[0].text == text

    async def events():
        return [event async for event in pipe.astream(**QUERY)]

    *pieces, answer = asyncio.run(events())
    assert "".join(pieces) == answer.text == text


def test_the_fan_out_has_one_node_run_per_view_and_variant(make_pipeline):
    nodes = [node for update in make_pipeline("sci7").graph.stream(QUERY) for node in update]
    assert [nodes[0], *sorted(nodes[1:-2]), *nodes[-2:]] == [
        "select",
        *["augment"] * 3,
        *["vary"] * 3,
        "decode",
        "check",
    ]


def test_as_a_subgraph(make_pipeline, caplog):
    class Mine(TypedDict):
        image: Any
        question: str
        max_new_tokens: int
        answer: Answer

    pipe = make_pipeline()
    graph = StateGraph(Mine).add_node("look", pipe.graph).add_edge(START, "look").compile(InMemorySaver())
    assert graph.invoke(QUERY, THREAD)["answer"] == graph.get_state(THREAD).values["answer"] == pipe.ask(**QUERY)
    assert not caplog.records


def test_ask_inside_a_users_checkpointed_graph(make_pipeline):
    pipe, query = make_pipeline(), QUERY | {"image": Image.open(COFFEE)}
    graph = StateGraph(dict).add_node("look", lambda _: {"text": pipe.ask(**query).text}).add_edge(START, "look")
    assert graph.compile(InMemorySaver()).invoke({}, THREAD)["text"] == pipe.ask(**QUERY).text


def test_a_misspelt_image_key_is_refused(make_pipeline):
    with pytest.raises(CounterviewError, match="needs `image`"):
        make_pipeline().graph.invoke({"images": [COFFEE], "question": "What?"})


def test_cancelling_an_async_run_stops_its_decoding(make_pipeline):
    pipe, pieces = make_pipeline(), []

    async def run():
        loop, task, cancelled = asyncio.get_running_loop(), asyncio.current_task(), threading.Event()

        def listener(event):
            if "text" in event:
                pieces.append(event)
                loop.call_soon_threadsafe(task.cancel)
                cancelled.wait()

        try:
            await pipe.graph.ainvoke(QUERY | {"max_new_tokens": 200}, {"configurable": {"listener": listener}})
        except asyncio.CancelledError:
            cancelled.set()

    asyncio.run(run())  # it returns once its threads have
    assert (len(pieces), pipe.engine.running_count) == (1, 0)


def test_a_checkpointer_keeps_the_whole_answer(make_pipeline, caplog):
    pipe = make_pipeline(checkpointer=InMemorySaver())
    answer = pipe.graph.invoke(QUERY | {"image": Image.open(COFFEE)}, THREAD)["answer"]
    assert pipe.graph.get_state(THREAD).values["answer"] == answer == pickle.loads(pickle.dumps(answer))
    # A later turn owes nothing to the earlier one.
    assert pipe.ask(CAT, "Why?", config=THREAD, max_new_tokens=5) == make_pipeline().ask(CAT, "Why?", max_new_tokens=5)
    assert pipe.ask(**QUERY).text == answer.text
    assert not caplog.records


@pytest.mark.parametrize("node", ["augment", "decode", "check"])
def test_a_run_resumes_after_an_interrupt(node, make_pipeline):
    pipe = make_pipeline("self-aug", checkpointer=InMemorySaver())
    pipe.ask(**QUERY)  # a pass that is shared with the selector rounds differently
    assert "answer" not in pipe.graph.invoke(QUERY, THREAD, interrupt_before=[node])
    assert pipe.graph.invoke(None, THREAD)["answer"] == pipe.ask(**QUERY)


def test_a_person_can_overrule_the_selector(make_pipeline):
    pipe = make_pipeline("self-aug", checkpointer=InMemorySaver())
    pipe.graph.invoke(QUERY, THREAD, interrupt_after=["select"])
    pipe.graph.update_state(THREAD, {"selection": Selection(augmentation="black")}, as_node="select")
    assert pipe.graph.invoke(None, THREAD)["answer"].rounds[1].name == "black"


def test_an_edited_prompt_and_a_swapped_view_change_the_answer(make_pipeline, device):
    pipe, unedited = make_pipeline("sci3", checkpointer=InMemorySaver()), make_pipeline("sci3").ask(**QUERY)
    for node, edit in (
        ("vary", {"prompts": {"focus": "Who is it?"}}),
        ("augment", {"views": {"black": Image.open(CAT)}}),
    ):
        pipe.graph.invoke(QUERY, THREAD, interrupt_after=[node])
        state = pipe.graph.get_state(THREAD).values
        assert (state["prompts"]["focus"], state["views"]["black"].images) == (
            unedited.rounds[1].prompt,
            unedited.rounds[2].images,
        )
        pipe.graph.update_state(THREAD, edit, as_node=node)
        answer = pipe.graph.invoke(None, THREAD)["answer"]
        assert answer.rounds[1].prompt == "Who is it?" if node == "vary" else answer.rounds[2].image.size == (451, 300)
        assert (
            unedited.token_ids
            != answer.token_ids
            == reference_decoder.paper(*tiny_models.get_shared_model("idefics3", device), answer, "sci3")
        )


RESUME = """
import sys
from langgraph.checkpoint.sqlite import SqliteSaver
from counterview import Pipeline
with SqliteSaver.from_conn_string(sys.argv[2]) as saver:
    graph = Pipeline(sys.argv[1], "sci5", dtype="float32", checkpointer=saver).graph
    for name in ("augment", "decode", "check"):
        print(graph.invoke(None, {"configurable": {"thread_id": name}})["answer"].token_ids)
"""


def test_a_run_resumes_in_a_new_process(make_pipeline, tiny_model_directory, tmp_path):
    query = QUERY | {"image": Image.open(COFFEE), "temperature": 1.0}
    with SqliteSaver.from_conn_string(str(tmp_path / "threads.db")) as saver:
        for name in ("augment", "decode", "check"):
            make_pipeline(checkpointer=saver).graph.invoke(
                query, {"configurable": {"thread_id": name}}, interrupt_before=[name]
            )
    done = subprocess.run(
        [sys.executable, "-c", RESUME, tiny_model_directory, tmp_path / "threads.db"], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == (f"{make_pipeline().ask(**query).token_ids}\n" * 3, "")


def test_a_method_object_resumes_with_its_scores_own_defaults(make_pipeline):
    register_score("strong")(lambda logits, alpha=50.0: logits.z + alpha * (logits.z - logits.c))
    pipe = make_pipeline(checkpointer=InMemorySaver())
    query = QUERY | {"method": load_method({"contrast": ["black"], "score": "strong"})}
    pipe.graph.invoke(query, THREAD, interrupt_after=["augment"])
    assert pipe.graph.invoke(None, THREAD)["answer"] == pipe.ask(**query)


def test_langgraph_json(tiny_model_directory, monkeypatch):
    monkeypatch.setenv("COUNTERVIEW_MODEL", tiny_model_directory)
    file, name = json.loads((ROOT / "langgraph.json").read_text())["graphs"]["counterview"].split(":")
    graph = runpy.run_path(str(ROOT / file))[name]
    assert len(graph.invoke(QUERY)["answer"].token_ids) == 12
    assert {"image", "question"} <= graph.get_input_jsonschema()["properties"].keys()


@pytest.mark.parametrize("way", ["batch", "sequence", "tool"])
def test_a_long_answer_stays_within_langchains_recursion_limit(way, make_pipeline, one_word_sentences):
    register_check("nothing")(lambda request: None)
    pipe, query = make_pipeline({"checks": ["nothing"]}), QUERY | {"max_new_tokens": 120}
    expected = pipe.stream(**query).answer.text
    assert len(expected.split()) > 25
    run = {
        "batch": lambda: pipe.graph.batch([query])[0]["answer"].text,
        "sequence": lambda: (pipe.graph | (lambda output: output["answer"].text)).invoke(query),
        "tool": lambda: tool("look", description="Looks.")(lambda: pipe.ask(**query).text).invoke({}),
    }
    assert run[way]() == expected


def test_a_users_node_runs_in_every_interface(make_pipeline):
    def edit_inputs(state):
        return {"prompts": {"focus": state["prompts"]["focus"].upper()}, "views": {"black": CAT}}

    original = make_pipeline("sci3")
    pipe = original.with_node("shout", edit_inputs)
    answer = pipe.ask(**QUERY)
    assert answer.rounds[1].prompt.isupper() and answer.rounds[2].image.size == (451, 300)
    assert answer.token_ids == pipe.stream(**QUERY).answer.token_ids == pipe.ask_many([QUERY])[0].token_ids
    assert answer.token_ids != original.ask(**QUERY).token_ids
    assert [node for update in pipe.graph.stream(QUERY) for node in update][3:] == ["shout", "decode", "check"]
    with pytest.raises(CounterviewError, match="'odd' returned 'draft'"):
        original.with_node("odd", lambda state: {"draft": 1}).ask(**QUERY)


def test_a_node_can_be_inserted_with_langgraphs_own_builder(make_pipeline, device):
    builder = make_pipeline("sci3").graph.builder
    builder.add_node("edit", lambda state: {"prompts": {"focus": "Who is it?"}})
    answer = builder.add_edge("vary", "edit").add_edge("edit", "decode").compile().invoke(QUERY)["answer"]
    assert answer.rounds[1].prompt == "Who is it?"
    assert answer.token_ids == reference_decoder.paper(
        *tiny_models.get_shared_model("idefics3", device), answer, "sci3"
    )


class CustomPath:
    def __fspath__(self):
        return str(COFFEE)


@pytest.mark.parametrize(
    "inputs",
    [
        {"image": CustomPath()},
        {"image": "undecodable"},
        {"seed": 2**70, "temperature": np.float32(0.5)},
        {"method": MappingProxyType({"base": "vcd"})},
        {"history": [SimpleNamespace(role="user", content="Hi"), ("assistant", "Hello")]},
    ],
    ids=lambda inputs: next(iter(inputs)),
)
def test_an_input_that_works_without_a_checkpointer_works_with_one(inputs, make_pipeline, tmp_path):
    if inputs.get("image") == "undecodable":
        inputs = {"image": shutil.copy(COFFEE, os.fsdecode(os.fsencode(tmp_path) + b"/caf\xe9.png"))}
    query, pipe = QUERY | inputs, make_pipeline("sci3", checkpointer=InMemorySaver())
    expected = make_pipeline("sci3").ask(**query).token_ids
    assert pipe.ask(**query).token_ids == expected
    pipe.graph.invoke(query, THREAD, interrupt_before=["decode"])
    assert pipe.graph.invoke(None, THREAD)["answer"].token_ids == expected


def test_langchains_cache_tells_methods_and_options_apart(make_pipeline):
    pipe, cache = make_pipeline("plain"), InMemoryCache()
    models = [pipe.as_chat_model(max_new_tokens=count) for count in (8, 4)]
    models += [
        pipe.as_chat_model(max_new_tokens=8, method="vcd"),
        make_pipeline("sci5").as_chat_model(max_new_tokens=8),
    ]
    expected = [model.invoke(IMAGE_MESSAGES).content for model in models]
    assert len(set(expected)) == 4
    assert [model.model_copy(update={"cache": cache}).invoke(IMAGE_MESSAGES).content for model in models] == expected
    pipe.backend.create_session = None  # so that only the cache can answer
    assert (
        pipe.as_chat_model(max_new_tokens=8).model_copy(update={"cache": cache}).invoke(IMAGE_MESSAGES).content
        == expected[0]
    )


def test_cancelling_the_chat_model_stops_its_decoding(make_pipeline):
    pipe, step_count = make_pipeline("plain"), itertools.count()

    async def cancel_after_first_token():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        register_score("cancel")(
            lambda logits: (next(step_count), loop.call_soon_threadsafe(task.cancel), logits.z)[-1]
        )
        with pytest.raises(asyncio.CancelledError):
            await pipe.as_chat_model(method={"score": "cancel"}, max_new_tokens=2000).ainvoke(IMAGE_MESSAGES)

    asyncio.run(cancel_after_first_token())
    assert pipe.engine.running_count == 0 and next(step_count) < 100
