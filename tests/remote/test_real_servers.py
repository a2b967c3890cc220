"""SmolVLM behind our own server and behind llama.cpp's, compared with the local backend."""

import subprocess
import sys
from types import SimpleNamespace

import openai
import pytest

from counterview import CounterviewError, Pipeline, RemoteModel, load_method
from counterview.core.query import ONE_WORD_INSTRUCTION
from counterview.models.types import Prompt
from helpers.common import COFFEE
from helpers.llama_cpp import convert_checkpoint, install_llama_server, serve_llama_cpp
from helpers.server_fixture import request_completion, serve_in_thread

GREEDY = load_method("plain").with_settings({"confidence.enabled": False})
NO_IMAGE_CONTRAST = load_method("vcd").with_settings({"contrast": ["no-image"], "confidence.enabled": False})
COMMAND_LINE_PROGRAM = """
import atexit, sys
from counterview.entrypoints.cli.main import main
atexit.register(lambda: print("transformers" in sys.modules))
main()
"""


@pytest.fixture(scope="module")
def server(pretrained_pipeline):
    with serve_in_thread(pretrained_pipeline, GREEDY, max_tokens=64) as server:
        yield server


@pytest.fixture(scope="module")
def remote(server):
    return Pipeline(RemoteModel("plain", f"{server.url}/v1"), "plain")


@pytest.mark.parametrize("method", ["plain", NO_IMAGE_CONTRAST], ids=["plain", "contrast"])
@pytest.mark.parametrize("question", ["What is in the cup?", f"How many cups are there?{ONE_WORD_INSTRUCTION}"])
def test_answers_and_confidences_equal_the_local_ones(remote, pretrained_pipeline, method, question):
    actual, expected = (p.ask(COFFEE, question, method=method, max_new_tokens=8) for p in (remote, pretrained_pipeline))
    assert (actual.text, actual.finish_reason) == (expected.text, expected.finish_reason)
    assert (actual.prompt_tokens, len(actual.token_ids)) == (expected.prompt_tokens, len(expected.token_ids))
    assert actual.confidence == pytest.approx(expected.confidence, abs=0.01)


def test_sci_gets_raw_logits_from_our_server(remote, pretrained_pipeline):
    method = load_method("sci3").with_settings({"contrast": ["no-image"]})
    actual, expected = (
        pipe.ask(COFFEE, "Is there a spoon?", method=method, max_new_tokens=1, explain=True).steps[0].candidates
        for pipe in (remote, pretrained_pipeline)
    )
    assert {each.token: each.support for each in actual} == pytest.approx(
        {each.token: each.support for each in expected}, abs=0.01
    )


@pytest.mark.parametrize("space", ["", " "])
def test_our_server_continues_a_reply_where_it_stopped(server, space):
    def complete(*messages, **extra_body):
        [choice] = server.client.chat.completions.create(
            model="plain",
            messages=[{"role": "user", "content": "What is the capital of France?"}, *messages],
            logprobs=True,
            extra_body=extra_body | {"detailed_logprobs": True},
        ).choices
        return choice.logprobs.content

    first, *expected = complete()
    actual = complete({"role": "assistant", "content": space + first.token.strip()}, continue_final_message=True)
    assert [entry.token for entry in actual] == [entry.token for entry in expected]
    assert [entry.logprob for entry in actual] == pytest.approx([entry.logprob for entry in expected], abs=0.01)
    assert bytes(actual[-1].bytes) == b"<end_of_utterance>"


def test_a_proxy_adds_a_confidence(remote, pretrained_pipeline):
    with serve_in_thread(remote) as proxy:
        completion = request_completion(proxy, "What is in the cup?", model="plain", logprobs=True, top_logprobs=3)
    expected = pretrained_pipeline.ask(COFFEE, "What is in the cup?", method="plain", max_new_tokens=24)
    assert completion.choices[0].message.content == expected.text
    assert completion.counterview["confidence"] == pytest.approx(expected.confidence, abs=0.01)
    assert (
        b"".join(bytes(entry.bytes) for entry in completion.choices[0].logprobs.content).strip()
        == expected.text.encode()
    )


def test_the_command_line_needs_no_transformers(server, remote):
    arguments = ["ask", COFFEE, "What is in the cup?", "--model", "plain", "--model-url", f"{server.url}/v1"]
    command = [sys.executable, "-c", COMMAND_LINE_PROGRAM, *arguments, "--method", "plain"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == [remote.ask(COFFEE, "What is in the cup?").text, "False"]


def score_unlisted_token(pipeline):
    pairs = [(Prompt("What is the capital of France?"), " dog")]
    [[logprob]] = pipeline.engine.run(pipeline.backend.compute_token_logprobs(pairs))
    return logprob


@pytest.mark.slow
def test_llama_cpp_answers_fuses_and_reports_errors(pretrained_pipeline, tmp_path):
    """It uses one image, as each takes up to a minute. llama.cpp tiles it differently from the local processor."""
    if not (executable := install_llama_server(tmp_path / "environment")):
        pytest.skip("neither llama-server nor micromamba is installed")
    questions = ["What is in the cup?", "What color is the cup?", "Is there a spoon?", "How many cups are there?"]
    queries, options = [(COFFEE, question) for question in questions], {"suffix": ONE_WORD_INSTRUCTION}
    with serve_llama_cpp(executable, *convert_checkpoint(tmp_path)) as url:
        remote = Pipeline(RemoteModel("smolvlm", url, max_concurrency=1), "plain")
        answers = remote.ask_many(queries, max_new_tokens=6, **options)
        server = SimpleNamespace(client=openai.OpenAI(base_url=url, api_key="none"))
        text = questions[0] + ONE_WORD_INSTRUCTION
        direct = request_completion(server, text, model="smolvlm", temperature=0, max_tokens=6, logprobs=True)
        direct_logprobs = [entry.logprob for entry in direct.choices[0].logprobs.content]
        fused = remote.ask(COFFEE, "Describe the image.", method=NO_IMAGE_CONTRAST, max_new_tokens=8)
        forced_logprob = score_unlisted_token(remote)
        with pytest.raises(CounterviewError, match="exceeds the available context"):
            remote.ask(None, "word " * 3000)
    expected = pretrained_pipeline.ask_many(queries, method="plain", max_new_tokens=6, **options)
    assert sum(actual.text == local.text for actual, local in zip(answers, expected)) >= 3
    assert [step.model_logprob for step in answers[0].steps] == pytest.approx(direct_logprobs, abs=0.1)
    assert all(0 < answer.confidence < 1 for answer in answers)
    assert forced_logprob == pytest.approx(score_unlisted_token(pretrained_pipeline), abs=1)
    assert fused.is_exact and fused.rounds[1].ran and any(step.changed for step in fused.steps)
