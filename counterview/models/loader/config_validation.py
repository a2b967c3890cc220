"""Rejects an unsupported checkpoint from its config, before any weights are downloaded."""

import json
import re
from pathlib import Path
from typing import Any

import transformers
from transformers import PretrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from counterview.core import DEFAULT_MODEL
from counterview.core.errors import CounterviewError

_OMNI_TYPE_PATTERN = re.compile(r"qwen.*_omni|phi4_multimodal|phi4mm")
_VISION_KEY_PATTERN = re.compile(
    r'"\w*(?:vision_config|vision_tower|vit_config|visual|img_processor|image_embd_layer)": (?!null)'
)


def load_validated_config(name: str, hub_options: dict[str, Any]) -> dict[str, Any]:
    """Return the config dict of a supported checkpoint. For a PEFT adapter directory, return its base model's."""
    config = _read_config(name, hub_options)
    if "model_type" in config:
        if reason := _get_rejection_reason(config, hub_options["trust_remote_code"]):
            raise CounterviewError(f"{name} {reason}")
        return config
    if (adapter_config_path := Path(name) / "adapter_config.json").is_file():
        return _read_config(
            str(json.loads(adapter_config_path.read_text()).get("base_model_name_or_path")), hub_options
        )
    raise CounterviewError(
        f"model {name!r} is not a directory with a config.json, is not cached and could not be downloaded; "
        f"check the name, or run `hf download {name}` while online"
    )


def _read_config(name: str, hub_options: dict[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in hub_options.items() if key != "trust_remote_code"}
    try:
        return PretrainedConfig.get_config_dict(name, **options)[0]
    except (OSError, ValueError):
        return {}


def _get_rejection_reason(config: dict[str, Any], trust_remote_code: bool) -> str | None:
    model_type, library = config["model_type"], f"transformers {transformers.__version__}"
    if model_type == "qwen" and "visual" in config:
        return "is the original Qwen-VL, whose remote code doesn't run on transformers 5; use Qwen2-VL or later"
    if model_type.startswith("llava") and "mm_vision_tower" in config and "vision_config" not in config:
        return "is in LLaVA's original format; use its -hf conversion, such as llava-hf/llava-1.5-7b-hf"
    if model_type == "internvl_chat":
        return "is in InternVL's original format; use its -hf conversion, such as OpenGVLab/InternVL3-1B-hf"
    if model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return None
    if "AutoModelForImageTextToText" in config.get("auto_map", {}):
        return None if trust_remote_code else "requires remote code; if you trust it, load it with trust_remote_code"
    if _OMNI_TYPE_PATTERN.match(model_type):
        return f"is a {model_type} model for images and audio, which {library} doesn't load as image-text-to-text"
    if model_type not in CONFIG_MAPPING_NAMES and not config.get("auto_map"):
        return f"has model_type {model_type}, which {library} doesn't support; a newer release may"
    if _VISION_KEY_PATTERN.search(json.dumps(config)):
        return f"is a {model_type} model with a vision encoder, but {library} has no image-text-to-text class for it"
    return f"is a {model_type} model that takes no images (text-only?); try {DEFAULT_MODEL}"
