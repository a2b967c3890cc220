"""The tokenizer, chat template and options that the tiny models share."""

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from counterview.augmentations.few_shot_examples import EXAMPLES

HIDDEN_SIZE = 32
QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
AUDIO_TOKENS = {"boa_token": "<start_of_audio>", "eoa_token": "<end_of_audio>", "audio_token": "<audio_soft_token>"}
GLM_BOUNDARY_NAMES = (("start", "begin"), ("end", "end"))
MOE_OPTIONS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DEEPSTACK_OPTIONS = {"deepstack_visual_indexes": [0]}
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 32}
IMAGE_SIZE = {"height": 32, "width": 32}
VISION_OPTIONS = {"hidden_size": HIDDEN_SIZE, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
GRID_PINPOINTS = [[32, 64], [64, 32], [64, 64]]


def train_tokenizer(named_tokens=(), extra_tokens=(), sentencepiece=False):
    """Train a 700-token BPE tokenizer, in which consecutive newlines merge."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if sentencepiece:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = [chr(code) for code in (10, *range(33, 127))] if sentencepiece else pre_tokenizers.ByteLevel.alphabet()
    special_tokens = ["<pad>", "<s>", "</s>", "<unk>", *dict(named_tokens).values(), *extra_tokens]
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    corpus = [line for lines in EXAMPLES.values() for line in lines]
    corpus += ["\n\n", "\n\n\n", "Question about yes no Yes No"] * 20
    backend.train_from_iterator(corpus, trainer)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        padding_side="right",
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens=dict(named_tokens),
    )


def make_chat_template(image_placeholder, turn_start="", turn_end="</s>\n", bos_token=""):
    part = "{% if part.type == 'image' %}" + image_placeholder + "{% else %}{{ part.text }}{% endif %}"
    turn = turn_start + "{{ m.role }}\n{% for part in m.content %}" + part + "{% endfor %}" + turn_end
    generation_prompt = "{% if add_generation_prompt %}" + turn_start + "assistant{{ '\n' }}{% endif %}"
    return bos_token + "{% for m in messages %}" + turn + "{% endfor %}" + generation_prompt


def make_text_options(tokenizer, **overrides):
    sizes = {"hidden_size": HIDDEN_SIZE, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    token_ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    sizes |= {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "max_position_embeddings": 8192}
    return sizes | token_ids | overrides
