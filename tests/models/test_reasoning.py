"""Thinking models, with chat templates whose generation prompts match the real ones."""

import json
from typing import NamedTuple

import pytest
import torch
from fastapi.testclient import TestClient
from langgraph.checkpoint.memory import InMemorySaver
from PIL import Image

from counterview import CounterviewError, Pipeline, load_method
from counterview.core.lazy_image import LazyImage
from counterview.entrypoints.server.app import create_app
from counterview.entrypoints.server.config import ServerConfig
from counterview.evaluation.scoring.answer_extraction import extract_choice, extract_yes_no
from counterview.models.types import Prompt
from helpers import tiny_components, tiny_models
from helpers.common import COFFEE, read_jsonl
from helpers.logit_parity import prefill_prompts

QUESTION = "Is there a cup?"
THINKING = {"enable_thinking": True}
IMAGE_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
BASE_TEMPLATE = tiny_components.make_chat_template(IMAGE_PLACEHOLDER, "<|im_start|>", "<|im_end|>\n")
GEMMA_DELIMITERS = ("<|channel>", "<channel|>")


class ReasoningFormat(NamedTuple):
    template: str
    disabled_suffix: str | None  # follows "assistant\n" when thinking is disabled; None if it cannot be
    before_reasoning: str
    after_reasoning: str
    delimiter_tokens: tuple[str, str] = ("<think>", "</think>")


FORMATS = {
    "qwen3.5": ReasoningFormat(
        BASE_TEMPLATE + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}",
        "<think>\n\n</think>\n\n",
        "<think>\n",
        "\n</think>\n\n",
    ),
    "qwen3-vl-thinking": ReasoningFormat(BASE_TEMPLATE + "{{ '<think>\n' }}", None, "<think>\n", "\n</think>\n\n"),
    "glm-4.5": ReasoningFormat(
        BASE_TEMPLATE + "{{ '<think></think>' if enable_thinking is false else '' }}",
        "<think></think>",
        "<think>",
        "</think>",
    ),
    "glm-4.1-thinking": ReasoningFormat(BASE_TEMPLATE, None, "<think>", "</think>"),
    "gemma4": ReasoningFormat(
        "{{ 'Think.\n' if enable_thinking else '' }}" + BASE_TEMPLATE,
        "",
        "<|channel>thought\n",
        "<channel|>",
        GEMMA_DELIMITERS,
    ),
}


def build_thinking_model(format_name, device="cpu"):
    """Return a tiny Qwen3.5 and its processor. `model.forced_successors` maps a token id to the next one."""
    model, processor = tiny_models.build_model("qwen3_5", device)
    tokenizer, delimiters = processor.tokenizer, FORMATS[format_name].delimiter_tokens
    processor.chat_template = FORMATS[format_name].template
    tokenizer.add_tokens(list(delimiters), special_tokens=delimiters == GEMMA_DELIMITERS)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.get_output_embeddings().weight.data[-2:] = 0
    reasoning_start_id, model.reasoning_end_id = tokenizer.convert_tokens_to_ids(delimiters)
    model.forced_successors = (
        {tokenizer.encode("\n")[0]: reasoning_start_id} if format_name == "glm-4.1-thinking" else {}
    )

    def force_successors(module, args, kwargs, output):
        logits_to_keep = kwargs.get("logits_to_keep", 0)
        rows = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        for row, token_id in enumerate(kwargs["input_ids"][0, rows].tolist()):
            if token_id in model.forced_successors:
                output.logits[0, row, model.forced_successors[token_id]] = 100

    model.register_forward_hook(force_successors, with_kwargs=True)
    return model, processor


@torch.no_grad()
def compute_uncached_logits(model, processor, image, question, suffix, token_ids=()):
    """The prompt is written out here, independently of the chat template."""
    text = f"<|im_start|>user\n{IMAGE_PLACEHOLDER}{question}<|im_end|>\n<|im_start|>assistant\n{suffix}"
    text = ("Think.\n" if suffix.startswith("<|channel>") else "") + text
    inputs = processor(text=[text], images=[image], return_tensors="pt")
    new_ids = torch.tensor([token_ids], dtype=torch.long)
    for name, values in {
        "input_ids": new_ids,
        "attention_mask": new_ids * 0 + 1,
        "mm_token_type_ids": new_ids * 0,
    }.items():
        inputs[name] = torch.cat([inputs[name], values], 1)
    return model(**inputs.to(model.device), use_cache=False).logits[0, -1].cpu()


def decode_greedily(model, processor, suffix, token_count):
    token_ids, image = [], Image.open(COFFEE).convert("RGB")
    while len(token_ids) < token_count:
        token_ids.append(int(compute_uncached_logits(model, processor, image, QUESTION, suffix, token_ids).argmax()))
    return token_ids


@pytest.mark.parametrize("format_name", [name for name in FORMATS if FORMATS[name].disabled_suffix is not None])
def test_thinking_is_disabled_by_default(format_name, device):
    model, processor = build_thinking_model(format_name, device)
    answer = Pipeline(model, "plain", processor=processor).ask(COFFEE, QUESTION, max_new_tokens=5)
    assert answer.reasoning is None
    assert answer.token_ids == decode_greedily(model, processor, FORMATS[format_name].disabled_suffix, 5)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("is_truncated", [False, True])
def test_fusion_applies_to_the_answer_after_the_reasoning(format_name, is_truncated, device):
    (model, processor), reasoning_format = build_thinking_model(format_name, device), FORMATS[format_name]
    template_kwargs = None if reasoning_format.disabled_suffix is None else THINKING
    pipe = Pipeline(model, "vcd", processor=processor, chat_template_kwargs=template_kwargs)
    model.forced_successors = {}
    reasoning_ids = decode_greedily(model, processor, reasoning_format.before_reasoning, 6)
    if not is_truncated:
        reasoning_ids = reasoning_ids[: reasoning_ids.index(reasoning_ids[4]) + 1]
        model.forced_successors = {reasoning_ids[-1]: model.reasoning_end_id}
    answer = pipe.ask(COFFEE, QUESTION, max_new_tokens=1, max_reasoning_tokens=6 if is_truncated else 50, explain=True)
    assert answer.reasoning == processor.decode(reasoning_ids).strip()
    suffix = reasoning_format.before_reasoning + answer.reasoning + reasoning_format.after_reasoning
    original, contrast = (
        compute_uncached_logits(model, processor, answer_round.image, answer_round.prompt, suffix)
        for answer_round in answer.rounds
    )
    [token_id], candidate = answer.token_ids, answer.steps[0].candidates[0]
    is_implausible = original.softmax(0) < 0.1 * original.softmax(0).max()
    assert token_id == int((2 * original - contrast).masked_fill(is_implausible, -torch.inf).argmax())
    expected = [float(original[token_id]), float(contrast[token_id])]
    assert [candidate.logit, candidate.contrast] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("format_name", ["qwen3.5", "qwen3-vl-thinking", "glm-4.1-thinking"])
def test_probes_and_selectors_get_empty_reasoning(format_name, device):
    (model, processor), reasoning_format = build_thinking_model(format_name, device), FORMATS[format_name]
    pipe = Pipeline(model, "vacode", processor=processor, chat_template_kwargs=THINKING)
    image, suffix = (
        Image.open(COFFEE).convert("RGB"),
        reasoning_format.before_reasoning + reasoning_format.after_reasoning,
    )
    model.forced_successors = {}
    with pipe.model.enter_inference_mode():
        [state] = prefill_prompts(pipe.model, Prompt(QUESTION, (LazyImage(image),)))
    expected = compute_uncached_logits(model, processor, image, QUESTION, suffix)
    torch.testing.assert_close(state.logits.cpu(), expected, atol=1e-3, rtol=0)
    selection = pipe.select(QUESTION, COFFEE)
    pipe.clear_caches()
    assert pipe.ask(COFFEE, QUESTION, max_new_tokens=1, max_reasoning_tokens=5).selection == selection


def test_every_interface_returns_the_same_reasoning_and_answer():
    model, processor = build_thinking_model("qwen3.5")
    pipe, question = Pipeline(model, "sci3", processor=processor, checkpointer=InMemorySaver()), "<think>Why?"
    options = {"chat_template_kwargs": THINKING, "max_new_tokens": 4, "max_reasoning_tokens": 8}
    answer, stream = pipe.ask(COFFEE, question, **options), pipe.stream(COFFEE, question, **options)
    assert answer.reasoning
    assert "".join(stream) == answer.text != pipe.ask(COFFEE, question, max_new_tokens=4).text
    [batch_answer] = pipe.ask_many([(COFFEE, question)], **options)
    config = {"configurable": {"thread_id": "1"}}
    pipe.graph.invoke({"image": str(COFFEE), "question": question, **options}, config, interrupt_before=["decode"])
    for other in (stream.answer, batch_answer, pipe.graph.invoke(None, config)["answer"]):
        assert (other.reasoning, other.token_ids) == (answer.reasoning, answer.token_ids)
    message = pipe.as_chat_model(**options).invoke("Why?")
    assert message.additional_kwargs["reasoning_content"] == pipe.ask(None, "Why?", **options).reasoning


def test_the_server_forwards_chat_template_kwargs():
    model, processor = build_thinking_model("qwen3.5")
    pipe, path = Pipeline(model, "plain", processor=processor), "/v1/chat/completions"
    app = create_app(pipe, "tiny", {"plain": load_method("plain")}, ServerConfig(max_tokens=2))
    client = TestClient(app, "http://127.0.0.1")
    body = {"model": "plain", "messages": [{"role": "user", "content": "Why?"}], "chat_template_kwargs": THINKING}
    message = client.post(path, json=body).json()["choices"][0]["message"]
    answer = pipe.ask(None, "Why?", chat_template_kwargs=THINKING, max_new_tokens=2, max_reasoning_tokens=8)
    assert (message["reasoning_content"], message["content"]) == (answer.reasoning, answer.text)
    events = client.post(path, json=body | {"stream": True}).text.split("data: ")
    assert json.loads(events[-2])["choices"][0]["delta"] == {"reasoning_content": answer.reasoning}
    body["messages"] += [message, {"role": "user", "content": "And?"}]
    assert client.post(path, json=body).status_code == 200
    for name in ("chat_template", "messages", "tokenize", "enable_thinkng"):
        response = client.post(path, json=body | {"chat_template_kwargs": {name: "x"}})
        assert (response.status_code, "unknown chat template option" in response.text) == (400, True)


def test_the_command_line_forwards_chat_template_kwargs(run_cli, pope, tmp_path):
    model, processor = build_thinking_model("qwen3.5")
    model.config.text_config.max_position_embeddings = 320  # limits the reasoning to 80 tokens
    for component in (model, processor):
        component.save_pretrained(tmp_path / "model")
    options = ("--model", tmp_path / "model", "--dtype float32 --method plain --max-new-tokens 2")
    thinking_options = (*options, "--template enable_thinking=true")
    assert json.loads(run_cli("ask", COFFEE, "Why?", *thinking_options, "--json")[1])["reasoning"]
    assert run_cli("eval", "pope", pope, *thinking_options, "--limit 2 --out", tmp_path / "run")[0] == 0
    assert all(record["reasoning"] for record in read_jsonl(tmp_path / "run" / "answers.jsonl"))
    assert run_cli("eval", "pope", pope, *options, "--limit 2 --out", tmp_path / "run")[0] == 2


def test_enabling_thinking_without_template_support_raises(make_pipeline):
    with pytest.raises(CounterviewError, match="no thinking mode"):
        make_pipeline().ask(COFFEE, QUESTION, chat_template_kwargs=THINKING)
    answer = make_pipeline().ask(COFFEE, "Why?", chat_template_kwargs={"enable_thinking": False}, max_new_tokens=1)
    assert answer.reasoning is None


def test_answer_extraction_skips_the_reasoning():
    options = {"A": "a cat", "B": "a dog"}
    assert extract_choice("A. is wrong, so B.</think> B", options) == "B"
    assert extract_choice("<think>A. It could be", options) is None
    assert extract_yes_no("<think>Yes, maybe.</think>\n\nNo.") == "no"


def test_a_prompt_longer_than_the_qformer_limit_is_rejected():
    model, processor = tiny_models.get_shared_model("instructblip", "cpu")
    with pytest.raises(CounterviewError, match="past the Q-Former's limit of 512"):
        Pipeline(model, "plain", processor=processor).ask(COFFEE, "Why? " * 300)
