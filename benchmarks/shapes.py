"""Random-weight models of real sizes, with the tests' tokenizers and chat templates, so they need no Hub."""

import sys
from pathlib import Path

import torch
import transformers as hf

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers import tiny_components, tiny_models

IMAGE_PATH = Path(__file__).parent.parent / "examples" / "photos" / "coffee.png"


def build_qwen2_vl(device, layer_count=28, vision_layer_count=32):
    """Qwen2-VL-7B's shape and pixel limit."""
    config, processor = tiny_models.make_config_and_processor("qwen2_vl")
    text_options = {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    }
    text_options |= {"num_hidden_layers": layer_count, "vocab_size": 152064, "bos_token_id": 1, "eos_token_id": 2}
    text_options["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    vision_options = {"depth": vision_layer_count, "embed_dim": 1280, "hidden_size": 3584, "num_heads": 16}
    token_ids = {f"{name}_id": getattr(config, f"{name}_id") for name in tiny_components.QWEN_TOKENS}
    processor.image_processor = hf.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 12_845_056})
    return _build_model(
        hf.Qwen2VLConfig(text_config=text_options, vision_config=vision_options, **token_ids), processor, device
    )


def build_tiny(device):
    """For a smoke test of a benchmark."""
    model, processor = tiny_models.build_model("qwen2_vl")
    return model.to(device), processor


def build_qwen3_vl(device, layer_count=36, vision_layer_count=27):
    """Qwen3-VL-8B's shape."""
    config, processor = tiny_models.make_config_and_processor("qwen3_vl")
    text_options = {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    text_options |= {"num_hidden_layers": layer_count, "vocab_size": 151936, "bos_token_id": 1, "eos_token_id": 2}
    text_options["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    vision_options = {"depth": vision_layer_count, "out_hidden_size": 4096}
    token_ids = {f"{name}_id": getattr(config, f"{name}_id") for name in tiny_components.QWEN_TOKENS}
    processor.image_processor = hf.Qwen2VLImageProcessor(
        patch_size=16, size={"shortest_edge": 2**16, "longest_edge": 2**24}
    )
    return _build_model(
        hf.Qwen3VLConfig(text_config=text_options, vision_config=vision_options, **token_ids), processor, device
    )


def build_smolvlm(device, layer_count=32, vision_layer_count=12):
    """SmolVLM-500M's shape and default tiling."""
    _, tiny_processor = tiny_models.make_config_and_processor("idefics3")
    tokenizer = tiny_processor.tokenizer
    tokenizer.add_tokens(
        [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)], special_tokens=True
    )
    sizes = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": layer_count, "vocab_size": 49280}
    text_options = tiny_components.make_text_options(
        tokenizer, model_type="llama", num_attention_heads=15, num_key_value_heads=5, **sizes
    )
    vision_options = {"hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": vision_layer_count}
    vision_options |= {"image_size": 512, "patch_size": 16}
    image_processor = hf.Idefics3ImageProcessor(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    processor = hf.Idefics3Processor(
        image_processor, tokenizer, image_seq_len=64, chat_template=tiny_processor.chat_template
    )
    token_ids = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "pad_token_id": 0}
    config = hf.Idefics3Config(vision_config=vision_options, text_config=text_options, scale_factor=4, **token_ids)
    return _build_model(config, processor, device)


def build_qwen3_5(device):
    """Qwen3.5-0.8B's shape: three of every four layers are recurrent."""
    config, processor = tiny_models.make_config_and_processor("qwen3_5")
    text_options = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
    text_options |= {
        "num_hidden_layers": 24,
        "head_dim": 256,
        "vocab_size": 248320,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    text_options |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    vision_options = {
        "depth": 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_heads": 12,
        "out_hidden_size": 1024,
    }
    token_ids = {f"{name}_id": getattr(config, f"{name}_id") for name in tiny_components.QWEN_TOKENS}
    processor.image_processor = hf.Qwen2VLImageProcessor(patch_size=16)
    model_config = hf.Qwen3_5Config(
        text_config=text_options, vision_config=vision_options, tie_word_embeddings=True, **token_ids
    )
    return _build_model(model_config, processor, device)


def build_small_llava(device):
    """LLaVA-1.5's layout, with CLIP ViT-B/16 at 336 pixels and a language model of SmolLM2-360M's size."""
    tokenizer = tiny_components.train_tokenizer({"image_token": "<image>"}, sentencepiece=True)
    sizes = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "vocab_size": 49152}
    text_options = tiny_components.make_text_options(
        tokenizer, model_type="llama", num_attention_heads=15, num_key_value_heads=5, **sizes
    )
    vision_options = {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 16}
    image_processor = hf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
    features = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = hf.LlavaProcessor(
        image_processor, tokenizer, 16, chat_template=tiny_components.make_chat_template("<image>"), **features
    )
    config = hf.LlavaConfig(
        vision_config=vision_options, text_config=text_options, image_token_index=tokenizer.image_token_id
    )
    return _build_model(config, processor, device)


def _build_model(config, processor, device):
    torch.manual_seed(0)
    with torch.device(device):
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():  # so that no answer ends early
        model.get_output_embeddings().weight[list(processor.tokenizer.added_tokens_decoder)] = 0
    return model, processor
