"""Tiny random-weight models of each family, with their real processor classes."""

from functools import cache, partial

import pytest
import torch
import transformers as hf

from helpers.tiny_components import (
    AUDIO_TOKENS,
    DEEPSTACK_OPTIONS,
    GEMMA_TOKENS,
    GLM_BOUNDARY_NAMES,
    GRID_PINPOINTS,
    HIDDEN_SIZE,
    IMAGE_SIZE,
    MOE_OPTIONS,
    QWEN_TOKENS,
    VISION_OPTIONS,
    make_chat_template,
    make_text_options,
    train_tokenizer,
)
from helpers.tiny_families import (
    make_gemma3,
    make_idefics,
    make_instructblip,
    make_internvl,
    make_llava,
    make_llava_next,
    make_mistral3,
    make_mllama,
    make_paligemma,
    make_qwen2_5_vl,
    make_qwen2_vl,
    make_qwen3,
    make_smolvlm,
)

QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
VISION_OPTIONS |= {"image_size": 32, "patch_size": 8}


def make_lfm2_vl(make_tokenizer):
    named_tokens = {
        "image_token": "<image>",
        "image_start_token": "<|image_start|>",
        "image_end_token": "<|image_end|>",
    }
    tile_tokens = [f"<|img_row_{row}_col_{column}|>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokenizer = make_tokenizer(named_tokens | {"image_thumbnail_token": "<|img_thumbnail|>"}, tile_tokens)
    text_options = make_text_options(
        tokenizer, model_type="lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False
    )
    vision_options = VISION_OPTIONS | {"model_type": "siglip2_vision_model", "num_patches": 16}
    config = hf.Lfm2VlConfig(
        vision_config=vision_options,
        text_config=text_options,
        image_token_id=tokenizer.image_token_id,
        projector_hidden_size=HIDDEN_SIZE,
    )
    image_processor = hf.Lfm2VlImageProcessor(
        encoder_patch_size=8, tile_size=32, max_tiles=3, min_image_tokens=2, max_image_tokens=6
    )
    return config, hf.Lfm2VlProcessor(image_processor, tokenizer, chat_template=make_chat_template("<image>"))


def make_qwen3_5(make_tokenizer, config_class=hf.Qwen3_5Config, **text_options):
    heads = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    heads |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    return make_qwen3(
        make_tokenizer, config_class, layer_types=["linear_attention", "full_attention"], **heads, **text_options
    )


def make_onevision(make_tokenizer):
    tokenizer = make_tokenizer({"image_token": "<image>", "video_token": "<video>"})
    grid_options, tile_limit = [*GRID_PINPOINTS, [64, 96]], {"vision_aspect_ratio": "anyres_max_3"}
    config = hf.LlavaOnevisionConfig(
        vision_config=VISION_OPTIONS | {"model_type": "siglip_vision_model"},
        text_config=make_text_options(tokenizer, model_type="qwen2"),
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        image_grid_pinpoints=grid_options,
        **tile_limit,
    )
    image_processor = hf.LlavaOnevisionImageProcessor(size=IMAGE_SIZE, image_grid_pinpoints=grid_options)
    video_processor = hf.LlavaOnevisionVideoProcessor()
    return config, hf.LlavaOnevisionProcessor(
        image_processor, tokenizer, video_processor, 16, "full", make_chat_template("<image>\n"), **tile_limit
    )


def make_glm4v(make_tokenizer):
    marker_names = {
        f"{kind}_{end}_token": f"<|{word}_of_{kind}|>"
        for kind in ("image", "video")
        for end, word in GLM_BOUNDARY_NAMES
    }
    named_tokens = {"image_token": "<|image|>", "video_token": "<|video|>", **marker_names}
    tokenizer = make_tokenizer(named_tokens)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    vision_options = {
        "depth": 2,
        "num_heads": 2,
        "hidden_size": HIDDEN_SIZE,
        "out_hidden_size": HIDDEN_SIZE,
        "intermediate_size": 48,
    }
    config = hf.Glm4vConfig(
        text_config=make_text_options(tokenizer, rope_parameters=rope),
        vision_config=vision_options | {"patch_size": 8, "image_size": 32},
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in named_tokens.items()},
    )
    image_processor = hf.Glm4vImageProcessor(
        patch_size=8, size={"shortest_edge": 2 * 32 * 32, "longest_edge": 2 * 96 * 96}
    )
    chat_template = make_chat_template("<|begin_of_image|><|image|><|end_of_image|>")
    return config, hf.Glm4vProcessor(image_processor, tokenizer, hf.Glm4vVideoProcessor(), chat_template=chat_template)


def make_gemma_text_options(tokenizer, **overrides):
    """The last two layers share the KV cache of the first two."""
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    per_layer_options = {
        "vocab_size_per_layer_input": len(tokenizer),
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 2,
    }
    return (
        make_text_options(
            tokenizer, head_dim=8, sliding_window=24, tie_word_embeddings=False, **layers, **per_layer_options
        )
        | overrides
    )


def make_gemma4(make_tokenizer):
    tokenizer = make_tokenizer(GEMMA_TOKENS | AUDIO_TOKENS, ["<|video|>"])
    vision_options = {name: VISION_OPTIONS[name] for name in VISION_OPTIONS if name != "image_size"}
    vision_options |= {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "pooling_kernel_size": 2,
        "position_embedding_size": 160,
    }
    config = hf.Gemma4Config(
        text_config=make_gemma_text_options(tokenizer, global_head_dim=16, use_bidirectional_attention="vision"),
        vision_config=vision_options,
        image_token_id=tokenizer.image_token_id,
        tie_word_embeddings=False,
    )
    image_processor = hf.Gemma4ImageProcessor(patch_size=8, pooling_kernel_size=2, max_soft_tokens=70)
    parts = (hf.Gemma4AudioFeatureExtractor(), image_processor, tokenizer, hf.Gemma4VideoProcessor())
    return config, hf.Gemma4Processor(*parts, chat_template=make_chat_template(tokenizer.image_token, bos_token="<s>"))


def make_gemma3n(make_tokenizer):
    """Its vision encoder has 300M parameters in every configuration, so a small timm model replaces it."""
    pytest.importorskip("timm")
    tokenizer = make_tokenizer(GEMMA_TOKENS | AUDIO_TOKENS)
    encoder = {"architecture": "test_convnext", "model_args": {"depths": [1] * 4, "dims": [8, 8, 8, HIDDEN_SIZE]}}
    encoder["model_args"] |= {"kernel_sizes": 1}
    audio = {"hidden_size": HIDDEN_SIZE, "conf_num_hidden_layers": 1, "vocab_offset": len(tokenizer) + 128}
    config = hf.Gemma3nConfig(
        text_config=make_gemma_text_options(tokenizer, laurel_rank=4),
        vision_config=hf.Gemma3nVisionConfig(**encoder, hidden_size=HIDDEN_SIZE, vocab_offset=len(tokenizer)),
        audio_config=audio,
        image_token_id=tokenizer.image_token_id,
        vision_soft_tokens_per_image=4,
        tie_word_embeddings=False,
    )
    parts = (hf.Gemma3nAudioFeatureExtractor(), hf.SiglipImageProcessor(size={"height": 64, "width": 64}), tokenizer)
    return config, hf.Gemma3nProcessor(
        *parts, make_chat_template(GEMMA_TOKENS["image_token"], bos_token="<s>"), image_seq_length=4
    )


def make_llama4(make_tokenizer):
    """`attention_chunk_size` and `floor_scale` are shorter than a prompt."""
    marker_names = ("image", "patch", "image_start", "image_end", "tile_x_separator", "tile_y_separator")
    tokenizer = make_tokenizer(extra_tokens=[f"<|{name}|>" for name in marker_names])
    text_options = make_text_options(
        tokenizer, head_dim=8, intermediate_size_mlp=48, num_local_experts=4, no_rope_layer_interval=2
    )
    text_options |= {"attention_chunk_size": 48, "floor_scale": 16, "attn_scale": 0.5}
    widths = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), HIDDEN_SIZE)
    config = hf.Llama4Config(
        vision_config=VISION_OPTIONS | widths | {"intermediate_size": 4 * HIDDEN_SIZE},
        text_config=text_options,
        image_token_index=tokenizer.convert_tokens_to_ids("<|patch|>"),
    )
    image_processor = hf.Llama4ImageProcessor(size=IMAGE_SIZE, max_patches=4)
    return config, hf.Llama4Processor(
        image_processor, tokenizer, patch_size=8, chat_template=make_chat_template("<|image|>", bos_token="<s>")
    )


def make_molmo2(make_tokenizer):
    marker_names = (
        "im_patch",
        "im_col",
        "im_start",
        "low_res_im_start",
        "frame_start",
        "im_end",
        "frame_end",
        "im_low",
    )
    tokenizer = make_tokenizer(
        {"image_token": "<|image|>", "video_token": "<|video|>"}, [f"<{name}>" for name in marker_names]
    )
    heads = {"hidden_size": HIDDEN_SIZE, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    config = hf.Molmo2Config(
        vision_config=VISION_OPTIONS | heads | {"image_size": [40, 40]},
        adapter_config=heads
        | {"vision_feature_layer": [1, 0], "intermediate_size": 48, "text_hidden_size": HIDDEN_SIZE},
        text_config=make_text_options(tokenizer, head_dim=8, additional_vocab_size=0),
        image_patch_id=tokenizer.convert_tokens_to_ids("<im_patch>"),
    )
    size = {"height": 40, "width": 40}
    image_processor = hf.Molmo2ImageProcessor(size=size, patch_size=8, overlap_margins=[1, 1], max_crops=4)
    return config, hf.Molmo2Processor(
        image_processor, hf.Molmo2VideoProcessor(), tokenizer, chat_template=make_chat_template("<|image|>")
    )


# Each factory takes a function with the signature of `train_tokenizer`, and returns (config, processor).
CORE_FAMILIES = {
    "llava": make_llava,
    "llava_next": make_llava_next,
    "instructblip": make_instructblip,
    "qwen2_vl": make_qwen2_vl,
    "qwen2_5_vl": make_qwen2_5_vl,
    "qwen3_vl": partial(make_qwen3, vision_options=DEEPSTACK_OPTIONS),
    "gemma3": make_gemma3,
    "internvl": make_internvl,
    "idefics3": make_idefics,
    "smolvlm": make_smolvlm,
}
RECENT_FAMILIES = {
    "qwen3_vl_moe": partial(
        make_qwen3, config_class=hf.Qwen3VLMoeConfig, vision_options=DEEPSTACK_OPTIONS, **MOE_OPTIONS
    ),
    "gemma4": make_gemma4,
    "gemma3n": make_gemma3n,
    "glm4v": make_glm4v,
    "llava_onevision": make_onevision,
    "mistral3": make_mistral3,
    "llama4": make_llama4,
    "molmo2": make_molmo2,
}
HYBRID_FAMILIES = {
    "qwen3_5": make_qwen3_5,  # recurrent layers
    "qwen3_5_moe": partial(
        make_qwen3_5, config_class=hf.Qwen3_5MoeConfig, shared_expert_intermediate_size=16, **MOE_OPTIONS
    ),
    "qwen4": partial(
        make_qwen3_5,
        config_class=hf.Qwen4Config,
        hc_lowrank=8,
        indexer_n_heads=8,
        indexer_head_dim=8,
        indexer_budget=32,
    ),
    "lfm2_vl": make_lfm2_vl,  # convolutional layers
}
SEQUENTIAL_FAMILIES = {
    "mllama": make_mllama,  # cross-attention
    "t5gemma2": partial(make_gemma3, encoder_decoder=True),
    "instructblip_t5": partial(make_instructblip, text_model_type="t5"),
}
PACKED_FAMILIES = CORE_FAMILIES | RECENT_FAMILIES | HYBRID_FAMILIES


def make_config_and_processor(family, make_tokenizer=train_tokenizer):
    return (PACKED_FAMILIES | SEQUENTIAL_FAMILIES | {"paligemma": make_paligemma})[family](make_tokenizer)


def build_model(family, device="cpu", make_tokenizer=train_tokenizer):
    """Return (model, processor). Large weights make attention sharp, so a wrong position or mask changes the logits."""
    config, processor = make_config_and_processor(family, make_tokenizer)
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim >= 2:
                weight.normal_(0, 1.5 / weight[0].numel() ** 0.5)
            elif name.endswith("gate"):
                weight.fill_(1.0)
        lm_head = model.get_output_embeddings().weight
        added_token_ids = [token_id for token_id in processor.tokenizer.added_tokens_decoder if token_id < len(lm_head)]
        lm_head[added_token_ids] = 0  # so that they are never generated
    return model.to(device), processor


get_shared_model = cache(build_model)  # for tests that do not modify the model


def save_checkpoint(family, directory):
    for component in get_shared_model(family, "cpu"):
        component.save_pretrained(directory)
    return directory
