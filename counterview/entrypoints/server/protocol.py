"""Request schemas for OpenAI's chat completions API, with vLLM's extensions and ours."""

import json
import secrets
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from counterview.core.errors import CounterviewError
from counterview.core.messages import parse_messages
from counterview.core.method import HYPERPARAMETERS, Method
from counterview.core.query import DEFAULT_MAX_REASONING_TOKENS, MAX_TURNS, CheckMode, Query
from counterview.core.schema import StrictModel
from counterview.entrypoints.server.errors import ApiError

MAX_JSON_DELIMITERS = 500_000  # commas and opening brackets in a body; an upper bound on the number of parsed values
MAX_CONTENT_PARTS = 4000

OVERRIDABLE_FIELDS = {"fuse_tokens", *HYPERPARAMETERS}
IGNORED_FIELDS = {  # these cannot affect an answer
    *("user", "metadata", "safety_identifier", "store", "service_tier", "prediction", "request_id", "priority"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_salt"),
    *("tools", "functions", "parallel_tool_calls"),  # a model is always allowed not to call a tool
}
NEUTRAL_VALUES: dict[str, list[Any]] = {  # these fields are supported only at the listed values
    **{key: [1] for key in ("n", "best_of", "repetition_penalty", "length_penalty")},
    **{key: [0] for key in ("frequency_penalty", "presence_penalty", "min_p", "min_tokens")},
    **{key: [False] for key in ("echo", "ignore_eos", "use_beam_search", "include_stop_str_in_output")},
    **{key: [False] for key in ("add_special_tokens", "return_token_ids")},
    **{key: [True] for key in ("skip_special_tokens", "spaces_between_special_tokens")},
    **{key: [[]] for key in ("stop_token_ids", "bad_words", "documents")},
    **{key: [{}] for key in ("logit_bias", "mm_processor_kwargs")},
    **{key: ["none", "auto"] for key in ("tool_choice", "function_call")},
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "include_reasoning": [True],
}


class IgnoreExtraModel(StrictModel):
    """Ignores client hints such as `detail` and `cache_control`, and response fields that clients send back."""

    model_config = ConfigDict(extra="ignore")


class ImageUrl(IgnoreExtraModel):
    url: str


class ContentPart(IgnoreExtraModel):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None

    @field_validator("image_url", mode="before")
    @classmethod
    def _wrap_bare_url(cls, url: Any) -> Any:
        return {"url": url} if isinstance(url, str) else url


class ChatMessage(IgnoreExtraModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[ContentPart] = Field(fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_content(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if data.get("tool_calls") or data.get("function_call") or data.get("role") in ("tool", "function"):
            raise ValueError("tool calls and tool results are not supported")
        content = data.get("content")
        if content is None and data.get("role") == "assistant":
            content = data.get("refusal") or ""
        return data | {"content": [{"type": "text", "text": content}] if isinstance(content, str) else content}


class StreamOptions(IgnoreExtraModel):
    include_usage: bool | None = False


class JsonSchemaFormat(IgnoreExtraModel):
    """`name` and `strict` are ignored, since every schema is enforced."""

    description: str | None = None
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchemaFormat | None = None

    @model_validator(mode="after")
    def _validate_json_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be given if and only if type is 'json_schema'")
        return self


class ChatCompletionRequest(StrictModel):
    model: str
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float = 0.0
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, description="0 and -1 disable top-k")
    stop: str | list[str] = []
    seed: int | None = Field(default=None, description="If omitted, each sampled request gets a random seed")
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    response_format: ResponseFormat = ResponseFormat()
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    min_confidence: float = 0.0
    check_mode: CheckMode = "correct"
    report: bool = Field(default=False, description="Extension: also return the HTML report")
    detailed_logprobs: bool = Field(
        default=False, description="Extension: `logprobs` covers the stop token too, and gives each raw `logit`"
    )
    method_overrides: dict[str, Any] = {}

    @classmethod
    def parse_body(cls, data: bytes) -> Self:
        body = {
            key: value
            for key, value in _parse_json_body(data).items()
            if value is not None and key not in IGNORED_FIELDS
        }
        supported = {*cls.model_fields, *OVERRIDABLE_FIELDS} - {"method_overrides"}
        for key, value in body.items():
            if key not in supported and value not in NEUTRAL_VALUES.get(key, ()):
                raise ApiError(400, f"{key:.60}={value!r:.60} is not supported", "unsupported_parameter")
        fields = {key: value for key, value in body.items() if key in cls.model_fields}
        return cls.parse(fields | {"method_overrides": {key: body[key] for key in OVERRIDABLE_FIELDS & body.keys()}})

    @field_validator("messages", mode="before")
    @classmethod
    def _validate_size(cls, messages: Any) -> Any:
        if isinstance(messages, list):
            contents = (message.get("content") for message in messages if isinstance(message, dict))
            part_count = sum(len(content) for content in contents if isinstance(content, list))
            if len(messages) > MAX_TURNS or part_count > MAX_CONTENT_PARTS:
                raise ValueError(f"the limit is {MAX_TURNS:,} messages, with {MAX_CONTENT_PARTS:,} parts in total")
        return messages

    def to_query(self, method: Method, token_limit: int) -> Query:
        """The query's images are unfetched URLs. `token_limit` caps `max_new_tokens`."""
        if any(part.image_url for message in self.messages if message.role != "user" for part in message.content):
            raise CounterviewError("only user messages can contain images")
        if self.top_logprobs and not self.logprobs:
            raise CounterviewError("top_logprobs requires logprobs=true")
        messages, assistant_prefix = self.messages, ""
        if self.add_generation_prompt == self.continue_final_message:
            raise CounterviewError("add_generation_prompt must be the opposite of continue_final_message")
        if self.continue_final_message:
            *messages, last_message = messages
            if last_message.role != "assistant":
                raise CounterviewError("continue_final_message requires a last message with the role 'assistant'")
            assistant_prefix = "".join(part.text for part in last_message.content)
        default_seed = secrets.randbits(63) if self.temperature else 0
        thinking_kwargs = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        return Query.parse(
            self.model_dump(include={"temperature", "min_confidence", "check_mode"})
            | parse_messages([message.model_dump() for message in messages])
            | {
                "assistant_prefix": assistant_prefix,
                "response_format": self.response_format.model_dump(by_alias=True, warnings=False),
                "top_p": self.top_p or None,
                "top_k": (max(self.top_k, 0) or None) if self.top_p else 1,  # top_p=0 is greedy
                "stop": self.stop if isinstance(self.stop, str) else list(filter(None, self.stop)),
                "seed": default_seed if self.seed is None else self.seed,
                "logprobs": self.top_logprobs if self.logprobs else None,
                "chat_template_kwargs": thinking_kwargs | self.chat_template_kwargs,
                "method": method.with_settings(self.method_overrides),
                "max_new_tokens": min(self.max_completion_tokens or self.max_tokens or token_limit, token_limit),
                "max_reasoning_tokens": min(DEFAULT_MAX_REASONING_TOKENS, 4 * token_limit),
                "explain": self.report,
            }
        )


def get_served_method(name: str, methods: Mapping[str, Method]) -> Method:
    """Look `name` up. It never reaches `load_method`, which would open a client-supplied path."""
    if name not in methods:
        message = f"model {name!r:.80} is not a served method; choose from: {', '.join(methods)}"
        raise ApiError(404, message, "model_not_found")
    return methods[name]


def _parse_json_body(data: bytes) -> dict[str, Any]:
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_DELIMITERS:
        raise ApiError(413, f"the body has more than {MAX_JSON_DELIMITERS:,} commas and opening brackets")
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        raise CounterviewError("the body is not valid JSON") from None
    if not isinstance(body, dict):
        raise CounterviewError("the body must be a JSON object")
    return body
