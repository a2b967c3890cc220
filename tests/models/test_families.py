"""Logit parity of every model family with the uncached reference decoder."""

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image

from counterview import CounterviewError, Pipeline
from counterview.models.attention import sparse
from counterview.models.kv_cache import packed_cache
from counterview.models.model_adapter import ModelAdapter
from counterview.models.runners import packed_runner
from counterview.models.runners.packed_runner import PackedModelRunner
from counterview.models.runners.token_tree import TokenTree
from counterview.models.transformers_compat import get_attention_implementation
from counterview.models.types import Prompt
from helpers import reference_decoder, tiny_models
from helpers.common import CAT, COFFEE, ONE_TILE, ROCKET, SMALL_MODEL, record_calls
from helpers.logit_parity import (
    IMAGES,
    MIXED_METHOD,
    QUESTION,
    compute_reference_logits,
    measure_max_logit_error,
    prefill_prompts,
)

ALL_FAMILIES = [*tiny_models.PACKED_FAMILIES, *tiny_models.SEQUENTIAL_FAMILIES]
SLOW_RECENT_FAMILIES = [pytest.param(family, marks=pytest.mark.slow) for family in tiny_models.RECENT_FAMILIES]
SLOW_FAMILIES = [
    *SLOW_RECENT_FAMILIES,
    *(pytest.param(name, marks=pytest.mark.slow) for name in tiny_models.HYBRID_FAMILIES),
]


def make_family_pipeline(family, device, method=MIXED_METHOD, **options):
    model, processor = tiny_models.get_shared_model(family, device)
    return Pipeline(model, method, processor=processor, **options)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_logits_of_every_round_match_the_reference(family, device, monkeypatch):
    pipe = make_family_pipeline(family, device)
    assert isinstance(pipe.model.runner, PackedModelRunner) == (family in tiny_models.PACKED_FAMILIES)
    assert measure_max_logit_error(pipe, COFFEE, QUESTION, monkeypatch) < 1e-3
    # The prefix is now cached. This newline merges with the two that Gemma appends to an image.
    assert measure_max_logit_error(pipe, COFFEE, "\nHow many cups?", monkeypatch) < 1e-3


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_logits_with_two_images_match_the_reference(family, device, monkeypatch):
    pipe, images = make_family_pipeline(family, device), [COFFEE, Image.open(CAT).resize((40, 90))]
    if family.startswith("instructblip"):
        with pytest.raises(CounterviewError, match="1 image at a time"):
            pipe.ask(images, QUESTION)
    else:
        assert measure_max_logit_error(pipe, images, QUESTION, monkeypatch) < 1e-3


@pytest.mark.parametrize("family", [*tiny_models.CORE_FAMILIES, *tiny_models.SEQUENTIAL_FAMILIES, *SLOW_FAMILIES])
def test_a_batch_of_mixed_image_sizes_matches_single_queries(family, device):
    queries = [(COFFEE, QUESTION), (Image.open(CAT).resize((20, 50)), "What?"), (COFFEE, "Why?"), (None, "Hello")]
    batched = [answer.token_ids for answer in make_family_pipeline(family, device).ask_many(queries, max_new_tokens=8)]
    assert batched == [
        make_family_pipeline(family, device).ask(*query, max_new_tokens=8).token_ids for query in queries
    ]


@pytest.mark.parametrize("family", [*tiny_models.CORE_FAMILIES, *SLOW_FAMILIES])
def test_paper_presets_match_the_reference_and_selectors_run(family, device):
    model, processor = tiny_models.get_shared_model(family, device)
    pipe = make_family_pipeline(family, device)
    for preset in reference_decoder.FORMULAS:
        answer = pipe.ask(ROCKET, QUESTION, method=preset, max_new_tokens=4)
        assert answer.token_ids == reference_decoder.paper(model, processor, answer, preset), preset
    for selector in ("sas-rank", "random", "fixed"):
        selection = make_family_pipeline(family, device, "self-aug", selector=selector).select(QUESTION)
        assert selection.augmentation in selection.pool


@pytest.mark.parametrize("family", [*tiny_models.CORE_FAMILIES, *SLOW_FAMILIES])
@pytest.mark.usefixtures("disable_cuda_graphs")
def test_a_second_question_skips_the_vision_encoder(family, device, monkeypatch):
    pipe = make_family_pipeline(family, device, "sci3")
    has_pixels = record_calls(monkeypatch, ModelAdapter, "forward", lambda self, **inputs: "pixel_values" in inputs)
    pipe.ask(COFFEE, QUESTION, max_new_tokens=2, explain=True)
    pipe.ask(COFFEE, "And now?", max_new_tokens=2, explain=True)
    # InstructBLIP encodes the image with each prompt: three rounds and the short answer, for each question.
    assert sum(has_pixels) == (8 if family == "instructblip" else 2)


@pytest.mark.parametrize("family", tiny_models.CORE_FAMILIES)
@pytest.mark.parametrize("fault", ["positions", "mask"])
@pytest.mark.usefixtures("disable_cuda_graphs")
def test_the_logit_comparison_detects_wrong_positions_and_masks(family, fault, device, monkeypatch):
    pipe = make_family_pipeline(family, device)
    forward, build_visibility = ModelAdapter.forward, TokenTree.build_visibility

    def shift_positions(self, position_ids, **inputs):
        return forward(self, position_ids=position_ids + 3 * ("pixel_values" not in inputs), **inputs)

    def build_causal_visibility(self, first_node_slot, slot_mappings):
        return np.tril(build_visibility(self, first_node_slot, slot_mappings) | True, first_node_slot)

    if fault == "positions":
        monkeypatch.setattr(ModelAdapter, "forward", shift_positions)
    else:
        monkeypatch.setattr(TokenTree, "build_visibility", build_causal_visibility)
    assert measure_max_logit_error(pipe, COFFEE, QUESTION, monkeypatch) > 0.05


@pytest.mark.parametrize("family", tiny_models.CORE_FAMILIES)
def test_a_loaded_and_optimized_model_matches_the_reference(family, device, tmp_path, monkeypatch):
    directory, (reference_model, _) = (
        tiny_models.save_checkpoint(family, tmp_path),
        tiny_models.get_shared_model(family, "cpu"),
    )
    pipes = [Pipeline(directory, MIXED_METHOD, dtype=dtype, device=device) for dtype in ("float32", "bfloat16")]
    assert measure_max_logit_error(pipes[0], COFFEE, QUESTION, monkeypatch, reference_model) < 1e-3
    float32_logit, bfloat16_logit = (
        pipe.ask(COFFEE, QUESTION, method="plain", max_new_tokens=1).steps[0].candidates[0].logit for pipe in pipes
    )
    assert bfloat16_logit == pytest.approx(float32_logit, abs=0.5)


@pytest.mark.parametrize("family", tiny_models.CORE_FAMILIES)
def test_many_rounds_use_sparse_attention_on_a_cpu(family, tmp_path, monkeypatch):
    directory, (reference_model, _) = (
        tiny_models.save_checkpoint(family, tmp_path),
        tiny_models.get_shared_model(family, "cpu"),
    )
    views = ("noise", "no-image", "black", "vertical-flip", "color-inversion", "left-only", "upper-only+student")
    pipe = Pipeline(directory, MIXED_METHOD.with_settings({"contrast": views}), dtype="float32", device="cpu")
    sparse_calls = record_calls(monkeypatch, sparse, "compute_sparse_attention")
    assert measure_max_logit_error(pipe, COFFEE, QUESTION, monkeypatch, reference_model) < 1e-3
    assert sparse_calls


@pytest.mark.parametrize(
    ("family", "token"), [("qwen2_vl", "<|im_end|>"), ("gemma3", "<end_of_turn>"), ("smolvlm", "<end_of_utterance>")]
)
def test_the_end_of_turn_token_is_a_stop_token(family, token, device):
    vlm = make_family_pipeline(family, device).model
    assert set(vlm.prompt_encoder.tokenizer.convert_tokens_to_ids([token, "</s>"])) <= vlm.stop_token_ids


def test_a_lora_adapter_applies_and_model_state_is_restored(device, monkeypatch):
    peft = pytest.importorskip("peft")
    base_model, processor = tiny_models.build_model("qwen2_vl", device)

    def generate_token_ids(model):
        return Pipeline(model, MIXED_METHOD, processor=processor).ask(COFFEE, QUESTION, max_new_tokens=10).token_ids

    base_token_ids = generate_token_ids(base_model)
    lora_config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_dropout=0.5)
    model = peft.get_peft_model(base_model, lora_config).train()
    training_token_ids = generate_token_ids(model)
    assert all(module.training for module in model.modules())
    assert base_model.model.rope_deltas is None
    assert get_attention_implementation(base_model.config) == "sdpa"
    assert base_token_ids != training_token_ids == generate_token_ids(model.eval())
    pipe = Pipeline(model, MIXED_METHOD, processor=processor)
    assert measure_max_logit_error(pipe, COFFEE, QUESTION, monkeypatch, model) < 1e-3


@pytest.mark.parametrize(
    ("family", "device_map"),
    [
        ("idefics3", {"model.vision_model": "cpu", "model.connector": "cpu", "model.text_model": "disk"}),
        ("qwen3_5", {"model.visual": "cpu", "model.language_model": "disk"}),  # its recurrent layers get hooks
    ],
)
def test_a_device_map_with_offloaded_layers_matches_the_reference(family, device_map, tmp_path, monkeypatch):
    directory, (reference_model, _) = (
        tiny_models.save_checkpoint(family, tmp_path),
        tiny_models.get_shared_model(family, "cpu"),
    )
    model_kwargs = {"device_map": device_map | {"lm_head": "cpu"}, "offload_folder": tmp_path / "offload"}
    pipe = Pipeline(directory, MIXED_METHOD, dtype="float32", model_kwargs=model_kwargs)
    assert isinstance(pipe.model.runner, PackedModelRunner)
    assert any(weight.is_meta for weight in pipe.model.adapter.model.parameters())
    assert measure_max_logit_error(pipe, COFFEE, QUESTION, monkeypatch, reference_model) < 1e-3


def test_4bit_weights_match_the_reference(device):
    """4-bit layers require realistic sizes. They multiply in 16 bits, hence the tolerance."""
    pytest.importorskip("bitsandbytes")
    try:
        hf_hub_download(SMALL_MODEL, "config.json")
    except OSError:
        pytest.skip(f"{SMALL_MODEL} is not cached and cannot be downloaded")
    quantization = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    quantization |= {"llm_int8_skip_modules": ["model.vision_model", "lm_head"]}
    options = {"model_kwargs": {"quantization_config": quantization}, "processor_kwargs": ONE_TILE}
    pipe = Pipeline(SMALL_MODEL, "m3id", dtype="float32", device=device, **options)
    model, processor = pipe.model.adapter.model, pipe.model.prompt_encoder.processor
    assert any(type(module).__name__ == "Linear4bit" for module in model.modules())
    answer = pipe.ask(COFFEE, "Describe it.", max_new_tokens=3, explain=True)
    references = [reference_decoder.NaiveRound(model, processor, answer_round, True) for answer_round in answer.rounds]
    candidate = answer.steps[2].candidates[0]
    expected = [float(reference.logits(answer.token_ids[:2])[candidate.token_id]) for reference in references]
    assert [candidate.logit, candidate.contrast] == pytest.approx(expected, abs=0.2)


@pytest.mark.filterwarnings("error:a forward pass falls back")
@pytest.mark.parametrize("family", [*tiny_models.CORE_FAMILIES, *SLOW_RECENT_FAMILIES])
@pytest.mark.usefixtures("disable_cuda_graphs")
def test_the_static_decode_step_is_exact_and_traces_as_one_graph(family, device, monkeypatch):
    traced_graphs, compile = [], torch.compile

    def record_graph(graph, example_inputs):
        traced_graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda step, **_: compile(step, backend=record_graph, fullgraph=True, dynamic=False)
    )
    monkeypatch.setattr(packed_cache, "MIN_SPARE_SLOTS", 2)  # so that caches grow, unbind and bind again
    pipe, prompt, token_ids = make_family_pipeline(family, device, compile=True), Prompt("Why?", (IMAGES[1],)), []
    runner = pipe.model.runner

    def decode_steps(state, step_count):
        with pipe.model.enter_inference_mode():
            for _ in range(step_count):
                token_ids.append(50 + len(token_ids))
                [state] = runner.extend_sequences([(state, (token_ids[-1],))])
        return state

    with pipe.model.enter_inference_mode():
        [state] = prefill_prompts(pipe.model, prompt)
    state = decode_steps(state, 4)
    assert runner.graph_runner.static_cache.bound_cache is state.kv_cache
    assert measure_max_logit_error(pipe, COFFEE, QUESTION, monkeypatch) < 1e-3
    assert measure_max_logit_error(pipe, ROCKET, "What?", monkeypatch) < 1e-3
    assert runner.graph_runner.static_cache.bound_cache is not state.kv_cache
    logits = decode_steps(state, 4).logits.cpu()
    assert (
        logits - compute_reference_logits(*tiny_models.get_shared_model(family, device), prompt, token_ids)
    ).abs().max() < 1e-3
    assert len(traced_graphs) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("error:a forward pass falls back")
@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3"])
def test_the_compiled_decode_step_is_exact(family, device, monkeypatch):
    torch.compiler.reset()
    pipe = make_family_pipeline(family, device, compile=True)
    assert measure_max_logit_error(pipe, COFFEE, QUESTION, monkeypatch) < 1e-3


def test_a_model_without_a_chat_template_is_rejected():
    with pytest.raises(CounterviewError, match="no chat template"):
        make_family_pipeline("paligemma", "cpu")


def test_a_model_that_keeps_state_between_calls_is_rejected():
    model, processor = tiny_models.build_model("mistral3")
    prefill_lengths = []

    def leak_prefill_length(module, args, kwargs, output):
        if kwargs["input_ids"].shape[1] > 1:
            prefill_lengths.append(kwargs["input_ids"].shape[1])
        output.logits[..., 9] += prefill_lengths[-1]

    model.register_forward_hook(leak_prefill_length, with_kwargs=True)
    with pytest.raises(CounterviewError, match=r"can't be decoded exactly.*interleaved"):
        Pipeline(model, processor=processor)


@pytest.mark.usefixtures("disable_cuda_graphs")
def test_split_batches_cache_growth_and_out_of_memory_do_not_change_answers(make_pipeline, monkeypatch):
    def generate_token_ids(**options):
        queries = [(image, question) for image in (COFFEE, CAT) for question in (QUESTION, "Why?")]
        return [answer.token_ids for answer in make_pipeline(**options).ask_many(queries, max_new_tokens=24)]

    expected, forward = generate_token_ids(), ModelAdapter.forward
    with monkeypatch.context() as patch:
        patch.setattr(packed_cache, "MIN_SPARE_SLOTS", 2)
        patch.setattr(packed_runner, "PREFILL_CHUNK_TOKENS", 5)
        patch.setattr(packed_runner, "MAX_MASKED_PAIRS", {"cpu": 500, "gpu": 500})
        assert generate_token_ids(cache_bytes=1) == expected

    def fail_large_batches(self, **inputs):
        logits = forward(self, **inputs)
        if len(logits) > 3:
            raise torch.OutOfMemoryError
        return logits

    monkeypatch.setattr(ModelAdapter, "forward", fail_large_batches)
    assert generate_token_ids() == expected
