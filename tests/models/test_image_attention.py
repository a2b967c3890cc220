"""Recorded attention against eager forward passes, and image token boxes against a pasted patch."""

import copy

import pytest
import torch
from PIL import Image, ImageOps

from counterview import Pipeline
from counterview.core.lazy_image import LazyImage
from counterview.models.loader.optimizations import optimize_model
from counterview.models.model_adapter import ModelAdapter
from counterview.models.runners import packed_runner
from counterview.models.transformers_compat import get_attention_implementation
from counterview.models.types import AttentionRequest, Prompt
from counterview.models.vlm import VisionLanguageModel
from helpers import reference_decoder, tiny_components, tiny_models
from helpers.calibration_file import write_calibration
from helpers.common import CAT, COFFEE, record_calls

MAPPED_FAMILIES = [family for family in tiny_models.PACKED_FAMILIES if family not in ("instructblip", "qwen4")]
QUESTION = "Is there a cup in the image?"
POSITIONS = (QUESTION.index("cup") + 2, len(QUESTION) - 1)
TOLERANCES = {"atol": 1e-4, "rtol": 1e-3}


def load_image(path, size):
    return Image.open(path).convert("RGB").resize(size)


def make_request(images, question=QUESTION, positions=POSITIONS, heads=None):
    return AttentionRequest(Prompt(question, tuple(map(LazyImage, images))), positions, heads)


@torch.no_grad()
def compute_reference_attention(model, processor, images, question, positions):
    """Return the logits, and the weights on all image tokens: (heads, positions, image tokens)."""
    eager_model = copy.deepcopy(model)
    eager_model.set_attn_implementation("eager")
    inputs = reference_decoder.stock_inputs(eager_model, processor, images, question)
    output = eager_model(**inputs, output_attentions=True, use_cache=False)
    input_ids = inputs["input_ids"][0]
    prefixes = [processor.decode(input_ids[: index + 1]) for index in range(len(input_ids))]
    start = prefixes[-1].index(question)
    rows = [next(row for row, text in enumerate(prefixes) if len(text) > start + position) for position in positions]
    weights = torch.cat([layer[0] for layer in output.attentions if layer is not None])
    return output.logits[0, -1].cpu(), weights[:, rows][..., input_ids == model.config.image_token_id].cpu()


def get_unpadded_token_mask(vlm, images):
    """Return which image tokens an `ImageAttention` includes."""
    boxes = torch.cat(vlm.geometry.compute_token_boxes([image.size for image in images]))
    return (boxes[:, 2:] - boxes[:, :2] > 1e-5).all(1)


@pytest.mark.parametrize("implementation", ["sdpa", "eager", "optimized"])
def test_requests_share_a_forward_pass_and_restore_the_model(implementation, device, monkeypatch):
    model, processor = tiny_models.build_model("idefics3", device)
    reference_model = copy.deepcopy(model)
    optimize_model(model) if implementation == "optimized" else model.set_attn_implementation(implementation)
    original_implementation = get_attention_implementation(model.config.text_config)
    vlm, wide, tall = VisionLanguageModel(model, processor), load_image(COFFEE, (90, 40)), load_image(CAT, (40, 90))
    cases = [([wide], QUESTION, POSITIONS), ([wide], "Is there a dog?", (11,)), ([tall, wide], "ant", (0,))]
    vlm.compute_attention([make_request(images, "Why?", (0,)) for images, *_ in cases])
    calls = record_calls(monkeypatch, ModelAdapter, "forward", lambda *_, **__: "language model")
    model.model.vision_model.register_forward_pre_hook(lambda *_: calls.append("vision encoder"))
    *results, text_only_result = vlm.compute_attention([*(make_request(*case) for case in cases), make_request([])])
    assert calls == ["language model"]
    assert text_only_result is None
    assert get_attention_implementation(model.config.text_config) == original_implementation
    for result, case in zip(results, cases):
        expected = compute_reference_attention(reference_model, processor, *case)
        torch.testing.assert_close((result.logits, result.weights), expected, **TOLERANCES)


@pytest.mark.parametrize("family", MAPPED_FAMILIES)
def test_attention_weights_match_the_reference(family, device):
    model, processor = tiny_models.get_shared_model(family, device)
    vlm, images = VisionLanguageModel(model, processor), [load_image(COFFEE, (90, 40))]
    [result] = vlm.compute_attention([make_request(images)])
    logits, weights = compute_reference_attention(model, processor, images, QUESTION, POSITIONS)
    expected = logits, weights[..., get_unpadded_token_mask(vlm, images)]
    torch.testing.assert_close((result.logits, result.weights), expected, **TOLERANCES)


def test_selected_heads_in_a_chunked_prompt_with_control_tokens(device, monkeypatch):
    model, processor = tiny_models.get_shared_model("idefics3", device)
    monkeypatch.setattr(packed_runner, "PREFILL_CHUNK_TOKENS", 5)
    images, text = [load_image(COFFEE, (60, 40))], "Is <image> a cup, or <image> a dog? "
    request = make_request(images, text, (15, 33), heads=((1, 3), (0, 2)))
    [result] = VisionLanguageModel(model, processor).compute_attention([request])
    _, weights = compute_reference_attention(model, processor, images, text.replace("<", "<\u200b"), (16, 35))
    assert result.heads == ((1, 3), (0, 2))
    torch.testing.assert_close(result.weights, weights[[7, 2]], **TOLERANCES)


@pytest.mark.parametrize("family", ["instructblip", "mllama", "qwen4"])
def test_a_model_without_a_token_map_returns_no_attention(family, device):
    vlm = VisionLanguageModel(*tiny_models.get_shared_model(family, device))
    assert not vlm.has_token_map
    assert vlm.compute_attention([make_request([load_image(COFFEE, (60, 40))])]) == [None]


def build_without_encoder_attention(family, device):
    """Return a model in which each image token depends only on its own pixels."""
    model, processor = tiny_models.build_model(family, device)
    for name, module in model.named_modules():
        if "vis" in name and type(module).__name__.endswith("Attention"):
            for weight in module.parameters():
                weight.data.zero_()
    return model, processor


@torch.no_grad()
def compute_image_embeddings(model, processor, images):
    inputs = reference_decoder.stock_inputs(model, processor, images, QUESTION)
    embeddings = model(**inputs, output_hidden_states=True).hidden_states[0]
    embeddings = embeddings.flatten(0, -3)[0]  # Gemma 3n has several residual streams
    return embeddings[inputs["input_ids"][0] == model.config.image_token_id].cpu()


def assert_patches_change_their_tokens(model, processor, sizes):
    """A patch must change every token whose box contains its center, and no token whose box is distant from it."""
    vlm, images = VisionLanguageModel(model, processor), [Image.new("RGB", size, "maroon") for size in sizes]
    [result] = vlm.compute_attention([make_request(images)])
    baseline, is_unpadded = compute_image_embeddings(model, processor, images), get_unpadded_token_mask(vlm, images)
    max_distance = 0.2 if model.config.model_type == "llava_onevision" else 0.1  # OneVision interpolates its tokens
    for index, image in enumerate(images):
        for center in torch.tensor([(0.39, 0.61), (0.6, 0.4), (0.1, 0.4), (0.89, 0.9)]):
            patched_images = [*images[:index], image.copy(), *images[index + 1 :]]
            patch_box = torch.cat([center - 0.04, center + 0.04]) * torch.tensor(image.size * 2)
            patched_images[index].paste("cyan", patch_box.round().int().tolist())
            change = (compute_image_embeddings(model, processor, patched_images) - baseline).norm(dim=1)
            is_changed = change > 0.02 * change.max()
            assert not is_changed[~is_unpadded].any()
            distances = torch.maximum(result.boxes[:, :2] - center, center - result.boxes[:, 2:]).amax(1)
            distances[result.image_indices != index] = 1
            assert is_changed[is_unpadded][distances <= 0].all()
            assert not is_changed[is_unpadded][distances > max_distance].any()
            assert is_changed.any() or model.config.model_type == "llava"  # its center crop removes some patches


@pytest.mark.parametrize("family", MAPPED_FAMILIES)
@pytest.mark.parametrize("sizes", [[(300, 140)], [(280, 200)], [(130, 300), (50, 44)]], ids=["wide", "tiled", "two"])
def test_token_boxes_contain_a_pasted_patch(family, sizes, device):
    assert_patches_change_their_tokens(*build_without_encoder_attention(family, device), sizes)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("gemma3", tiny_components.PAN_AND_SCAN),
        ("llama4", {"max_patches": 9}),
    ],
)
def test_token_boxes_follow_the_tiling_settings(family, settings, device):
    model, processor = build_without_encoder_attention(family, device)
    processor.images_kwargs = getattr(processor, "images_kwargs", {}) | settings
    assert_patches_change_their_tokens(model, processor, [(300, 140), (40, 90)])


@pytest.mark.parametrize("family", MAPPED_FAMILIES)
def test_locate_is_mirror_symmetric_and_the_position_check_runs(family, device, monkeypatch, tmp_path):
    monkeypatch.setenv("COUNTERVIEW_CACHE", str(tmp_path))
    model, processor = tiny_models.get_shared_model(family, device)
    pipe, image = Pipeline(model, processor=processor), load_image(COFFEE, (90, 40))
    write_calibration(pipe.model, absent_margin=-9, present_margin=-3)
    location, mirrored_location = pipe.locate(image, "cup"), pipe.locate(ImageOps.mirror(image), "cup")
    assert (mirrored_location.x, mirrored_location.y) == pytest.approx((1 - location.x, location.y), abs=0.02)
    method = {"checks": ["position"]}  # a random model's selector would choose at random
    answer = pipe.ask(image, "Is the cup to the left of the spoon?", method=method, max_new_tokens=3)
    assert "probe" in {answer_round.name for answer_round in answer.rounds}
