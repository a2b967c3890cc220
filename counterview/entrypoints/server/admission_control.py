"""Concurrency and upload limits."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from fastapi import Request as HttpRequest

from counterview.entrypoints.server.auth import authorize_request
from counterview.entrypoints.server.config import MAX_BODY_BYTES, ServerConfig
from counterview.entrypoints.server.errors import ApiError


class AdmissionController:
    """A request counts as in flight only once its body has arrived, so a slow upload blocks no other request."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._buffered_bytes = 0  # of all incomplete bodies
        self.in_flight_count = 0

    @asynccontextmanager
    async def admit_request(self, request: HttpRequest) -> AsyncIterator[bytes]:
        """Yield the body, and count the request as in flight until the context exits."""
        authorize_request(request, self._config.api_key)
        self._check_capacity()
        body = await self._read_body(request)
        self._check_capacity()
        self.in_flight_count += 1
        try:
            yield body
        finally:
            self.in_flight_count -= 1

    def _check_capacity(self) -> None:
        if self.in_flight_count >= self._config.max_queue:
            raise ApiError(429, f"{self.in_flight_count} requests are in flight; retry later", "rate_limit_exceeded")

    async def _read_body(self, request: HttpRequest) -> bytes:
        config, body, chunks = self._config, bytearray(), request.stream()
        content_length = int(request.headers.get("content-length", 0))
        try:
            with anyio.fail_after(config.upload_timeout_seconds):
                while max(content_length, len(body)) <= MAX_BODY_BYTES:
                    if len(body) > config.small_body_bytes and self._buffered_bytes > config.upload_budget_bytes:
                        raise ApiError(
                            429, "too many large uploads are in progress; retry later", "rate_limit_exceeded"
                        )
                    with anyio.fail_after(config.idle_timeout_seconds):
                        if (chunk := await anext(chunks, None)) is None:
                            return bytes(body)
                    body += chunk
                    self._buffered_bytes += len(chunk)
        except TimeoutError:
            raise ApiError(408, "timed out while reading the request body") from None
        finally:
            self._buffered_bytes -= len(body)
        raise ApiError(413, f"the request body exceeds {MAX_BODY_BYTES >> 20} MiB")
