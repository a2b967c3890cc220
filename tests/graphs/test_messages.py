"""Conversations: the order of their parts, LangChain's messages, and the chat model."""

import asyncio
import base64

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.output_parsers import StrOutputParser
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from PIL import Image

from counterview import CounterviewError
from helpers import tiny_models
from helpers.common import CAT, COFFEE

B64 = base64.b64encode(COFFEE.read_bytes()).decode()
URL = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{B64}"}}
ASKED = HumanMessage([URL, {"type": "text", "text": "What?"}])
SHORT = {"max_new_tokens": 8}


def generate(device, *turns):
    """Stock greedy decoding, on turns that alternate from the user's."""
    model, processor = tiny_models.get_shared_model("idefics3", device)
    messages = [
        {
            "role": ("user", "assistant")[n % 2],
            "content": [
                {"type": "text", "text": part}
                if isinstance(part, str)
                else {"type": "image", "image": Image.open(part)}
                for part in parts
            ],
        }
        for n, parts in enumerate(turns)
    ]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, **options).to(device)
    return model.generate(**inputs, do_sample=False, **SHORT)[0, -8:].tolist()


@pytest.mark.parametrize(
    "turns",
    [
        [["Mine:", COFFEE, "Theirs:", CAT]],
        [["Which is it?", COFFEE]],
        [[COFFEE, "or", CAT, "?"]],
        [[COFFEE]],
        [["Mine:", COFFEE], ["Nice."], [CAT]],
        [[COFFEE], ["A cup."], ["And this", CAT, "one?"]],
    ],
)
def test_parts_keep_their_order(turns, make_pipeline, device):
    history = [(("user", "assistant")[n % 2], parts) for n, parts in enumerate(turns[:-1])]
    assert make_pipeline("plain").ask(None, turns[-1], history=history, **SHORT).token_ids == generate(device, *turns)


def test_a_variant_and_a_suffix_move_no_image(make_pipeline):
    answer = make_pipeline("sci3").ask(None, ["Mine:", COFFEE, "Theirs:", CAT], suffix="Which?", max_new_tokens=1)
    assert [one.parts for one in answer.rounds[:2]] == [
        ("Mine:", None, "Theirs:", None, "Which?"),
        ("Mine:", None, "Go by the image's details.\nTheirs:", None, "Which?"),
    ]
    assert len(make_pipeline("m3id").ask(None, ["Mine:", COFFEE], max_new_tokens=1).rounds[1].images) == 0


@pytest.mark.parametrize(
    "block",
    [
        URL,
        {"type": "image_url", "image_url": URL["image_url"]["url"]},
        {"type": "image", "base64": B64, "mime_type": "image/png"},
        {"type": "image", "source_type": "base64", "data": B64, "mime_type": "image/png"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": B64}},
        {"type": "image", "url": str(COFFEE)},
    ],
)
def test_the_graph_takes_and_returns_messages(block, make_pipeline):
    pipe = make_pipeline("vcd")
    asked, reply = pipe.graph.invoke({"messages": [HumanMessage([block, "What?"])], **SHORT})["messages"]
    answer = pipe.ask(COFFEE, "What?", **SHORT)
    assert (asked.type, reply.type, reply.content) == ("human", "ai", answer.text)
    assert reply.response_metadata["explanation"] == answer.explanation


def test_a_thread_of_messages_is_a_conversation(make_pipeline, caplog):
    pipe, thread = make_pipeline("sci3"), {"configurable": {"thread_id": "1"}}
    inner = make_pipeline("sci3", checkpointer=InMemorySaver()).graph
    first = inner.invoke({"messages": [SystemMessage("Be brief."), ASKED], **SHORT}, thread)["messages"][-1]
    second = inner.invoke({"messages": [("user", "Why?")]}, thread)["messages"][-1]
    as_dicts = [{"role": "user", "content": "What?"}, {"role": "assistant", "content": first.content}]
    assert second.content == pipe.ask(COFFEE, "Why?", system="Be brief.", history=as_dicts, **SHORT).text
    as_messages = [SystemMessage("Be brief."), ASKED, AIMessage(first.content)]
    assert second.content == pipe.ask(None, "Why?", history=as_messages, **SHORT).text
    assert not caplog.records


@pytest.mark.parametrize("query", [{"messages": [ASKED]}, {"image": COFFEE, "question": "What?"}])
def test_messages_stream(query, make_pipeline):
    pipe = make_pipeline("vcd")
    chunks = [chunk for chunk, _ in pipe.graph.stream(query | SHORT, stream_mode="messages")]
    assert len(chunks) > 2
    assert "".join(chunk.content for chunk in chunks) == pipe.ask(COFFEE, "What?", **SHORT).text


def test_the_chat_model(make_pipeline):
    pipe = make_pipeline("vcd")
    model, answer = pipe.as_chat_model(**SHORT), pipe.ask(COFFEE, "What?", **SHORT)
    chunks = list(model.stream([ASKED]))
    assert model.invoke([ASKED]).content == sum(chunks[1:], chunks[0]).content == answer.text
    assert chunks[-1].usage_metadata["input_tokens"] == answer.prompt_tokens
    assert asyncio.run((model | StrOutputParser()).ainvoke([ASKED])) == answer.text
    assert model.bind(method="plain").invoke([ASKED]).content == pipe.ask(COFFEE, "What?", method="plain", **SHORT).text
    assert model.invoke([ASKED], stop=[answer.text[5:7]]).content == answer.text[:5].strip()
    graph = StateGraph(MessagesState).add_node("look", lambda state: {"messages": model.invoke(state["messages"])})
    streamed = graph.add_edge(START, "look").compile().stream({"messages": [ASKED]}, stream_mode="messages")
    assert "".join(chunk.content for chunk, _ in streamed) == answer.text


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([ASKED, AIMessage("A cup.")], "last message"),
        ([SystemMessage([URL]), ASKED], "system message"),
        ([HumanMessage([{"type": "audio", "base64": "AAAA"}])], "text or an image"),
        ([HumanMessage("")], "empty"),
    ],
)
def test_messages_that_cannot_be_answered(messages, words, make_pipeline):
    with pytest.raises(CounterviewError, match=words):
        make_pipeline().graph.invoke({"messages": messages})


def test_a_question_outranks_messages_unless_it_only_lingers(make_pipeline):
    pipe, thread = make_pipeline("plain", checkpointer=InMemorySaver()), {"configurable": {"thread_id": "1"}}

    def asked(**state):
        answer = pipe.graph.invoke(state | {"max_new_tokens": 1}, thread)["answer"]
        return answer.question, len(answer.rounds[0].images)

    assert asked(messages=[("user", "Audit it.")], image=COFFEE, question="A cup?") == ("A cup?", 1)
    assert asked(question="A cup?") == ("A cup?", 1)
    assert asked(messages=[("ai", "Done."), ("user", "Why?")]) == ("Why?", 0)
    assert asked(messages=[("user", "Who?")], question="A dog?") == ("A dog?", 1)
    thread["configurable"]["thread_id"] = "2"
    assert asked(messages=[("user", "What?")], image=COFFEE) == ("What?", 1)
    assert asked(messages=[HumanMessage([{"type": "image", "image": Image.open(CAT)}, "And?"])]) == ("And?", 2)
