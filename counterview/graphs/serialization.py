"""Lets a LangGraph checkpointer store every input that a query accepts, and this package's types."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from langchain_core.messages import BaseMessage
from langgraph.types import Send
from PIL import Image
from pydantic import BaseModel

from counterview.agents.state import View
from counterview.core.answer import Selection
from counterview.core.image_io import encode_png, read_image
from counterview.core.messages import normalize_message
from counterview.core.method import Method
from counterview.core.query import Turn
from counterview.core.response_schema import ResponseSchema
from counterview.decoders.draft import Draft
from counterview.graphs.langgraph_compat import allow_checkpoint_types
from counterview.reports import Answer

MAX_INTEGER_BITS = 63  # of MessagePack

allow_checkpoint_types((cls.__module__, cls.__name__) for cls in (Answer, Draft, Method, Selection, Turn, View))
allow_checkpoint_types([("counterview.graphs.state", "View")])


class CheckpointSerializer:
    """Converts values that the wrapped serializer cannot store to equivalent ones that it can."""

    def __init__(self, inner: Any) -> None:
        self._inner, self.loads_typed = inner, inner.loads_typed

    def dumps_typed(self, value: Any) -> tuple[str, bytes]:
        return self._inner.dumps_typed(_make_serializable(value))


def _make_serializable(value: Any) -> Any:
    match value:
        case Image.Image():
            return encode_png(read_image(value))
        case str() | os.PathLike() if _is_undecodable_path(value):
            return encode_png(read_image(value))
        case os.PathLike():
            return Path(value)
        case np.generic():
            return value.item()
        case int() if value.bit_length() > MAX_INTEGER_BITS:
            return str(value)  # validation parses it again
        case Method():  # a hyperparameter that is unset must stay unset
            return {"format": value.format, **_make_serializable(value.model_dump(exclude_unset=True))}
        case Answer():
            parsed = None if value.parsed is None else json.loads(value.text)  # a user's class cannot be restored
            return value.model_copy(update=_make_serializable({"settings": value.settings, "parsed": parsed}))
        case ResponseSchema():
            return value.text
        case type() if issubclass(value, BaseModel):
            return json.dumps(value.model_json_schema(), ensure_ascii=False)
        case BaseMessage():
            return value.model_copy(update={"content": _make_serializable(value.content)})
        case Send():
            return Send(value.node, _make_serializable(value.arg))
        case Mapping():
            return {key: _make_serializable(item) for key, item in value.items()}
        case list() | tuple() if type(value) in (list, tuple):
            return type(value)(map(_make_serializable, value))
    is_duck_typed_message = hasattr(value, "content") and not isinstance(value, BaseModel)
    return _make_serializable(normalize_message(value)) if is_duck_typed_message else value


def _is_undecodable_path(value: str | os.PathLike[str]) -> bool:
    """Python represents a file name that is not UTF-8 with lone surrogates, which MessagePack cannot store."""
    return bool(re.search("[\udc80-\udcff]", os.fspath(value))) and os.path.isfile(value)
