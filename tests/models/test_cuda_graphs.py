"""CUDA graph replay. `FakeGraphCapturer` captures on a CPU, and the GPU does with `--device cuda`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

from counterview import Pipeline
from counterview.engine.config import SchedulerConfig
from counterview.models.cuda_graphs import bucketed_runner, capture
from counterview.models.cuda_graphs.bucketed_runner import BucketedGraphRunner
from counterview.models.cuda_graphs.graph_cache import CUDAGraphCache, CUDAGraphEntry
from counterview.models.families import FAMILIES
from counterview.models.kv_cache import packed_cache
from counterview.models.loader.optimizations import optimize_model
from counterview.models.model_adapter import ModelAdapter
from counterview.models.runners import batched_prefill, packed_runner
from counterview.models.types import AttentionRequest, Prompt
from counterview.torch_compat import tree_map_only
from helpers import reference_decoder, tiny_models
from helpers.common import CAT, COFFEE, ROCKET, record_calls
from helpers.fake_cuda_graph import FakeGraphCapturer, collect_tensors
from helpers.logit_parity import IMAGES, MIXED_METHOD, QUESTION, measure_max_logit_error

BATCHED_PREFILL_FAMILIES = [name for name, family in FAMILIES.items() if family.accepts_image_embeds]
CAPTURABLE_ENCODER_FAMILIES = {"llava", "qwen2_vl", "qwen2_5_vl", "internvl"}
SLOW_FAMILIES = [pytest.param(family, marks=pytest.mark.slow) for family in tiny_models.RECENT_FAMILIES]

pytestmark = pytest.mark.filterwarnings("error:a forward pass falls back")


@pytest.fixture
def make_graph_pipeline(device, monkeypatch):
    """Returns a factory of pipelines that use CUDA graphs. `wrap_replay` can replace each replay function."""
    monkeypatch.setattr(bucketed_runner, "SLOT_BUCKETS", (256, 512, 2048))

    def make_pipeline(family, method=MIXED_METHOD, wrap_replay=lambda replay, inputs: replay, model=None, **options):
        capturer = capture.create_graph_capturer(torch.device(device)) or FakeGraphCapturer()
        shared_model, processor = tiny_models.get_shared_model(family, device)

        def capture_and_wrap(function, inputs):
            return wrap_replay(capturer(function, inputs), inputs)

        with monkeypatch.context() as patch:
            patch.setattr(capture, "create_graph_capturer", lambda _: capture_and_wrap)
            return Pipeline(model or shared_model, method, processor=processor, **options)

    return make_pipeline


@pytest.fixture
def make_eager_pipeline(device, monkeypatch):
    def make_pipeline(family):
        model, processor = tiny_models.get_shared_model(family, device)
        with monkeypatch.context() as patch:
            patch.setattr(capture, "create_graph_capturer", lambda _: None)
            return Pipeline(model, MIXED_METHOD, processor=processor)

    return make_pipeline


def make_image(index, size=(96, 72)):
    return Image.open(COFFEE).convert("RGB").rotate(17 * index).resize(size)


def warm_up_graphs(pipe, query_count=4):
    for index in range(1, query_count + 1):
        pipe.ask(make_image(index), QUESTION, max_new_tokens=2, explain=True)
    return pipe


def generate_token_ids(pipe, *query, **options):
    return pipe.ask(*query, max_new_tokens=6, **options).token_ids


@pytest.mark.parametrize("family", [*tiny_models.CORE_FAMILIES, *SLOW_FAMILIES])
def test_replayed_logits_match_the_reference(family, make_graph_pipeline, monkeypatch):
    pipe = warm_up_graphs(make_graph_pipeline(family))
    has_pixels = record_calls(monkeypatch, ModelAdapter, "forward", lambda self, **inputs: "pixel_values" in inputs)
    is_validated = record_calls(monkeypatch, CUDAGraphEntry, "replay_with_inputs", lambda self, _: self.is_validated)
    assert measure_max_logit_error(pipe, make_image(0), QUESTION, monkeypatch) < 1e-3
    language_cache, *encoder_caches = pipe.model.runner.graph_caches
    assert sum(is_validated) >= 10 or (language_cache.rejection_reasons and family not in tiny_models.CORE_FAMILIES)
    assert any(has_pixels) == (family not in BATCHED_PREFILL_FAMILIES)
    encoder_graphs = [graph for cache in encoder_caches for graph in cache.graphs.values()]
    assert any(graph.is_validated for graph in encoder_graphs) == (family in CAPTURABLE_ENCODER_FAMILIES)


@pytest.mark.parametrize("family", BATCHED_PREFILL_FAMILIES)
def test_images_of_different_sizes_share_a_prefill_batch(family, make_graph_pipeline, monkeypatch):
    pipe = make_graph_pipeline(family)
    batch_sizes = record_calls(
        monkeypatch, batched_prefill.BatchedPrefill, "create_pending_prefixes", lambda self, batch: len(batch)
    )
    assert measure_max_logit_error(pipe, make_image(0), QUESTION, monkeypatch) < 1e-3
    assert batch_sizes == [3]
    queries = [(make_image(1), "What?"), (make_image(2, (40, 90)), "Why?")]
    queries += [([make_image(3), make_image(4, (50, 50))], "Which?")]
    model, processor = pipe.model.adapter.model, pipe.model.prompt_encoder.processor
    for answer in pipe.ask_many(queries, method="sci5", max_new_tokens=2, explain=True):
        assert answer.token_ids == reference_decoder.paper(model, processor, answer, "sci5")
    assert max(batch_sizes) > 3


def test_new_images_are_prefilled_with_their_questions_and_then_cached(make_graph_pipeline, monkeypatch):
    pipe = make_graph_pipeline("qwen2_vl")
    has_embeds = record_calls(
        monkeypatch, BucketedGraphRunner, "run_batch", lambda self, batch: batch.ids_or_embeds.is_floating_point()
    )
    for question in (QUESTION, "Why?"):
        pipe.ask(make_image(0), question, max_new_tokens=1, explain=True)
    assert has_embeds == [True, False]  # only a batch that prefills an image has embeddings


def test_attention_is_recorded_in_the_pass_that_prefills_its_image(make_graph_pipeline, make_eager_pipeline):
    requests = [AttentionRequest(Prompt(QUESTION, (image,)), (10,)) for image in IMAGES]
    actual, expected = (
        make("qwen2_vl").model.compute_attention(requests) for make in (make_graph_pipeline, make_eager_pipeline)
    )
    for actual_attention, expected_attention in zip(actual, expected, strict=True):
        torch.testing.assert_close(actual_attention.weights, expected_attention.weights, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
def test_prefill_is_split_at_the_token_limit_and_on_out_of_memory(
    cache_bytes, make_graph_pipeline, make_eager_pipeline, monkeypatch
):
    token_counts, run_batch = [], BucketedGraphRunner.run_batch

    def fail_first_batch(self, batch):
        token_counts.append(batch.token_count)
        if len(token_counts) == 1:
            raise torch.OutOfMemoryError
        return run_batch(self, batch)

    monkeypatch.setattr(packed_runner, "TOKEN_BUCKETS", (128,))
    pipes = make_graph_pipeline("qwen2_vl", cache_bytes=cache_bytes), make_eager_pipeline("qwen2_vl")
    monkeypatch.setattr(BucketedGraphRunner, "run_batch", fail_first_batch)
    queries = [(make_image(index), question) for index in range(3) for question in ("What?", "Why?")]
    actual, expected = (pipe.ask_many(queries, max_new_tokens=3, explain=True) for pipe in pipes)
    assert [answer.token_ids for answer in actual] == [answer.token_ids for answer in expected]
    assert 64 < max(token_counts) <= 128
    assert pipes[0].model.runner.prefix_cache.nbytes <= cache_bytes


def test_paper_presets_match_the_reference_on_an_optimized_model(make_graph_pipeline, device):
    model, processor = tiny_models.build_model("qwen2_vl", device)
    optimize_model(model)
    pipe, (reference_model, _) = (
        make_graph_pipeline("qwen2_vl", model=model),
        tiny_models.get_shared_model("qwen2_vl", device),
    )
    for index, preset in enumerate(reference_decoder.FORMULAS):
        answer = pipe.ask(make_image(index), QUESTION, method=preset, max_new_tokens=4)
        assert answer.token_ids == reference_decoder.paper(reference_model, processor, answer, preset), preset
    assert all(cache.graphs and not cache.rejection_reasons for cache in pipe.model.runner.graph_caches)


def ignore_new_inputs(replay, inputs):
    output = replay().clone()
    return lambda: output


def corrupt_inputs(replay, inputs):
    def replay_on_nan():
        for tensor in collect_tensors(inputs):
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)
        return replay()

    return replay_on_nan


def fail_capture(replay, inputs):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("wrap_replay", "reason"),
    [(ignore_new_inputs, "relative error"), (corrupt_inputs, "relative error of nan"), (fail_capture, "not permitted")],
)
def test_a_faulty_graph_does_not_change_answers(wrap_replay, reason, make_graph_pipeline, make_eager_pipeline):
    pipe, eager_pipe = make_graph_pipeline("qwen2_vl", wrap_replay=wrap_replay), make_eager_pipeline("qwen2_vl")
    queries = [(make_image(index), f"Is it {index}?") for index in range(4)]
    with pytest.warns(UserWarning, match=f"eager execution.*{reason}"):
        actual = [generate_token_ids(pipe, *query) for query in queries]
    assert actual == [generate_token_ids(eager_pipe, *query) for query in queries]
    assert all(cache.rejection_reasons for cache in pipe.model.runner.graph_caches)


def test_graph_count_is_bounded_with_many_image_sizes(make_graph_pipeline, monkeypatch):
    monkeypatch.setattr(batched_prefill, "MAX_ENCODER_GRAPHS", 2)
    monkeypatch.setattr(bucketed_runner, "MAX_GRAPHS", 1)
    captures = []
    pipe = make_graph_pipeline("qwen2_vl", "plain", wrap_replay=lambda replay, inputs: captures.append(1) or replay)
    language_cache, encoder_cache = pipe.model.runner.graph_caches
    sizes = [(16 * width, 16 * height) for width in (1, 2, 3) for height in (1, 2, 3, 4)]
    for index, size in enumerate(sizes * 4):
        pipe.ask(make_image(index, size), "What?", max_new_tokens=2)
        assert index >= len(sizes) or len(encoder_cache.graphs) < 2
    assert (len(encoder_cache.graphs), len(language_cache.graphs)) == (2, 1)
    assert len(captures) <= 5


def test_concurrent_queries_share_the_static_cache(make_graph_pipeline, make_eager_pipeline, monkeypatch):
    monkeypatch.setattr(packed_cache, "MIN_SPARE_SLOTS", 2)
    history = [("user", "What is it? " * 9), ("assistant", "A cup. " * 9)]
    queries = [{"image": image, "question": text} for image in (COFFEE, CAT, None) for text in (QUESTION, "Why?")]
    queries += [{"image": None, "question": ["word " * 210, CAT, "What?"]}]
    queries += [{"image": ROCKET, "question": "And?", "history": history * count} for count in (1, 2)]
    pipe, eager_pipe = make_graph_pipeline("qwen2_vl"), make_eager_pipeline("qwen2_vl")
    pipe.engine.scheduler.config = SchedulerConfig(time_slice_seconds=0.002)  # so that the long prompt is preempted
    with torch.inference_mode():
        warm_up_graphs(pipe)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda query: generate_token_ids(pipe, **query), queries))
    assert actual == [generate_token_ids(eager_pipe, **query) for query in queries]


def test_hooks_and_reallocated_weights_bypass_stale_graphs(make_graph_pipeline, make_eager_pipeline, device):
    model, _ = tiny_models.build_model("llava", device)
    pipe, eager_pipe = warm_up_graphs(make_graph_pipeline("llava", model=model)), make_eager_pipeline("llava")
    query, other_query = (make_image(5), QUESTION), (make_image(6), QUESTION)
    with model.lm_head.register_forward_hook(lambda module, args, output: -output):
        assert generate_token_ids(pipe, *query) != generate_token_ids(eager_pipe, *query)
    for weight in model.parameters():
        old_data, weight.data = weight.data, weight.data.clone()
        old_data.zero_()
    assert generate_token_ids(pipe, *other_query) == generate_token_ids(eager_pipe, *other_query)


@pytest.mark.parametrize("family", tiny_models.CORE_FAMILIES)
def test_captured_passes_use_no_host_tensors(family, make_graph_pipeline, device, monkeypatch):
    """Like CUDA tensors in a capture, `meta` tensors cannot be read or combined with CPU tensors."""

    def move_to_meta(tree):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), tree)

    model, _ = tiny_models.build_model(family, device)
    calls = record_calls(monkeypatch, CUDAGraphCache, "capture_graph", lambda self, call: call)
    static_cache = warm_up_graphs(make_graph_pipeline(family, model=model), 3).model.runner.graph_runner.static_cache
    static_cache.kv_tensors = move_to_meta(static_cache.kv_tensors)
    model.to("meta")
    calls = [call for call in calls if family in CAPTURABLE_ENCODER_FAMILIES or "pixel_values" not in call.arguments]
    assert calls
    for call in calls:
        inputs = move_to_meta(call.arguments)
        with torch.no_grad(), capture.HostSyncDetector():
            assert call.function(**inputs).is_meta


@pytest.mark.parametrize("is_capturable", [True, False])
def test_a_compiled_step_is_captured_when_possible(is_capturable, make_graph_pipeline, monkeypatch):
    def wrap_replay(replay, inputs):
        if not is_capturable:
            raise capture.GraphCaptureError
        return replay

    compiled_calls = []

    def fake_compile(function, **_):
        return lambda *args, **kwargs: compiled_calls.append(1) or function(*args, **kwargs)

    monkeypatch.setattr(torch, "compile", fake_compile)
    pipe = warm_up_graphs(make_graph_pipeline("qwen2_vl", wrap_replay=wrap_replay, compile=True))
    assert compiled_calls
    compiled_calls.clear()
    assert measure_max_logit_error(pipe, make_image(0), QUESTION, monkeypatch) < 1e-3
    assert bool(compiled_calls) != is_capturable  # a replay runs no Python code


def test_a_hybrid_model_runs_eagerly(make_graph_pipeline, monkeypatch):
    pipe = make_graph_pipeline("qwen3_5", wrap_replay=fail_capture)
    assert measure_max_logit_error(pipe, COFFEE, QUESTION, monkeypatch) < 1e-3
