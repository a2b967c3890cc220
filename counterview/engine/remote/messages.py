"""Converts a `Prompt` to chat messages."""

import base64
import threading
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache, cached

from counterview.core.image_io import encode_png
from counterview.core.lazy_image import LazyImage
from counterview.core.messages import Content, get_text
from counterview.models.types import Prompt

MAX_CACHED_URL_BYTES = 128 * 2**20


def build_messages(prompt: Prompt) -> list[dict[str, Any]]:
    """Return every turn before the reply. A turn's images precede its text, unless the content orders them."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": prompt.system}] if prompt.system else []
    images = prompt.lazy_images
    for turn in prompt.history:
        image_count = turn.images or 0
        messages.append({"role": turn.role, "content": _build_content(turn.content, images[:image_count])})
        images = images[image_count:]
    return [*messages, {"role": "user", "content": _build_content(prompt.text, images)}]


def _build_content(content: Content, images: Sequence[LazyImage]) -> str | list[dict[str, Any]]:
    if not images:
        return get_text(content)
    urls = map(_encode_data_url, images)
    return [
        {"type": "image_url", "image_url": {"url": next(urls)}} if part is None else {"type": "text", "text": part}
        for part in ((*[None] * len(images), content) if isinstance(content, str) else content)
    ]


@cached(LRUCache(MAX_CACHED_URL_BYTES, len), key=lambda image: image.digest, condition=threading.Condition())
def _encode_data_url(image: LazyImage) -> str:
    """PNG is lossless, so a noisy view arrives unchanged."""
    return "data:image/png;base64," + base64.b64encode(encode_png(image.pixels)).decode()
