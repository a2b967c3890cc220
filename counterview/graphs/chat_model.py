"""A pipeline as a LangChain chat model."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, closing
from functools import partial
from operator import itemgetter
from typing import Any, cast

from langchain_core.language_models import BaseChatModel, LangSmithParams
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableLambda, RunnableMap, RunnablePassthrough
from langchain_core.utils.function_calling import convert_to_json_schema
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import BaseModel, Field

from counterview.core.errors import make_unknown_name_error
from counterview.core.messages import parse_messages
from counterview.core.response_schema import ResponseSchema
from counterview.reports import Answer

STRUCTURED_OUTPUT_METHODS = ("json_schema", "json_mode", "function_calling")


class ChatCounterview(BaseChatModel):
    """`bind` and `invoke` accept the keyword arguments of `Pipeline.ask`, and `max_tokens` for `max_new_tokens`."""

    pipeline: Any = Field(exclude=True)
    options: dict[str, Any] = {}
    max_tokens: int | None = None
    temperature: float | None = None
    stop: list[str] | None = None

    def with_structured_output(
        self,
        schema: Any = None,
        *,
        include_raw: bool = False,
        method: str = "json_schema",
        strict: bool | None = None,
        **options: Any,
    ) -> Runnable[Any, Any]:
        """Return a runnable whose output matches `schema`.

        Args:
            schema: A pydantic model, a TypedDict, a JSON Schema or an OpenAI function. None allows any JSON object.
            include_raw: Return a dict of `raw`, `parsed` and `parsing_error`. The `response_metadata` of the raw
                message has `field_confidence`.
            method: LangChain's name for the mechanism. Each of them constrains decoding.
            strict: Ignored, since every schema is enforced.
            **options: As for `Pipeline.ask`.

        Returns:
            A runnable that gives an instance of a pydantic model, and otherwise a dict.

        Raises:
            CounterviewError: If the schema is unsupported, or `method` is unknown.
        """
        if method not in STRUCTURED_OUTPUT_METHODS:
            raise make_unknown_name_error("structured output method", method, STRUCTURED_OUTPUT_METHODS)
        json_schema = _convert_to_json_schema(schema)
        ResponseSchema.from_source(json_schema)
        tracing_format = {"kwargs": {"method": method}, "schema": _convert_for_tracing(schema, json_schema)}
        model = self.bind(response_format=json_schema, ls_structured_output_format=tracing_format, **options)
        parser = RunnableLambda(partial(_parse_message, schema))  # a stream gives one complete value
        if not include_raw:
            return model | parser
        parse = RunnablePassthrough.assign(parsed=itemgetter("raw") | parser, parsing_error=lambda _: None)
        fallback = RunnablePassthrough.assign(parsed=lambda _: None)
        return RunnableMap(raw=model) | parse.with_fallbacks([fallback], exception_key="parsing_error")

    @property
    def _llm_type(self) -> str:
        return "counterview"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """The key of LangChain's cache, which adds a call's own arguments."""
        return {"pipeline": self.pipeline.compute_cache_key(self._get_default_options())}

    def _get_ls_params(self, stop: list[str] | None = None, **options: Any) -> LangSmithParams:
        params = super()._get_ls_params(stop, **options)
        params["ls_model_name"] = params.get("ls_model_name") or self.pipeline.backend.name
        return params

    def _generate(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        return _to_result(self.pipeline.stream(**self._build_query(messages, stop, options)).answer)

    async def _agenerate(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        async with aclosing(self.pipeline.astream(**self._build_query(messages, stop, options))) as events:
            *_, answer = [event async for event in events]
        return _to_result(answer)

    def _stream(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **options: Any
    ) -> Iterator[ChatGenerationChunk]:
        with closing(self.pipeline.stream(**self._build_query(messages, stop, options))) as stream:
            yield from map(_to_chunk, stream)
            yield _to_chunk(stream.answer)

    async def _astream(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **options: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        async with aclosing(self.pipeline.astream(**self._build_query(messages, stop, options))) as events:
            async for event in events:
                yield _to_chunk(event)

    def _build_query(self, messages: list[BaseMessage], stop: list[str] | None, options: dict[str, Any]) -> Any:
        return {
            "image": None,
            **self._get_default_options(),
            **parse_messages(messages),
            **_rename_max_tokens(options),
            **({"stop": stop} if stop else {}),
        }

    def _get_default_options(self) -> dict[str, Any]:
        standard_options = self.model_dump(include={"max_tokens", "temperature", "stop"}, exclude_none=True)
        return _rename_max_tokens(standard_options | self.options)


def _rename_max_tokens(options: Mapping[str, Any]) -> dict[str, Any]:
    renamed = dict(options)
    max_tokens = renamed.pop("max_tokens", None)
    return renamed if max_tokens is None else {"max_new_tokens": max_tokens} | renamed


def _parse_message(schema: Any, message: AIMessage) -> Any:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return schema.model_validate_json(message.text)
    is_v1_model = isinstance(schema, type) and is_basemodel_subclass(schema)
    return cast(Any, schema).parse_raw(message.text) if is_v1_model else json.loads(message.text)


def _convert_for_tracing(schema: Any, json_schema: dict[str, Any]) -> dict[str, Any]:
    """LangChain's converter rejects a dict without a title."""
    return convert_to_json_schema(schema) if isinstance(schema, type) or "title" in json_schema else json_schema


def _convert_to_json_schema(schema: Any) -> dict[str, Any]:
    """LangChain's converter is not used where it would inline references, which truncates a recursive schema."""
    if schema is None:
        return {"type": "object"}
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return schema.model_json_schema()
    is_json_schema = isinstance(schema, dict) and not schema.keys() & {"parameters", "function", "input_schema"}
    return schema if is_json_schema else convert_to_json_schema(schema)


def to_ai_message(answer: Answer, **fields: Any) -> AIMessage:
    input_count, output_count = answer.prompt_tokens, len(answer.token_ids)
    usage = {"input_tokens": input_count, "output_tokens": output_count, "total_tokens": input_count + output_count}
    return AIMessage(
        answer.text,
        additional_kwargs={"reasoning_content": answer.reasoning} if answer.reasoning else {},
        response_metadata={"model_name": answer.method, "finish_reason": answer.finish_reason, **answer.get_findings()},
        usage_metadata=usage,
        **fields,
    )


def _to_result(answer: Answer) -> ChatResult:
    return ChatResult(generations=[ChatGeneration(message=to_ai_message(answer))])


def _to_chunk(event: str | Answer) -> ChatGenerationChunk:
    if isinstance(event, str):
        return ChatGenerationChunk(message=AIMessageChunk(content=event))
    metadata = to_ai_message(event).model_dump(include={"response_metadata", "usage_metadata"})
    return ChatGenerationChunk(message=AIMessageChunk(content="", chunk_position="last", **metadata))
