"""Every private transformers API that Counterview uses. `tests/models/test_transformers_compat.py` checks each one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers.utils.chat_template_utils import _get_template_variables


def get_attention_implementation(config: Any) -> str:
    return config._attn_implementation


def can_set_attention_implementation(model: Any) -> bool:
    return model._can_set_attn_implementation()


@contextmanager
def override_attention_implementation(config: Any, name: str) -> Iterator[None]:
    """Select the attention function `name` on `config` alone, without validation and without its sub-configs."""
    original_name = config._attn_implementation
    config._attn_implementation_internal = name
    try:
        yield
    finally:
        config._attn_implementation_internal = original_name


def prepare_position_ids(model: Any, inputs: Mapping[str, Any]) -> Tensor:
    """Return the `position_ids` that `generate` would use for `inputs`."""
    model_kwargs = dict(inputs)
    return model._prepare_position_ids_for_generation(model_kwargs.pop("input_ids"), model_kwargs)


def run_generation_prefill(model: Any, input_ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    """Run the first forward pass of `generate`, and return the model's output."""
    return model._prefill(input_ids, generation_config, model_kwargs)


def update_generation_kwargs(model: Any, output: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Advance the cache, masks and positions in `model_kwargs` by one token, as `generate` does."""
    is_encoder_decoder = model.config.is_encoder_decoder
    return model._update_model_kwargs_for_generation(output, model_kwargs, is_encoder_decoder=is_encoder_decoder)


def get_template_variables(source: str) -> frozenset[str]:
    """Return the undeclared variables of a Jinja chat template."""
    return frozenset(_get_template_variables(source))


def get_image_kwargs(processor: Any) -> dict[str, Any]:
    """Return the keyword arguments that `processor` passes to its image processor by default."""
    return processor._merge_kwargs(tokenizer_init_kwargs=processor.tokenizer.init_kwargs)["images_kwargs"]


def resolve_image_settings(image_processor: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that `image_processor` applies when called with `overrides`."""
    return image_processor._merge_and_standardize_kwargs(**overrides)


def get_lfm2_split_layout(image_processor: Any, settings: Any, height: int, width: int) -> tuple[Any, ...]:
    """Return LFM2-VL's (is_split, row_count, column_count, thumbnail_height, thumbnail_width) for an image."""
    names = ("min_image_tokens", "max_image_tokens", "encoder_patch_size", "tile_size", "max_pixels_tolerance")
    tile_limits = (settings.min_tiles, settings.max_tiles) if settings.do_image_splitting else (1, 1)
    options = {name: getattr(settings, name) for name in names}
    return image_processor._get_split_layout(height, width, settings.downsample_factor, *tile_limits, **options)
