"""API key, origin and host checks."""

import hmac
import ipaddress

from fastapi import Request as HttpRequest

from counterview.entrypoints.server.errors import ApiError


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def authorize_request(request: HttpRequest, api_key: str | None) -> None:
    """Without `api_key`, the Host header must be a loopback name, which prevents DNS rebinding."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if origin is not None and origin.partition("://")[2] != host:
        raise ApiError(403, "cross-origin requests are not allowed")
    if api_key is None:
        if not is_loopback(request.url.hostname):
            raise ApiError(403, "without an API key, the Host header must be localhost or a loopback address")
    elif not hmac.compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {api_key}".encode()):
        raise ApiError(401, "the API key is missing or incorrect", "invalid_api_key")
