"""Request and result types that do not depend on transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from counterview.core.errors import CounterviewError
from counterview.core.lazy_image import LazyImage
from counterview.core.messages import Content, get_text
from counterview.core.query import Turn

type HeadIndex = tuple[int, int]  # layer index, head index


@dataclass(frozen=True)
class Prompt:
    """The input of one round. Equal prompts are computed once."""

    text: Content
    lazy_images: tuple[LazyImage, ...] = ()
    system: str | None = None
    history: tuple[Turn, ...] = ()
    assistant_prefix: str = ""  # forced start of the assistant's turn
    shared_prefix: str = ""  # a text-only prompt is cached up to the end of this substring
    template_options: tuple[tuple[str, Any], ...] = ()  # chat template variables
    reasoning: str | None = ""  # a thinking model's reasoning; None ends the prompt where the reasoning starts
    response_schema: str = ""  # the JSON Schema of the reply, as JSON, for a backend that enforces it itself

    @property
    def all_text(self) -> str:
        """The concatenated text of all turns."""
        return "\n".join([self.system or "", *(get_text(turn.content) for turn in self.history), get_text(self.text)])


@dataclass(frozen=True)
class PromptTokenCounts:
    total: int
    text: int  # tokens that are not image placeholders
    after_image: int  # tokens after the last image placeholder

    @classmethod
    def from_token_ids(cls, token_ids: Sequence[int], image_token_id: int | None, context_length: int) -> Self:
        """Count a prompt's tokens. Raises `CounterviewError` if `context_length` leaves no room for an answer."""
        total = len(token_ids)
        if total >= context_length:
            raise CounterviewError(f"the prompt has {total:,} tokens, past the model's context of {context_length:,}")
        image_indices = [index for index, token_id in enumerate(token_ids) if token_id == image_token_id]
        return cls(total, total - len(image_indices), total - 1 - max(image_indices, default=-1))


@dataclass(frozen=True)
class AttentionRequest:
    """A request for the attention from some tokens of a prompt to its image tokens."""

    prompt: Prompt
    character_offsets: tuple[int, ...]  # character offsets of the query tokens in `prompt.text`, after its last image
    heads: tuple[HeadIndex, ...] | None = None  # None selects every head


@dataclass(frozen=True, eq=False)
class ImageAttention:
    """The result of an `AttentionRequest`, on the CPU. Image tokens that cover no pixels (padding) are omitted."""

    logits: Tensor  # next-token logits after the prompt: (vocab_size,)
    heads: tuple[HeadIndex, ...]
    weights: Tensor  # normalized over all keys, including text: (heads, positions, image tokens)
    image_indices: Tensor  # the image index of each token: (image tokens,)
    boxes: Tensor  # normalized left, top, right and bottom of each token in its image: (image tokens, 4)
