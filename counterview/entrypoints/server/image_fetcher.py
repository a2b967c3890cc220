"""Fetches image URLs from allowlisted hosts."""

from collections.abc import Sequence
from urllib.parse import urlsplit

import anyio
import httpx

from counterview.core.errors import CounterviewError
from counterview.entrypoints.server.config import MAX_BODY_BYTES
from counterview.entrypoints.server.errors import ApiError

FETCH_TIMEOUT_SECONDS = 20


async def fetch_images(urls: Sequence[str], allowed_hosts: Sequence[str]) -> tuple[str | bytes, ...]:
    """Only data URLs remain strings, so the image reader never opens a client-supplied path."""
    images: list[str | bytes] = []
    for url in urls:
        remaining_bytes = MAX_BODY_BYTES - sum(map(len, images))
        images.append(url if url.startswith("data:") else await _fetch_image(url, allowed_hosts, remaining_bytes))
    return tuple(images)


async def _fetch_image(url: str, allowed_hosts: Sequence[str], max_bytes: int) -> bytes:
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or parts.netloc.lower() not in map(str.lower, allowed_hosts):
            raise CounterviewError("send images as data URLs; this server fetches only from its --image-host list")
        data = bytearray()
        with anyio.fail_after(FETCH_TIMEOUT_SECONDS):
            # A redirect is an error, because its target may not be allowlisted.
            async with httpx.AsyncClient(follow_redirects=False) as client, client.stream("GET", url) as response:
                async for chunk in response.raise_for_status().aiter_bytes():
                    data += chunk
                    if len(data) > max_bytes:
                        raise ApiError(413, f"the images exceed {MAX_BODY_BYTES >> 20} MiB")
        return bytes(data)
    except CounterviewError:
        raise
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError) as error:
        raise CounterviewError(f"cannot fetch {url:.200}: {type(error).__name__}") from None
