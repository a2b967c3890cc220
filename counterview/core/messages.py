"""Normalizes OpenAI, LangChain and transformers chat messages, preserving the order of their content parts."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from PIL import Image

from counterview.core.errors import CounterviewError
from counterview.core.image_io import decode_base64

# Either the text that follows all of a turn's images, or the turn's parts with None as each image's placeholder.
Content = str | tuple[str | None, ...]

_ROLE_ALIASES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant", "developer": "system"}


def normalize_message(message: Any) -> dict[str, Any]:
    """Convert a dict, a (role, content) pair or a LangChain message to the fields of a `Turn`."""
    if isinstance(message, Mapping):
        turn = dict(message)
    elif isinstance(message, tuple | list) and len(message) == 2:
        turn = {"role": message[0], "content": message[1]}
    elif hasattr(message, "content"):
        role = getattr(message, "role", None) or getattr(message, "type", None)
        turn = {"role": role, "content": message.content, "images": getattr(message, "images", None)}
    else:
        raise CounterviewError(f"a message must have a role and content, got {message!r:.60}")
    return turn | {"role": _ROLE_ALIASES.get(str(turn.get("role")), turn.get("role"))}


def parse_messages(messages: Sequence[Any]) -> dict[str, Any]:
    """Convert a conversation to a query's `question` and `history`.

    Trailing user messages are merged into the question, since some clients send a text and its image separately.
    """
    all_turns = [normalize_message(message) for message in messages]
    system_turns = [turn for turn in all_turns if turn["role"] == "system"]
    turns = [turn for turn in all_turns if turn["role"] != "system"]
    if not turns or turns[-1]["role"] != "user":
        raise CounterviewError("the last message must have the role 'user'")
    reversed_parts: list[Any] = []
    while turns and turns[-1]["role"] == "user":
        reversed_parts += reversed(_list_parts(turns.pop().get("content")))
    return {"question": reversed_parts[::-1], "history": system_turns + turns}


def extract_images(content: Any, given: Callable[[], Any]) -> tuple[tuple[str | None, ...], list[Any]]:
    """Split `content` into parts with placeholders, joining adjacent texts, and image sources.

    The callback supplies the image for each part of `content` that is None.
    """
    text_groups: list[list[str]] = []  # an empty group is an image
    images = []
    for part in _list_parts(content):
        text = part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else part
        if not isinstance(text, str):
            images.append(given() if part is None else _get_image_source(part))
            text_groups.append([])
        elif text and text_groups and text_groups[-1]:
            text_groups[-1].append(text)
        elif text:
            text_groups.append([text])
    return tuple("\n".join(group) or None for group in text_groups), images


def compact(parts: tuple[str | None, ...]) -> Content:
    """Return only the text if no image follows it, and otherwise `parts`."""
    return parts if any(parts[:-1]) else get_text(parts)


def get_text(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(filter(None, content))


def rewrite_last_text(content: Content, change: Callable[[str], str | None]) -> Content | None:
    """Apply the callback to the last text part, keeping the images' positions. Return None if the callback does."""
    if isinstance(content, str):
        return change(content)
    last_index = max(index for index, part in enumerate(content) if part)
    text = change(content[last_index] or "")
    return None if text is None else (*content[:last_index], text, *content[last_index + 1 :])


def append_suffix(content: Content, suffix: str) -> Content:
    if isinstance(content, str):
        return content + suffix
    if content[-1]:
        return (*content[:-1], content[-1] + suffix)
    return (*content, suffix) if suffix else content


def _list_parts(content: Any) -> list[Any]:
    if not isinstance(content, str | list | tuple):
        raise CounterviewError(f"a question or a turn must be a str or a list of parts, not {type(content).__name__}")
    return [content] if isinstance(content, str) else list(content)


def _get_image_source(part: Any) -> Any:
    if isinstance(part, os.PathLike | bytes | Image.Image):
        return part
    if isinstance(part, Mapping) and part.get("type") in ("image", "image_url"):
        source = part.get("image_url") or part.get("source") or part
        fields = source if isinstance(source, Mapping) else {"url": source}
        if isinstance(encoded := fields.get("base64") or fields.get("data"), str):
            return decode_base64(encoded)
        for key in ("url", "image", "path"):
            if fields.get(key) is not None:
                return fields[key]
    raise CounterviewError(f"a content part must be text or an image, got {part!r:.60}")
