"""Input schemas of a query."""

import re
from collections import deque
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import Field, InstanceOf, field_validator, model_validator

from counterview.core.errors import CounterviewError
from counterview.core.messages import Content, compact, extract_images, get_text, normalize_message
from counterview.core.method import Method
from counterview.core.presets import MethodSource, load_method
from counterview.core.response_schema import ResponseSchema
from counterview.core.schema import StrictModel

MAX_IMAGES = 32
MAX_CHARACTERS = 1_000_000  # of all of a query's texts together
MAX_TURNS = 2000
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 256
MAX_CHECKED_CHARACTERS = 20_000  # of a text passed to `check`
DEFAULT_MAX_REASONING_TOKENS = 4096
ONE_WORD_INSTRUCTION = "\nAnswer the question using a single word or phrase."  # the usual suffix of benchmarks

CheckMode = Literal["correct", "flag"]
Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]
TemplateText = Annotated[str, Field(max_length=10_000)]


class Turn(StrictModel):
    """An earlier message. `images` is the number of the query's images that belong to it."""

    role: Literal["user", "assistant"]
    content: Content
    images: int | None = Field(default=None, ge=0)


class SamplingParams(StrictModel):
    """Sampling and stopping settings. The checkpoint's own generation settings never apply."""

    max_new_tokens: int = Field(default=256, ge=1)
    temperature: float = Field(default=0.0, ge=0)
    top_k: int | None = Field(default=None, ge=1)
    top_p: float | None = Field(default=None, gt=0, le=1)
    stop: tuple[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)], ...] = Field(
        default=(), max_length=MAX_STOPS
    )
    seed: int = 0
    explain: bool = Field(default=False, description="Run every round at every token, to record all scores")

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_single_stop(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop or ()


class Query(SamplingParams):
    """One request. Images may be passed in `image`, or among the parts of the question and of earlier turns."""

    image: tuple[Any, ...] = Field(
        default=(), max_length=MAX_IMAGES, description="All images, in the order of the turns"
    )
    content: Content = Field(alias="question")
    suffix: Text = Field(default="", description="Appended to every prompt; selectors and variants do not see it")
    assistant_prefix: Text = Field(default="", description="The start of the reply, which the answer continues")
    system: Text | None = None
    history: tuple[Turn, ...] = ()
    method: Method | None = None
    response_format: InstanceOf[ResponseSchema] | None = None
    min_confidence: float = Field(default=0.0, ge=0, le=1, description="Abstain below this confidence")
    check_mode: CheckMode = Field(default="correct", description="`flag` keeps the model's text and only reports")
    skip_selector: bool = Field(default=False, description="Skip the selector if no choice could change the answer")
    logprobs: int | None = Field(
        default=None, ge=0, le=20, description="Record each token's log-probability, and this many alternatives"
    )
    chat_template_kwargs: dict[str, bool | int | float | TemplateText | None] = Field(default={}, max_length=32)
    max_reasoning_tokens: int = Field(
        default=DEFAULT_MAX_REASONING_TOKENS, ge=1, description="The limit on a thinking model's reasoning"
    )

    @property
    def question(self) -> str:
        """The question's text."""
        return get_text(self.content)

    def to_kwargs(self) -> dict[str, Any]:
        """Return the query as the keyword arguments of `ask`, which are also the graph's input."""
        return {"question" if key == "content" else key: value for key, value in self}

    @model_validator(mode="before")
    @classmethod
    def _assign_images_to_turns(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "question" not in data:
            return data
        if len(_as_sequence(data.get("history"))) > MAX_TURNS:
            raise ValueError(f"the history has over {MAX_TURNS:,} turns")
        if not isinstance(data.get("system"), str | None):
            raise ValueError(f"system must be a string, not {type(data['system']).__name__}")
        unassigned = deque(_as_sequence(data.get("image")))
        turns = [
            *map(normalize_message, _as_sequence(data.get("history"))),
            {"role": "user", "content": data["question"]},
        ]
        system = [data.get("system"), *(_get_system_text(turn) for turn in turns if turn["role"] == "system")]
        turns = [turn for turn in turns if turn["role"] != "system"]
        *history, last = assigned = _distribute_images(turns, unassigned)
        return data | {
            "image": [image for _, images in assigned for image in images],
            "question": last[0]["content"],
            "history": [turn for turn, _ in history],
            "system": "\n".join(filter(None, system)) or None,
        }

    @field_validator("method", mode="before")
    @classmethod
    def _load_method(cls, source: Any) -> Any:
        return None if source is None else load_method(source)

    @field_validator("response_format", mode="before")
    @classmethod
    def _load_response_schema(cls, source: Any) -> Any:
        return ResponseSchema.from_source(source)

    @model_validator(mode="after")
    def _validate_response_format(self) -> Self:
        if self.response_format and self.assistant_prefix:
            raise ValueError("response_format cannot be combined with assistant_prefix")
        return self

    @model_validator(mode="after")
    def _validate_texts(self) -> Self:
        if not self.question.strip() and len(self.image) == sum(turn.images or 0 for turn in self.history):
            raise ValueError("the question is empty")
        texts = [self.question, self.suffix, self.assistant_prefix, self.system or ""]
        texts += [get_text(turn.content) for turn in self.history]
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise ValueError(f"the query's texts have over {MAX_CHARACTERS:,} characters in all")
        options = [*self.chat_template_kwargs, *self.chat_template_kwargs.values()]
        validate_unicode(*texts, *self.stop, *(option for option in options if isinstance(option, str)))
        return self


def _as_sequence(value: Any) -> Sequence[Any]:
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


def _get_system_text(turn: dict[str, Any]) -> str:
    parts, images = extract_images(turn.get("content"), lambda: None)
    if images:
        raise ValueError("a system message cannot contain an image")
    return get_text(parts)


def _distribute_images(turns: list[dict[str, Any]], unassigned: deque[Any]) -> list[tuple[dict[str, Any], list[Any]]]:
    """Pair each turn with its images. Unassigned images go to the question, or to the first turn if no turn has any."""

    def pop_image() -> Any:
        if not unassigned:
            raise ValueError("the history counts more images than the query has")
        return unassigned.popleft()

    parsed_turns = []
    for turn in turns:
        content, count = turn.get("content"), turn.get("images")
        is_counted = isinstance(content, str) and isinstance(count, int)
        parsed_turns.append(
            extract_images([*[None] * min(count or 0, MAX_IMAGES + 1), content] if is_counted else content, pop_image)
        )
    has_assigned_images = any(
        images or turn.get("images") is not None for turn, (_, images) in zip(turns, parsed_turns)
    )
    default_index = (
        -1 if has_assigned_images else next(index for index, turn in enumerate(turns) if turn["role"] == "user")
    )
    parsed_turns[default_index] = (
        (*[None] * len(unassigned), *parsed_turns[default_index][0]),
        [*unassigned, *parsed_turns[default_index][1]],
    )
    return [
        (turn | {"content": compact(parts), "images": len(images)}, images)
        for turn, (parts, images) in zip(turns, parsed_turns)
    ]


class QueryOptions(TypedDict, total=False):
    """The keyword arguments of `ask`, and the optional inputs of the graph."""

    method: MethodSource | None
    system: str | None
    history: Sequence[Any] | None
    suffix: str
    assistant_prefix: str
    response_format: Any  # a pydantic model class, or a JSON Schema as a dict
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    stop: str | Sequence[str] | None
    seed: int
    explain: bool
    min_confidence: float
    check_mode: CheckMode
    skip_selector: bool
    logprobs: int | None
    chat_template_kwargs: dict[str, Any]
    max_reasoning_tokens: int


def validate_text(text: object) -> None:
    """Raise if `text` cannot be checked against an image."""
    if not isinstance(text, str):
        raise CounterviewError(f"the text to check must be a string, not {type(text).__name__}")
    if len(text) > MAX_CHECKED_CHARACTERS:
        raise CounterviewError(f"the text to check has over {MAX_CHECKED_CHARACTERS:,} characters; check it in parts")
    validate_unicode(text)


def validate_unicode(*texts: str) -> None:
    if any(re.search("[\ud800-\udfff]", text) for text in texts):
        raise CounterviewError("a text contains a lone surrogate, half of a character: it was cut or decoded wrongly")
