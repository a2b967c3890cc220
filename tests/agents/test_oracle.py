"""The oracle, through OpenAI's real client against a loopback server."""

import inspect
import json
import re
import traceback

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_openai import ChatOpenAI
from openai.types.shared import chat_model

from counterview import CounterviewError, OracleSelector, register_augmentation
from counterview.agents.llm_client import LLMClient
from counterview.agents.selectors.oracle import parse_selection
from helpers.common import COFFEE, ROOT, write_jsonl

NAMES = ["color-inversion", "noise", "heavy-noise", "horizontal-flip", "vertical-flip"]


@pytest.fixture
def pipe(make_pipeline, mock_llm_server):
    return make_pipeline("self-aug", selector=OracleSelector("openai:local", base_url=mock_llm_server.url, timeout=1))


def test_only_the_question_leaves_and_only_once(pipe, mock_llm_server):
    register_augmentation("blur", defeats="tiny print")(lambda image, generator: image)
    answers = [pipe.ask(COFFEE, "Is it red?", suffix=" ONE WORD", system="PRIVATE", max_new_tokens=1) for _ in range(2)]
    assert (answers[1].selection.augmentation, answers[1].selection.reason) == (
        "color-inversion",
        "It is about colour.",
    )
    (request,) = mock_llm_server.requests
    (prompt,) = (message["content"] for message in request["messages"])
    assert prompt.endswith("Question: Is it red?")
    assert "tiny print" in prompt
    assert request["temperature"] == 0
    assert len(json.dumps(request)) < 3000
    assert "PRIVATE" not in json.dumps(request)
    assert mock_llm_server.key not in answers[0].model_dump_json() + answers[0].to_html()


@pytest.mark.parametrize("script", [[429, 500, 503], [1.5], ["Hmm.", "Choice: sepia"]])
def test_faults_are_retried(script, pipe, mock_llm_server):
    mock_llm_server.script += script
    assert pipe.select("Is it red?").augmentation == "color-inversion"
    assert len(mock_llm_server.requests) == len(script) + 1


@pytest.mark.parametrize(
    ("fault", "tries", "message"), [(500, 4, "500"), (401, 1, "401"), ("No idea.", 3, "no readable reply")]
)
def test_retries_are_bounded_and_the_key_is_in_no_error(fault, tries, message, pipe, mock_llm_server):
    mock_llm_server.script += [fault] * 9
    with pytest.raises(CounterviewError, match=message) as caught:
        pipe.ask(COFFEE, "Is it red?")
    assert len(mock_llm_server.requests) == tries
    assert mock_llm_server.key not in "".join(traceback.format_exception(caught.value))


def test_any_chat_model(make_pipeline, mock_llm_server):
    for model in (FakeListChatModel(responses=["**Colour Inversion**."]), ChatOpenAI(base_url=mock_llm_server.url)):
        assert (
            make_pipeline("fused", selector=OracleSelector(model)).select("Is it red?").augmentation
            == "color-inversion"
        )


def test_a_local_server_needs_no_key(make_pipeline, mock_llm_server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    assert (
        make_pipeline("fused", selector=OracleSelector("openai:local", base_url=mock_llm_server.url))
        .select("Red?")
        .selector
        == "oracle:openai:local"
    )


def test_langchains_variable_names_a_local_server(mock_llm_server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_API_BASE", mock_llm_server.url)
    assert "colour" in LLMClient("openai:local").request_parsed("Red?", str, "")


@pytest.mark.parametrize(
    ("model", "options", "sent"),
    [("gpt-6-luna", {}, None), ("gpt-6-astra", {}, None), ("local", {}, 0), ("local", {"temperature": 0.5}, 0.5)],
)
def test_a_temperature_goes_only_to_a_model_that_takes_it(model, options, sent, mock_llm_server):
    LLMClient(f"openai:{model}", **options).request_parsed("Red?", str, "")
    assert [request.get("temperature") for request in mock_llm_server.requests] == [sent]


def test_a_refused_temperature_is_dropped_unless_it_is_the_users(mock_llm_server):
    mock_llm_server.complaint, mock_llm_server.script = "Unsupported value: 'temperature'", [400, "One", "Two", 400]
    chat = LLMClient("openai:unheard-of")
    assert [chat.request_parsed("Red?", str, "") for _ in range(2)] == ["One", "Two"]
    assert [request.get("temperature") for request in mock_llm_server.requests] == [0, None, None]
    with pytest.raises(CounterviewError, match="temperature"):
        LLMClient("openai:unheard-of", temperature=0).request_parsed("Red?", str, "")


def test_the_docs_name_models_that_openai_still_offers():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
    named = {name for page in pages for name in re.findall(r"openai:(gpt[\w.-]*\w)", page.read_text())}
    offered, _, retiring = inspect.getsource(chat_model).partition("Deprecated values")
    assert named
    assert [name for name in named if f'"{name}"' not in offered or f'"{name}"' in retiring] == []


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        ("**Colour Inversion**.", "color-inversion"),
        ("Reason: noise would not do.\n**Choice:** `Horizontal_Flip`", "horizontal-flip"),
        ("Choice:\nheavy noise (it hides the text)", "heavy-noise"),
        ('{"reason": "x", "choice": "noise"}', "noise"),
        ("<think>Choice: noise</think>vertical-flip", "vertical-flip"),
        ("Choice: horizontal-flip or vertical-flip", None),
        ("Choice: Horizontal Flip (it does not keep sides)", "horizontal-flip"),
        ("Choice: noise\nThat is the best choice: it hides it.", "noise"),
        ("Choice: not noise", None),
        ("I can't hear you over the noise.", None),
        ("", None),
    ],
)
def test_reading_a_reply(reply, choice):
    assert getattr(parse_selection(reply, NAMES), "augmentation", None) == choice


def test_agreement(run_cli, mock_llm_server, tmp_path):
    labels = ["noise", "noise", "noise", "random-mask"]
    file = write_jsonl(
        tmp_path / "q.jsonl", [{"question": f"Number {n}?", "augmentation": label} for n, label in enumerate(labels)]
    )
    mock_llm_server.reply = lambda prompt: (
        "Rating: 7" if "Rating:" in prompt else "Choice: " + ("noise" if "Number 0" in prompt else "vertical-flip")
    )
    options = ["agreement", file, "MODEL", "--selector", "fixed"]
    result = json.loads(run_cli(*options, "--oracle", "openai:m", "--json")[1])
    assert (result["agreement"], result["rating"]) == (0.25, 7)
    assert result["confusion"]["noise"] == {"noise": 1, "vertical-flip": 3}
    assert result["distribution"][1] == {"noise": 0.25, "vertical-flip": 0.75}
    assert "75.0% of 4" in run_cli(*options)[1]
