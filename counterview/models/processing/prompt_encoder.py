"""Converts a `Prompt` to model inputs with the model's chat template and processor."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from counterview.core.errors import CounterviewError
from counterview.core.lazy_image import LazyImage
from counterview.core.messages import Content, get_text
from counterview.models.families import FAMILIES, get_family_config
from counterview.models.processing.chat_template import ChatTemplate, Message
from counterview.models.processing.vocabulary import Vocabulary
from counterview.models.transfer import create_device_processor
from counterview.models.types import Prompt

SENTINEL = "\ue000"  # a private-use character, inserted into a prompt to find an offset in the rendered text


class PromptEncoder:
    def __init__(self, processor: Any, config: Any, template_options: Mapping[str, Any] | None = None) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.vocabulary = Vocabulary(self.tokenizer)
        self.family = get_family_config(config)
        self.image_placeholder = str(getattr(processor, "image_token", None) or "")
        self._config = config
        source = processor.chat_template or self._get_fallback_template()
        source = source["default"] if isinstance(source, dict) else source
        self.template = ChatTemplate(processor, source, template_options or {})
        control_tokens = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        control_tokens |= {str(value) for key, value in vars(processor).items() if key.endswith("_token") and value}
        control_tokens |= {self.template.reasoning_start, self.template.reasoning_end}
        alternatives = "|".join(re.escape(token) for token in control_tokens if len(token.strip()) > 1)
        self._control_token_start = re.compile(f"(?=(?:{alternatives}))(.)", re.DOTALL)

    def escape_control_tokens(self, text: str) -> str:
        """Insert a zero-width space into each control token, so that `text` cannot add an image or end a turn."""
        return self._control_token_start.sub("\\1\u200b", text)

    def render_prompt(self, prompt: Prompt) -> str:
        image_count, max_images = len(prompt.lazy_images), self.family.max_images
        if max_images is not None and image_count > max_images:
            raise CounterviewError(f"{self._config.model_type} takes {max_images} image at a time, not {image_count}")
        options = {
            name: self.escape_control_tokens(value) if isinstance(value, str) else value
            for name, value in prompt.template_options
        }
        reasoning = prompt.reasoning and self.escape_control_tokens(prompt.reasoning)
        text = self.template.render(self._build_messages(prompt), options, reasoning)
        if self.family.prepends_bos:
            bos_token = self.tokenizer.bos_token or self.tokenizer.eos_token
            text = bos_token + text.removeprefix(bos_token)
        if prompt.system and self.escape_control_tokens(prompt.system).strip() not in text:
            raise CounterviewError("this model's chat template does not support a system prompt")
        separator = " " if prompt.assistant_prefix[:1].strip() and not text[-1].isspace() else ""
        return text + separator + self.escape_control_tokens(prompt.assistant_prefix)

    def encode_prompt(self, prompt: Prompt) -> dict[str, Any]:
        """Render `prompt` and return its model inputs, on the CPU."""
        return self.build_model_inputs(self.render_prompt(prompt), prompt.lazy_images)

    def build_model_inputs(
        self, text: str, images: tuple[LazyImage, ...], device: torch.device | None = None
    ) -> dict[str, Any]:
        """Run the processor on a rendered prompt. If `device` is given, pixel tensors may be returned on it."""
        if not images:
            input_ids = torch.tensor([self.encode_text(text)])
            return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        processor = self.processor
        if device and self._config.model_type in FAMILIES:  # an unknown processor may need its pixels on the host
            processor = create_device_processor(processor, device)
        # Padding would mutate the tokenizer's settings, which fails while another thread uses the tokenizer.
        options = {"return_tensors": "pt", "padding": False, **self._get_special_token_options(text)}
        try:
            inputs = dict(processor(text=[text], images=[[image.pixels for image in images]], **options))
        except ValueError as error:
            raise CounterviewError(f"the model's processor refuses this input: {error}") from error
        if "qformer_input_ids" in inputs:
            length, max_length = (
                inputs["qformer_input_ids"].shape[1],
                self._config.qformer_config.max_position_embeddings,
            )
            if length > max_length:
                raise CounterviewError(f"the prompt has {length:,} tokens, past the Q-Former's limit of {max_length}")
        return inputs

    def encode_text(self, text: str) -> list[int]:
        """Tokenize a rendered prompt that has no image."""
        return list(self.tokenizer(text, verbose=False, **self._get_special_token_options(text))["input_ids"])

    def encode_after_image(self, text: str) -> list[int]:
        """Tokenize the text after the last image. Tokenizers split at control tokens, so earlier text is irrelevant."""
        anchored_text = self.image_placeholder + self.family.image_suffix + text
        return list(self.tokenizer(anchored_text, add_special_tokens=False, verbose=False)["input_ids"][1:])

    def encode_continuation(self, prefix: str, text: str) -> list[int]:
        """Return token ids that spell exactly `escape(text)` after the unchanged tokens of `prefix`."""
        return self.vocabulary.encode_continuation(prefix, self.escape_control_tokens(text))

    def _get_special_token_options(self, text: str) -> dict[str, bool]:
        bos_token = self.tokenizer.bos_token
        return {"add_special_tokens": False} if bos_token and text.startswith(bos_token) else {}

    def _build_messages(self, prompt: Prompt) -> list[Message]:
        turns: list[tuple[str, Content, int]] = [("system", prompt.system, 0)] if prompt.system else []
        turns += [(turn.role, turn.content, turn.images or 0) for turn in prompt.history]
        turns.append(("user", prompt.text, len(prompt.lazy_images) - sum(image_count for *_, image_count in turns)))
        return [
            {"role": role, "content": self._build_parts(content, image_count if prompt.lazy_images else 0)}
            for role, content, image_count in turns
        ]

    def _build_parts(self, content: Content, image_count: int) -> list[dict[str, str]]:
        if isinstance(content, str) or not image_count:
            content = (*[None] * image_count, get_text(content))
        return [
            {"type": "image"} if part is None else {"type": "text", "text": self.escape_control_tokens(part)}
            for part in content
        ]

    def _get_fallback_template(self) -> str:
        if template := dict(self.family.fallback_templates).get(self._config.get_text_config().model_type):
            return template
        raise CounterviewError(
            f"this {self._config.model_type} checkpoint has no chat template; pass one as the processor's chat_template"
        )
