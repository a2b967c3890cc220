"""The earlier turns of a chat are computed once per view."""

import pytest
import torch

from counterview import Pipeline
from counterview.core.query import Turn
from counterview.models.model_adapter import ModelAdapter
from counterview.models.runners import packed_runner
from counterview.models.types import Prompt
from counterview.models.vlm import VisionLanguageModel
from helpers import reference_decoder, tiny_models
from helpers.common import CAT, COFFEE, record_calls
from helpers.logit_parity import IMAGES, prefill_prompts

pytestmark = pytest.mark.usefixtures("disable_cuda_graphs")


def make_history(exchange_count, image_count=1, noun="cup"):
    turns = []
    for index in range(exchange_count):
        turns.append(Turn(role="user", content=f"And number {index}?", images=0 if index else image_count))
        turns.append(Turn(role="assistant", content=f"It is a {noun}, {index} times. " * 3, images=0))
    return tuple(turns)


def compute_uncached_logits(model, processor, prompt):
    images = [{"type": "image", "image": image.pixels} for image in prompt.lazy_images]
    history = [
        {"role": turn.role, "content": [*images[: turn.images], {"type": "text", "text": turn.content}]}
        for turn in prompt.history
    ]
    inputs = reference_decoder.stock_inputs(model, processor, [], prompt.text, history)
    return model(**inputs, use_cache=False).logits[0, -1].cpu()


def record_batch_lengths(monkeypatch):
    return record_calls(monkeypatch, ModelAdapter, "forward", lambda self, **inputs: inputs["position_ids"].shape[-1])


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "gemma3", "llama4", "qwen3_5", "qwen4", "lfm2_vl"])
@torch.no_grad()
def test_each_turn_is_exact_and_prefills_only_new_tokens(family, device, monkeypatch):
    """Three turns on two images and on none, in chunks; then a repeated turn and an edited history."""
    monkeypatch.setattr(packed_runner, "PREFILL_CHUNK_TOKENS", 50)
    model, processor = tiny_models.get_shared_model(family, device)
    vlm, batch_lengths, token_counts = VisionLanguageModel(model, processor), record_batch_lengths(monkeypatch), []
    for exchange_count, noun in [(2, "cup"), (3, "cup"), (4, "cup"), (4, "cup"), (3, "dog")]:
        prompts = [
            Prompt(text, images, history=make_history(exchange_count, len(images), noun))
            for images in [(), *zip(IMAGES[:2])]
            for text in ("What now?", "Look. What now?")
        ]
        batch_lengths.clear()
        states = prefill_prompts(vlm, *prompts)
        token_counts.append(sum(batch_lengths))
        for prompt, state in list(zip(prompts, states))[exchange_count % 2 :: 2]:
            assert (state.logits.cpu() - compute_uncached_logits(model, processor, prompt)).abs().max() < 1e-3
    assert token_counts[3] < token_counts[2] == pytest.approx(token_counts[1], abs=6)
    assert token_counts[4] > 2 * token_counts[1]


def test_a_long_chat_has_constant_cost_per_turn_and_is_cached_once(make_pipeline, monkeypatch):
    pipe, history, token_counts, bytes_per_token = make_pipeline("sci5"), [], [], []
    batch_lengths, options = record_batch_lengths(monkeypatch), {"max_new_tokens": 3, "explain": True}
    for turn in make_history(12):
        history.append((turn.role, turn.content))
        if turn.role == "assistant":
            batch_lengths.clear()
            answer = pipe.ask(COFFEE, "What now?", history=history, **options)
            token_counts.append(sum(batch_lengths))
            bytes_per_token.append(pipe.model.runner.prefix_cache.nbytes / answer.prompt_tokens)
    assert token_counts[-1] < 1.1 * token_counts[1] < answer.prompt_tokens
    assert bytes_per_token[-1] < bytes_per_token[1]
    uncached_answer = make_pipeline("sci5", cache_bytes=1).ask(COFFEE, "What now?", history=history, **options)
    assert answer.token_ids == uncached_answer.token_ids


def test_histories_respect_cache_bytes(device):
    model, processor = tiny_models.get_shared_model("qwen3_5", device)
    small, large = (Pipeline(model, "sci3", processor=processor, cache_bytes=limit) for limit in (150_000, 2**30))
    for exchange_count in (1, 3, 5):
        options = {"history": [(turn.role, turn.content) for turn in make_history(exchange_count)], "max_new_tokens": 3}
        for image in (COFFEE, CAT):
            assert small.ask(image, "So?", **options).token_ids == large.ask(image, "So?", **options).token_ids
    assert 0 < small.model.runner.prefix_cache.nbytes <= 150_000 < large.model.runner.prefix_cache.nbytes
