"""Runner selection, and the work that the packed runner shares between sequences."""

import random
import weakref

import pytest
import torch

from counterview import CounterviewError, Pipeline
from counterview.core.lazy_image import LazyImage
from counterview.models.attention import backend, sparse
from counterview.models.families import FAMILIES
from counterview.models.kv_cache import packed_cache
from counterview.models.kv_cache.packed_cache import PackedKVCache
from counterview.models.loader.optimizations import fuse_rms_norms, optimize_model
from counterview.models.model_adapter import ModelAdapter
from counterview.models.runners import packed_runner
from counterview.models.runners.packed_runner import PackedModelRunner
from counterview.models.runners.sequential_runner import SequentialModelRunner
from counterview.models.types import Prompt
from counterview.models.vlm import VisionLanguageModel
from helpers import tiny_models
from helpers.common import COFFEE, record_calls
from helpers.logit_parity import IMAGES, compute_reference_logits, prefill_prompts

PROMPT = Prompt("What is it?", (IMAGES[0],))

pytestmark = pytest.mark.usefixtures("disable_cuda_graphs")


def make_optimized_vlm(family, device):
    model, processor = tiny_models.build_model(family, device)
    optimize_model(model)
    vlm = VisionLanguageModel(model, processor)
    assert isinstance(vlm.runner, PackedModelRunner)
    return vlm


def record_pixel_inputs(monkeypatch):
    return record_calls(monkeypatch, ModelAdapter, "forward", lambda self, **inputs: "pixel_values" in inputs)


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "internvl", "smolvlm", "qwen3_5"])
def test_an_unlisted_family_passes_the_parity_check(family, device, monkeypatch):
    monkeypatch.delitem(FAMILIES, family)
    assert isinstance(VisionLanguageModel(*tiny_models.get_shared_model(family, device)).runner, PackedModelRunner)


def test_text_that_an_unlisted_processor_appends_to_an_image_can_merge(device, monkeypatch):
    """Gemma's processor appends two newlines, which merge with the first character of the second question."""
    monkeypatch.delitem(FAMILIES, "gemma3")
    model, processor = tiny_models.get_shared_model("gemma3", device)
    vlm = VisionLanguageModel(model, processor)
    for prompt in (PROMPT, Prompt("\nHow many?", PROMPT.lazy_images)):
        [state] = prefill_prompts(vlm, prompt)
        assert (state.logits.cpu() - compute_reference_logits(model, processor, prompt)).abs().max() < 1e-3


@pytest.mark.parametrize("family", tiny_models.RECENT_FAMILIES | tiny_models.HYBRID_FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.2)])
def test_a_loaded_and_optimized_model_passes_the_parity_check(family, dtype, tolerance, device, tmp_path):
    vlm = Pipeline(tiny_models.save_checkpoint(family, tmp_path), dtype=dtype, device=device).model
    assert isinstance(vlm.runner, PackedModelRunner)
    assert not any(module.training for module in vlm.adapter.model.modules())  # or every step would toggle them
    [state] = prefill_prompts(vlm, PROMPT)
    expected = compute_reference_logits(*tiny_models.get_shared_model(family, device), PROMPT)
    assert (state.logits.cpu() - expected).std() < tolerance * expected.std()


@pytest.mark.parametrize("family", tiny_models.PACKED_FAMILIES)
def test_gpu_kernels_match_the_reference(family, device, monkeypatch):
    model, processor = tiny_models.build_model(family, device)
    monkeypatch.setitem(backend.MAX_UNFUSED_QUERY_TOKENS, "cpu", 64)
    fuse_rms_norms(model)
    optimize_model(model)
    if family in ("llava", "qwen2_vl", "qwen3_vl", "gemma3"):
        assert any(isinstance(module, torch.nn.RMSNorm) for module in model.modules()) == (family != "gemma3")
    [state] = prefill_prompts(VisionLanguageModel(model, processor), PROMPT)
    expected = compute_reference_logits(*tiny_models.get_shared_model(family, device), PROMPT)
    assert (state.logits.cpu() - expected).abs().max() < 1e-3


@pytest.mark.parametrize("family", ["mistral3", "idefics3"])
@pytest.mark.parametrize("ignored_input", ["position_ids", "attention_mask"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_ignores_positions_or_the_mask_fails_the_parity_check(family, ignored_input, dtype, device):
    model, processor = tiny_models.build_model(family, device)
    assert isinstance(VisionLanguageModel(model.to(dtype), processor).runner, PackedModelRunner)

    def substitute_default_input(module, args, kwargs):
        if isinstance(cache := kwargs.get("cache"), PackedKVCache):
            slots = cache.used_slots + torch.arange(kwargs["input_ids"].shape[1], device=device)
            causal_mask = torch.arange(int(slots[-1]) + 1, device=device) <= slots[:, None]
            kwargs[ignored_input] = slots[None] if ignored_input == "position_ids" else causal_mask[None, None]
        return args, kwargs

    model.register_forward_pre_hook(substitute_default_input, with_kwargs=True)
    with pytest.warns(UserWarning, match="sequential runner: its packed logits have a relative error"):
        assert isinstance(VisionLanguageModel(model, processor).runner, SequentialModelRunner)


@pytest.mark.parametrize(("family", "reason"), [("mllama", "cross-attention"), ("qwen3_5", "recurrent layers")])
def test_unsupported_compilation_reports_the_reason(family, reason):
    with pytest.raises(CounterviewError, match=reason):
        VisionLanguageModel(*tiny_models.get_shared_model(family, "cpu"), compile=True)


@pytest.mark.parametrize("family", ["idefics3", "gemma4", "llama4", "qwen3_5", "qwen4", "lfm2_vl"])
def test_random_batches_of_forked_sequences_match_the_reference(family, device, monkeypatch):
    monkeypatch.setattr(packed_cache, "MIN_SPARE_SLOTS", 2)
    monkeypatch.setattr(sparse, "GATHER_COST_RATIO", 1)
    vlm, rng = make_optimized_vlm(family, device), random.Random(0)
    prompts = [Prompt(text, images) for text in ("What?", "Is it a cup?") for images in [(), *zip(IMAGES[:2])]]
    sequences = {state: (prompt, ()) for prompt, state in zip(prompts, prefill_prompts(vlm, *prompts))}
    for _ in range(6):
        parents = rng.choices(list(sequences), k=6)
        requests = [(parent, tuple(rng.choices(range(50, 54), k=rng.choice([1, 1, 2, 5])))) for parent in parents]
        for (parent, new_ids), state in zip(requests, vlm.runner.extend_sequences(requests)):
            prompt, token_ids = sequences[parent]
            sequences[state] = prompt, token_ids + new_ids
    for state, (prompt, token_ids) in list(sequences.items())[-18:]:
        expected = compute_reference_logits(*tiny_models.get_shared_model(family, device), prompt, token_ids)
        assert (state.logits.cpu() - expected).abs().max() < 1e-3


def test_probes_share_the_forward_pass_and_kv_cache_of_decode_steps(monkeypatch):
    monkeypatch.setattr(packed_runner, "MAX_MASKED_PAIRS", {"cpu": 500})  # must not apply to sparse attention
    vlm = make_optimized_vlm("qwen3_vl", "cpu")
    states = prefill_prompts(vlm, *(Prompt(f"Describe {index}.", (image,)) for image in IMAGES for index in range(8)))
    kv_cache, old_state = states[0].kv_cache, states[0]
    forward_calls = record_calls(monkeypatch, ModelAdapter, "forward")
    sparse_calls = record_calls(monkeypatch, sparse, "compute_sparse_attention")
    copied_slot_counts = record_calls(monkeypatch, PackedKVCache, "copy_from", lambda self, other, slots: len(slots))
    for step in range(5):
        probes = [vlm.runner.prefill_prefix(Prompt(f"A {noun}{step}?", (IMAGES[step % 3],))) for noun in ("cup", "dog")]
        requests = [*((probe.state, probe.pending_ids) for probe in probes), (old_state, (60, 61))]
        states = vlm.runner.extend_sequences([*requests, *((state, (50 + step,)) for state in states)])[len(requests) :]
    assert (len(forward_calls), len(sparse_calls), copied_slot_counts) == (5, 5 * 2, [])
    assert all(state.kv_cache is kv_cache for state in states)

    match = vlm.runner.prefill_prefix(Prompt("And this?", (LazyImage(IMAGES[0].pixels.rotate(90)),)))
    [new_state, *_] = vlm.runner.extend_sequences(
        [(match.state, match.pending_ids), *((state, (50,)) for state in states)]
    )
    assert new_state.kv_cache is kv_cache
    assert copied_slot_counts == [len(match.state.slot_mapping)]


@pytest.mark.parametrize("family", [family for family in tiny_models.PACKED_FAMILIES if family != "instructblip"])
def test_different_text_before_an_image_skips_the_vision_encoder(family, device, monkeypatch):
    model, processor = tiny_models.get_shared_model(family, device)
    vlm, prompt = VisionLanguageModel(model, processor), Prompt("What?", PROMPT.lazy_images, system="Be brief.")
    [expected] = prefill_prompts(VisionLanguageModel(model, processor), prompt)
    prefill_prompts(vlm, PROMPT)
    has_pixels = record_pixel_inputs(monkeypatch)
    [actual] = prefill_prompts(vlm, prompt)
    assert has_pixels == [False, False]
    assert torch.equal(actual.logits, expected.logits)


def test_the_prefix_cache_is_bounded_but_shares_live_prefixes(device, monkeypatch):
    vlm = VisionLanguageModel(*tiny_models.get_shared_model("qwen3_5", device))
    [state] = prefill_prompts(vlm, PROMPT)
    assert vlm.runner.prefix_cache.nbytes > state.root.nbytes > state.root.kv_cache.nbytes
    vlm = VisionLanguageModel(*tiny_models.get_shared_model("qwen3_5", device), cache_bytes=1)
    has_pixels, other_prompt = record_pixel_inputs(monkeypatch), Prompt("Why?", PROMPT.lazy_images)
    [state] = prefill_prompts(vlm, PROMPT)
    prefill_prompts(vlm, other_prompt)
    assert (sum(has_pixels), vlm.runner.prefix_cache.nbytes) == (1, 0)
    del state
    prefill_prompts(vlm, other_prompt)
    assert sum(has_pixels) == 2


@pytest.mark.parametrize("is_optimized", [True, False])
def test_large_views_occupy_at_most_three_copies(is_optimized, monkeypatch):
    """One copy as prefixes and one packed for decoding, although the prefix cache is full and the KV cache grows."""
    model, processor = tiny_models.build_model("qwen2_vl")
    processor.image_processor.size["longest_edge"] = 400 * 400
    if is_optimized:
        optimize_model(model)
    pipe, caches = Pipeline(model, "sci7", processor=processor, cache_bytes=1), weakref.WeakSet()
    monkeypatch.setattr(packed_cache, "MIN_SPARE_SLOTS", 2)
    record_calls(monkeypatch, PackedKVCache, "commit", lambda cache, token_positions: caches.add(cache))
    slot_counts = record_calls(
        monkeypatch, ModelAdapter, "forward", lambda *_, **__: sum(cache.capacity for cache in caches)
    )
    answer = pipe.ask(COFFEE, "What is this?", max_new_tokens=24, explain=True)
    view_count = len({answer_round.image.tobytes() for answer_round in answer.rounds})
    assert answer.prompt_tokens > 600
    max_copies = (2.2 if is_optimized else 3) * view_count + 1  # one more for `answer.before`
    assert max(slot_counts) < max_copies * answer.prompt_tokens


@pytest.mark.parametrize("method", ["sci5", "fused@0.2"])
def test_a_hybrid_model_needs_at_most_twice_as_many_forward_passes(method, device, monkeypatch):
    forward_calls, call_counts = record_calls(monkeypatch, ModelAdapter, "forward"), {}
    for family in ("qwen3_vl", "qwen3_5"):
        model, processor = tiny_models.get_shared_model(family, device)
        pipe = Pipeline(model, method, processor=processor)
        forward_calls.clear()
        pipe.ask(COFFEE, "Is there a cup?", max_new_tokens=12, explain=True)
        call_counts[family] = len(forward_calls)
        assert not any("forward" in vars(module) for module in model.modules())
    assert call_counts["qwen3_5"] <= 2 * call_counts["qwen3_vl"]
