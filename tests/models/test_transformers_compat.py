"""A failure here means that a private transformers API changed: update `models/transformers_compat.py`."""

from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from counterview.models import transformers_compat as compat
from helpers import reference_decoder, tiny_models

IMAGE = Image.radial_gradient("L").convert("RGB").resize((64, 32))


def test_the_attention_implementation_can_be_read_and_overridden():
    model, _ = tiny_models.build_model("llava")
    assert compat.can_set_attention_implementation(model) is True
    model.set_attn_implementation("eager")
    config = model.config
    with compat.override_attention_implementation(config, "unregistered"):
        assert compat.get_attention_implementation(config) == "unregistered"
        assert compat.get_attention_implementation(config.vision_config) == "eager"
    assert compat.get_attention_implementation(config) == "eager"


@pytest.mark.parametrize(("family", "leading_shape"), [("llava", (1,)), ("qwen2_vl", (4, 1))])
@torch.no_grad()
def test_prepared_position_ids_are_those_of_a_forward_pass(family, leading_shape):
    model, processor = tiny_models.build_model(family)
    inputs = reference_decoder.stock_inputs(model, processor, [IMAGE], "What?")
    expected = model(**inputs).logits
    position_ids = compat.prepare_position_ids(model, inputs)
    assert position_ids.shape == (*leading_shape, inputs["input_ids"].shape[1])
    torch.testing.assert_close(model(**inputs, position_ids=position_ids).logits, expected)


@torch.no_grad()
def test_prefill_and_kwargs_update_perform_the_first_step_of_generate():
    model, processor = tiny_models.build_model("llava")
    inputs = reference_decoder.stock_inputs(model, processor, [IMAGE], "What?")

    def run_first_step(model, input_ids, logits_processor, stopping_criteria, generation_config, **model_kwargs):
        output = compat.run_generation_prefill(model, input_ids, generation_config, model_kwargs)
        return output.logits[0, -1], compat.update_generation_kwargs(model, output, model_kwargs)

    logits, model_kwargs = model.generate(**inputs, max_new_tokens=1, custom_generate=run_first_step)
    prompt_length = inputs["input_ids"].shape[1]
    torch.testing.assert_close(logits, model(**inputs).logits[0, -1])
    assert model_kwargs["cache"].get_seq_length() == prompt_length
    assert model_kwargs["position_ids"][0, -1] == prompt_length


def test_template_variables_exclude_local_ones():
    source = "{% for m in messages %}{{ m }}{% endfor %}{% set local = 1 %}{{ local }}{{ enable_thinking }}"
    assert compat.get_template_variables(source) == {"messages", "enable_thinking"}


def test_image_settings_merge_processor_overrides_with_defaults():
    _, processor = tiny_models.make_config_and_processor("idefics3")
    processor.images_kwargs = {"do_image_splitting": False}
    settings = compat.resolve_image_settings(processor.image_processor, compat.get_image_kwargs(processor))
    assert (settings["do_image_splitting"], settings["size"].longest_edge) == (False, 64)


def test_the_lfm2_split_layout_matches_the_processor_output():
    image_processor = tiny_models.make_config_and_processor("lfm2_vl")[1].image_processor
    settings = SimpleNamespace(**vars(image_processor) | compat.resolve_image_settings(image_processor, {}))
    output = image_processor(IMAGE.resize((300, 100)), return_row_col_info=True)
    is_split, row_count, column_count, *thumbnail_shape = compat.get_lfm2_split_layout(
        image_processor, settings, 100, 300
    )
    assert (is_split, row_count, column_count) == (True, int(output["image_rows"][0]), int(output["image_cols"][0]))
    assert thumbnail_shape == [int(length) for length in output["image_sizes"][0]]
