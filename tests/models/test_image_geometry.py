"""View sizes and crop padding, verified on the output of each model's processor."""

import json

import pytest
import torch
import transformers as hf
from PIL import Image

from counterview import Method, Pipeline
from counterview.models.processing.image_geometry import ImageGeometry
from counterview.models.processing.prompt_encoder import PromptEncoder
from counterview.models.processing.token_layouts import LAYOUT_FUNCTIONS
from helpers import reference_decoder, tiny_components, tiny_models
from helpers.common import COFFEE

LAYOUT_CASES = [(family, True) for family in tiny_models.PACKED_FAMILIES | tiny_models.SEQUENTIAL_FAMILIES]
LAYOUT_CASES += [(family, False) for family in ("qwen2_vl", "llava_next", "internvl", "lfm2_vl")]
# By family: an image processor with a real checkpoint's sizes, and its options.
FULL_SIZE_PROCESSORS = {
    "mllama": (lambda: hf.MllamaImageProcessor(size={"height": 560, "width": 560}), {}),
    "lfm2_vl": (hf.Lfm2VlImageProcessor, {}),
    "gemma3": (lambda: hf.Gemma3ImageProcessor(size={"height": 896, "width": 896}), {"do_pan_and_scan": True}),
    "gemma4": (hf.Gemma4ImageProcessor, {}),
    "llama4": (hf.Llama4ImageProcessor, {}),
}


def process_image(processor, image):
    messages = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "?"}]}]
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")


def assert_same_shapes(expected, actual):
    assert expected["input_ids"].tolist() == actual["input_ids"].tolist()
    assert expected["pixel_values"].shape == actual["pixel_values"].shape
    for name in expected.keys() & {"aspect_ratio_ids", "spatial_shapes", "image_grid_thw", "image_position_ids"}:
        assert torch.equal(expected[name], actual[name])


@pytest.mark.parametrize(("family", "has_layout"), LAYOUT_CASES)
def test_a_downscaled_view_has_the_input_shapes_of_its_image(family, has_layout, device, monkeypatch):
    model, processor = tiny_models.get_shared_model(family, device)
    if not has_layout:
        monkeypatch.delitem(LAYOUT_FUNCTIONS, type(processor).__name__)
    pipe = Pipeline(model, "vcd", processor=processor)
    for size in [(1280, 720), (300, 700), (40, 30)]:
        original, view = pipe.ask(Image.open(COFFEE).resize(size), "What?", max_new_tokens=1, explain=True).rounds
        assert_same_shapes(
            reference_decoder.stock_inputs(model, processor, original.images, original.prompt),
            reference_decoder.stock_inputs(model, processor, view.images, view.prompt),
        )
        assert max(view.image.size) <= 220


@pytest.mark.parametrize("has_layout", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FULL_SIZE_PROCESSORS)
def test_noise_survives_processing_at_real_sizes(family, has_layout, monkeypatch):
    make_image_processor, options = FULL_SIZE_PROCESSORS[family]
    config, processor = tiny_models.make_config_and_processor(family)
    processor.image_processor = make_image_processor()
    processor.images_kwargs = getattr(processor, "images_kwargs", {}) | options
    if not has_layout:
        monkeypatch.delitem(LAYOUT_FUNCTIONS, type(processor).__name__, raising=False)
    geometry = ImageGeometry(PromptEncoder(processor, config), config)

    def process_noise(size):
        pixels = torch.randint(256, (size[1], size[0], 3), generator=torch.Generator().manual_seed(0))
        return process_image(processor, Image.fromarray(pixels.byte().numpy()))

    for size in [(1280, 720), (333, 250)]:
        assert_same_shapes(process_noise(size), process_noise(geometry.get_processed_size(size)))
    size = (3600, 2400)
    white, black = (process_image(processor, Image.new("RGB", size, color)) for color in ("white", "black"))
    noise = process_noise(geometry.get_processed_size(size))
    assert_same_shapes(white, noise)
    value_range = white["pixel_values"] - black["pixel_values"]
    intensities = ((noise["pixel_values"] - black["pixel_values"]) / value_range)[value_range != 0]
    assert intensities.float().std() > 0.13  # 0.29 for uniform noise


@pytest.mark.parametrize("shortest_edge", [32, 40])
@pytest.mark.parametrize(
    ("crop_name", "crop_size"), [("left-half", (320, 480)), ("upper-half", (640, 240)), ("upper-left", (384, 288))]
)
def test_a_center_crop_keeps_the_corners_of_a_cropped_view(crop_name, crop_size, shortest_edge, device):
    model, processor = tiny_models.build_model("llava", device)
    processor.image_processor.size["shortest_edge"] = shortest_edge
    pipe = Pipeline(model, Method(support=(crop_name,), score="sci"), processor=processor)

    def get_view_pixels(image):
        view = pipe.ask(image, "What?", max_new_tokens=1, explain=True).rounds[1]
        return reference_decoder.stock_inputs(model, processor, view.images, view.prompt)["pixel_values"]

    image = Image.new("RGB", (640, 480))
    for left, top in [(0, 0), (crop_size[0] - 16, crop_size[1] - 16)]:
        patched_image = image.copy()
        patched_image.paste("white", (left, top, left + 16, top + 16))
        assert (get_view_pixels(patched_image) - get_view_pixels(image)).max() > 0.5


@pytest.mark.parametrize("has_preprocessor_file", [True, False])
@pytest.mark.parametrize(
    "options",
    [{"size": {"longest_edge": 48 * 48}}, {"size": {"max_pixels": 48 * 48}}, {"max_pixels": 48 * 48}],
    ids=str,
)
def test_a_size_option_overrides_max_pixels_in_the_checkpoint(has_preprocessor_file, options, tmp_path):
    config_path = tiny_models.save_checkpoint("qwen2_vl", tmp_path) / "processor_config.json"
    config = json.loads(config_path.read_text())
    config["image_processor"] |= {"min_pixels": 32 * 32, "max_pixels": 96 * 96}
    if has_preprocessor_file:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(config.pop("image_processor")))
    config_path.write_text(json.dumps(config))
    vlm = Pipeline(tmp_path, processor_kwargs=options).model
    inputs = process_image(vlm.prompt_encoder.processor, Image.new("RGB", (500, 500)))
    assert inputs["image_grid_thw"].tolist() == [[1, 6, 6]]
    assert vlm.get_processed_size((500, 500)) == (48, 48)


@pytest.mark.parametrize(
    ("family", "options", "tile_count"),
    [("gemma3", tiny_components.PAN_AND_SCAN, 4), ("internvl", {"crop_to_patches": False}, 1)],
)
def test_an_option_overrides_the_processor_default(family, options, tile_count, tmp_path):
    pipe = Pipeline(tiny_models.save_checkpoint(family, tmp_path), processor_kwargs=options)
    inputs = process_image(pipe.model.prompt_encoder.processor, Image.new("RGB", (300, 100)))
    assert len(inputs["pixel_values"]) == tile_count


def test_computing_a_view_size_does_not_mutate_the_tokenizer():
    """Views are computed outside the engine thread, and Gemma 4's processor pads by default."""
    config, processor = tiny_models.make_config_and_processor("gemma4")
    assert ImageGeometry(PromptEncoder(processor, config), config).get_processed_size((300, 200)) != (300, 200)
    assert processor.tokenizer.backend_tokenizer.padding is None
