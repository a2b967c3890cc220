"""Configs and processors of the established model families, at a tiny size."""

import transformers as hf

from helpers.tiny_components import (
    GEMMA_TOKENS,
    GRID_PINPOINTS,
    HIDDEN_SIZE,
    IMAGE_SIZE,
    QWEN_TOKENS,
    VISION_OPTIONS,
    make_chat_template,
    make_text_options,
    train_tokenizer,
)


def make_llava(
    make_tokenizer,
    config_class=hf.LlavaConfig,
    processor_class=hf.LlavaProcessor,
    image_processor_class=hf.CLIPImageProcessor,
    text_options=None,
    **grid_options,
):
    tokenizer = make_tokenizer({"image_token": "<image>"}, sentencepiece=True)
    text_options = make_text_options(tokenizer, **(text_options or {"model_type": "llama"}))
    config = config_class(
        vision_config=VISION_OPTIONS | {"model_type": "clip_vision_model"},
        text_config=text_options,
        image_token_index=tokenizer.image_token_id,
        **grid_options,
    )
    image_processor = image_processor_class(size={"shortest_edge": 32}, crop_size=IMAGE_SIZE, **grid_options)
    return config, processor_class(
        image_processor,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )


def make_llava_next(make_tokenizer):
    text_options = {"model_type": "mistral", "sliding_window": 32}
    return make_llava(
        make_tokenizer,
        hf.LlavaNextConfig,
        hf.LlavaNextProcessor,
        hf.LlavaNextImageProcessor,
        text_options,
        image_grid_pinpoints=GRID_PINPOINTS,
    )


def make_instructblip(make_tokenizer, text_model_type="llama"):
    tokenizer = make_tokenizer(sentencepiece=True)
    processor = hf.InstructBlipProcessor(
        hf.BlipImageProcessor(size=IMAGE_SIZE), tokenizer, train_tokenizer(), num_query_tokens=4
    )
    t5_options = {"d_model": HIDDEN_SIZE, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4}
    t5_options |= {"vocab_size": len(tokenizer), "decoder_start_token_id": 0}
    text_options = t5_options if text_model_type == "t5" else make_text_options(tokenizer)
    config = hf.InstructBlipConfig(
        vision_config=VISION_OPTIONS,
        qformer_config=VISION_OPTIONS | {"vocab_size": 700, "encoder_hidden_size": HIDDEN_SIZE},
        text_config=text_options | {"model_type": text_model_type},
        num_query_tokens=4,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return config, processor


def make_qwen(make_tokenizer, config_class, processor_class, video_processor_class, vision_options, **text_options):
    tokenizer = make_tokenizer(QWEN_TOKENS, ["<|im_start|>", "<|im_end|>"])
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    config = config_class(
        text_config=make_text_options(tokenizer, rope_parameters=rope, **text_options),
        vision_config={"depth": 2, "num_heads": 2, "hidden_size": HIDDEN_SIZE, "patch_size": 8} | vision_options,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()},
    )
    image_processor = hf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 32 * 32, "longest_edge": 96 * 96})
    chat_template = make_chat_template("<|vision_start|><|image_pad|><|vision_end|>", "<|im_start|>", "<|im_end|>\n")
    return config, processor_class(image_processor, tokenizer, video_processor_class(), chat_template=chat_template)


def make_qwen3(make_tokenizer, config_class=hf.Qwen3VLConfig, vision_options=None, **text_options):
    defaults = {"intermediate_size": 48, "out_hidden_size": HIDDEN_SIZE, "num_position_embeddings": 16}
    vision_options = defaults | (vision_options or {})
    return make_qwen(
        make_tokenizer,
        config_class,
        hf.Qwen3VLProcessor,
        hf.Qwen3VLVideoProcessor,
        vision_options,
        head_dim=8,
        **text_options,
    )


def make_gemma3(make_tokenizer, encoder_decoder=False):
    tokenizer = make_tokenizer(GEMMA_TOKENS, ["<start_of_turn>", "<end_of_turn>"])
    layer_types = ["sliding_attention", "full_attention"]
    text_options = make_text_options(
        tokenizer, head_dim=8, query_pre_attn_scalar=8, sliding_window=24, layer_types=layer_types
    )
    token_ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in GEMMA_TOKENS.items()}
    parts = {"text_config": text_options, "vision_config": VISION_OPTIONS, "mm_tokens_per_image": 4, **token_ids}
    config = hf.Gemma3Config(**parts, tie_word_embeddings=False)
    if encoder_decoder:
        config = hf.T5Gemma2Config(
            encoder=parts, decoder=text_options, image_token_index=token_ids["image_token_index"]
        )
    chat_template = make_chat_template("<start_of_image>", "<start_of_turn>", "<end_of_turn>\n", "<s>")
    return config, hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(size=IMAGE_SIZE), tokenizer, chat_template=chat_template, image_seq_length=4
    )


def make_internvl(make_tokenizer):
    named_tokens = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = make_tokenizer(named_tokens | {"video_token": "<video>"}, ["<|im_start|>", "<|im_end|>"])
    config = hf.InternVLConfig(
        vision_config=VISION_OPTIONS,
        text_config=make_text_options(tokenizer, model_type="qwen2"),
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    image_processor = hf.GotOcr2ImageProcessor(size=IMAGE_SIZE, max_patches=4)
    chat_template = make_chat_template("<IMG_CONTEXT>\n", "<|im_start|>", "<|im_end|>\n")
    return config, hf.InternVLProcessor(
        image_processor, tokenizer, hf.InternVLVideoProcessor(), image_seq_length=4, chat_template=chat_template
    )


def make_idefics(
    make_tokenizer,
    config_class=hf.Idefics3Config,
    processor_class=hf.Idefics3Processor,
    image_processor_class=hf.Idefics3ImageProcessor,
    *video_processor_classes,
):
    tile_tokens = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = make_tokenizer(
        extra_tokens=["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tile_tokens]
    )
    config = config_class(
        vision_config=VISION_OPTIONS,
        text_config=make_text_options(tokenizer, model_type="llama"),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    image_processor = image_processor_class(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    chat_template = make_chat_template("<image>", turn_end="<end_of_utterance>\n")
    return config, processor_class(
        image_processor,
        tokenizer,
        *(video_class() for video_class in video_processor_classes),
        image_seq_len=4,
        chat_template=chat_template,
    )


def make_mllama(make_tokenizer):
    tokenizer = make_tokenizer({"image_token": "<|image|>"})
    vision_options = VISION_OPTIONS | {
        "attention_heads": 2,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 64,
    }
    text_options = make_text_options(tokenizer, num_hidden_layers=3, cross_attention_layers=[1])
    config = hf.MllamaConfig(
        vision_config=vision_options, text_config=text_options, image_token_index=tokenizer.image_token_id
    )
    return config, hf.MllamaProcessor(
        hf.MllamaImageProcessor(size=IMAGE_SIZE),
        tokenizer,
        chat_template=make_chat_template("<|image|>", bos_token="<s>"),
    )


def make_mistral3(make_tokenizer):
    tokenizer = make_tokenizer(extra_tokens=["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    config = hf.Mistral3Config(
        vision_config=VISION_OPTIONS | {"model_type": "pixtral", "image_size": 64, "head_dim": 16},
        text_config=make_text_options(tokenizer, model_type="mistral", head_dim=8),
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
    )
    image_processor = hf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size={"height": 8, "width": 8})
    return config, hf.PixtralProcessor(
        image_processor, tokenizer, patch_size=8, spatial_merge_size=2, chat_template=make_chat_template("[IMG]")
    )


def make_paligemma(make_tokenizer):
    tokenizer = make_tokenizer({"image_token": "<image>"})
    image_processor = hf.SiglipImageProcessor(size=IMAGE_SIZE, image_seq_length=16)
    vision_options, text_options = (
        VISION_OPTIONS | {"model_type": "siglip_vision_model"},
        make_text_options(tokenizer, model_type="gemma", head_dim=8),
    )
    config = hf.PaliGemmaConfig(
        vision_config=vision_options,
        text_config=text_options,
        projection_dim=HIDDEN_SIZE,
        image_token_index=tokenizer.image_token_id,
    )
    return config, hf.PaliGemmaProcessor(image_processor, tokenizer)


def make_qwen2_vl(make_tokenizer):
    classes = hf.Qwen2VLConfig, hf.Qwen2VLProcessor, hf.Qwen2VLVideoProcessor
    return make_qwen(make_tokenizer, *classes, {"embed_dim": HIDDEN_SIZE})


def make_qwen2_5_vl(make_tokenizer, vision_options=None, **text_options):
    classes = hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor
    defaults = {"intermediate_size": 48, "out_hidden_size": HIDDEN_SIZE}
    vision_options = defaults | (vision_options or {"window_size": 32, "fullatt_block_indexes": [1]})
    return make_qwen(make_tokenizer, *classes, vision_options, **text_options)


def make_smolvlm(make_tokenizer):
    classes = hf.SmolVLMConfig, hf.SmolVLMProcessor, hf.SmolVLMImageProcessor, hf.SmolVLMVideoProcessor
    return make_idefics(make_tokenizer, *classes)
