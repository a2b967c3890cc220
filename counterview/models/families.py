"""Per-architecture settings. A model without an entry can still use either runner."""

from dataclasses import dataclass, replace
from typing import Any

_MESSAGE_LOOP = (
    "{% for m in messages %}"
    "{% set text = m.content | selectattr('type', 'eq', 'text') | map(attribute='text') | join %}"
    "{% set images = m.content | selectattr('type', 'eq', 'image') | list | length %}"
)
_VICUNA = _MESSAGE_LOOP + (
    "{% if m.role == 'system' %}{{ text }} {% elif m.role == 'user' %}USER: {{ '<image>\n' * images }}{{ text }} "
    "{% else %}ASSISTANT: {{ text }}</s>{% endif %}{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_MISTRAL = _MESSAGE_LOOP + (
    "{% if m.role == 'system' %}{{ text }} "
    "{% elif m.role == 'user' %}[INST] {{ '<image>\n' * images }}{{ text }} [/INST]"
    "{% else %} {{ text }}</s>{% endif %}{% endfor %}"
)
_VICUNA_WITH_PREAMBLE = (
    "{% if messages[0].role != 'system' %}A chat between a curious human and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the human's questions. {% endif %}" + _VICUNA
)
_TEXT_ONLY = _MESSAGE_LOOP + "{{ text }}{% if not loop.last %} {% endif %}{% endfor %}"


@dataclass(frozen=True)
class ModelFamilyConfig:
    shares_prefix: bool = True  # image tokens do not depend on the text after them
    accepts_image_embeds: bool = False  # image features enter the language model only through `inputs_embeds`
    image_suffix: str = ""  # text that the processor appends to an image, which can merge with the next text
    end_of_turn_tokens: tuple[str, ...] = ()  # missing from the generation config of some checkpoints
    fallback_templates: tuple[tuple[str, str], ...] = ()  # (text model type, template) if a checkpoint has none
    prepends_bos: bool = False  # the processor prepends a BOS token that the tokenizer alone does not
    max_images: int | None = None
    text_decoder_name: str | None = None  # the submodule for text-only passes, if the full model requires pixels


_QWEN = ModelFamilyConfig(end_of_turn_tokens=("<|im_end|>", "<|endoftext|>"))
_GEMMA = ModelFamilyConfig(image_suffix="\n\n", end_of_turn_tokens=("<end_of_turn>",))
_QWEN2 = replace(_QWEN, accepts_image_embeds=True)
_IDEFICS = ModelFamilyConfig(accepts_image_embeds=True, end_of_turn_tokens=("<end_of_utterance>",))

FAMILIES = {
    "llava": ModelFamilyConfig(accepts_image_embeds=True, fallback_templates=(("llama", _VICUNA),)),
    "llava_next": ModelFamilyConfig(
        accepts_image_embeds=True,
        end_of_turn_tokens=("<|eot_id|>", "<|im_end|>"),
        fallback_templates=(("llama", _VICUNA_WITH_PREAMBLE), ("mistral", _MISTRAL)),
    ),
    "instructblip": ModelFamilyConfig(
        shares_prefix=False,
        fallback_templates=(("llama", _TEXT_ONLY), ("t5", _TEXT_ONLY)),
        max_images=1,
        text_decoder_name="language_model",
    ),
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen4": _QWEN,
    "gemma3": _GEMMA,
    "gemma3n": _GEMMA,
    "molmo2": ModelFamilyConfig(prepends_bos=True),
    "internvl": _QWEN2,
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
}


def get_family_config(config: Any) -> ModelFamilyConfig:
    return FAMILIES.get(config.model_type, ModelFamilyConfig())
