"""`RemoteModel`, the address of a served model."""

import math
import os
from dataclasses import KW_ONLY, dataclass, field
from urllib.parse import unquote, urlsplit

from counterview.core.errors import CounterviewError

API_KEY_VARIABLE = "COUNTERVIEW_MODEL_API_KEY"


@dataclass(frozen=True)
class RemoteModel:
    """A model behind an OpenAI-compatible server that returns log-probabilities. Pass it to `Pipeline`.

    Args:
        name: The model's name on the server.
        base_url: The API's root, such as `http://localhost:8000/v1`.
        api_key: The bearer token. By default it is read from `COUNTERVIEW_MODEL_API_KEY`, never `OPENAI_API_KEY`.
        max_concurrency: The maximum number of requests in flight.
        timeout: Seconds to wait for one response.
        max_retries: Retries of a request after a timeout, a broken connection, status 429 or a server error.
        max_image_pixels: A larger image is downscaled before it is sent.

    Raises:
        CounterviewError: If an argument is invalid.
    """

    name: str
    base_url: str = field(repr=False)  # it may contain a password
    api_key: str | None = field(default=None, repr=False)
    _: KW_ONLY
    max_concurrency: int = 8
    timeout: float = 300.0
    max_retries: int = 3
    max_image_pixels: int = 2_000_000

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise CounterviewError("name must be the model's name on the server")
        if not _is_http_url(self.base_url):
            raise CounterviewError("base_url must be an HTTP URL without a query, such as http://localhost:8000/v1")
        key = self.resolve_api_key()
        if not (isinstance(key, str) and key.isascii() and key.isprintable() and key == key.strip()):
            raise CounterviewError("api_key must be printable ASCII, without leading or trailing whitespace")
        for name, minimum in (("max_concurrency", 1), ("max_retries", 0), ("max_image_pixels", 1)):
            if type(value := getattr(self, name)) is not int or value < minimum:
                raise CounterviewError(f"{name} must be an integer of at least {minimum}, not {value!r}")
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < math.inf:
            raise CounterviewError(f"timeout must be a positive number of seconds, not {self.timeout!r}")

    @property
    def redacted_url(self) -> str:
        """`base_url` without a user name or password."""
        parts = urlsplit(self.base_url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    def resolve_api_key(self) -> str:
        return os.environ.get(API_KEY_VARIABLE, "") if self.api_key is None else self.api_key

    def list_secrets(self) -> list[str]:
        password = urlsplit(self.base_url).password or ""
        return [self.resolve_api_key(), password, unquote(password)]


def reject_url_as_model(model: object) -> None:
    if isinstance(model, str) and model.lower().startswith(("http://", "https://")):
        raise CounterviewError(
            "the model is a URL; pass RemoteModel(name, base_url=URL), or the options --model NAME --model-url URL"
        )


def _is_http_url(url: object) -> bool:
    try:
        parts = urlsplit(url) if isinstance(url, str) and url.isprintable() else urlsplit("")
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and not parts.query
    except ValueError:
        return False
