"""The handler of `/v1/chat/completions`."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, cast

import anyio
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from counterview.core.method import Method
from counterview.core.response_schema import IncompleteAnswerError
from counterview.entrypoints.server.admission_control import AdmissionController
from counterview.entrypoints.server.config import ServerConfig
from counterview.entrypoints.server.errors import CLIENT_CLOSED_REQUEST, to_api_error
from counterview.entrypoints.server.image_fetcher import fetch_images
from counterview.entrypoints.server.metrics import ServerMetrics
from counterview.entrypoints.server.protocol import ChatCompletionRequest, get_served_method
from counterview.entrypoints.server.response_builder import ResponseBuilder
from counterview.pipeline import Pipeline
from counterview.reports import Answer

AnswerEvents = AsyncGenerator[str | Answer, None]  # text deltas, then the answer


@dataclass
class _RequestStats:
    start_time: float = field(default_factory=time.monotonic)
    method_name: str = ""
    status_code: int = CLIENT_CLOSED_REQUEST  # until the request completes or fails


@dataclass
class ChatCompletionHandler:
    """A raw ASGI app, so that a request counts as in flight until its last byte is sent."""

    pipeline: Pipeline
    methods: Mapping[str, Method]
    config: ServerConfig
    admission: AdmissionController
    metrics: ServerMetrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_timeout(message: Message) -> None:
            with anyio.fail_after(self.config.idle_timeout_seconds):
                await send(message)

        http_request, stats = HttpRequest(scope, receive), _RequestStats()
        async with AsyncExitStack() as stack:
            stack.callback(lambda: self.metrics.requests.labels(stats.method_name, stats.status_code).inc())
            try:
                body = await stack.enter_async_context(self.admission.admit_request(http_request))
                request = await asyncio.to_thread(ChatCompletionRequest.parse_body, body)
                events = await stack.enter_async_context(aclosing(self._generate_events(request, stats)))
                builder = ResponseBuilder(request, self.pipeline.backend.get_token_bytes)
                response = await _create_response(http_request, request.stream, builder, events, stats)
            except Exception as error:
                response = to_api_error(error).to_response()
                stats.status_code = response.status_code
            with suppress(TimeoutError, ClientDisconnect):  # the client stopped reading
                await response(scope, receive, send_with_timeout)

    async def _generate_events(self, request: ChatCompletionRequest, stats: _RequestStats) -> AnswerEvents:
        method = get_served_method(request.model, self.methods)
        stats.method_name, is_first_event = method.name, True
        query = await asyncio.to_thread(request.to_query, method, self.config.max_tokens)
        kwargs: Any = query.to_kwargs() | {"image": await fetch_images(query.image, self.config.image_hosts)}
        async with aclosing(_recover_incomplete_answer(self.pipeline.astream(**kwargs))) as events:
            async for event in events:
                elapsed_seconds = time.monotonic() - stats.start_time
                if is_first_event:
                    self.metrics.first_text_latency.labels(method.name).observe(elapsed_seconds)
                    is_first_event = False
                if isinstance(event, Answer):
                    self.metrics.record_answer(event, elapsed_seconds)
                    stats.status_code = 200
                yield event


async def _recover_incomplete_answer(events: AnswerEvents) -> AnswerEvents:
    """OpenAI's API returns truncated JSON with the finish reason "length", on which its clients raise."""
    async with aclosing(events):
        try:
            async for event in events:
                yield event
        except IncompleteAnswerError as error:
            yield cast(Answer, error.answer)


async def _create_response(
    http_request: HttpRequest, stream: bool, builder: ResponseBuilder, events: AnswerEvents, stats: _RequestStats
) -> Response:
    """A stream starts only after its first event, so an early error is still reported by its status code."""

    async def wait_for_first_output() -> str | Answer:
        async for event in events:
            if stream or isinstance(event, Answer):
                break
        return event

    output_task = asyncio.ensure_future(wait_for_first_output())
    disconnect_task = asyncio.ensure_future(http_request.receive())
    try:
        await asyncio.wait([output_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
    finally:
        output_task.cancel()
        disconnect_task.cancel()
        await asyncio.wait([output_task, disconnect_task])
    if output_task.cancelled():
        raise ClientDisconnect
    event = output_task.result()
    if isinstance(event, Answer) and not stream:
        return JSONResponse(await asyncio.to_thread(builder.build_completion, event))
    return StreamingResponse(_stream_chunks(builder, event, events, stats), media_type="text/event-stream")


async def _stream_chunks(
    builder: ResponseBuilder, event: str | Answer, events: AnswerEvents, stats: _RequestStats
) -> AsyncIterator[str]:
    yield _format_sse(builder.build_chunk({"role": "assistant", "content": ""}))
    try:
        while isinstance(event, str):
            yield _format_sse(builder.build_chunk({"content": event}))
            event = await anext(events)
        final_chunks = await asyncio.to_thread(builder.build_final_chunks, event)
    except Exception as error:
        api_error = to_api_error(error)
        final_chunks, stats.status_code = [api_error.body], api_error.status_code
    yield "".join(map(_format_sse, final_chunks)) + "data: [DONE]\n\n"


def _format_sse(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
