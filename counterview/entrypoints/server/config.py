"""The server's settings and limits."""

from dataclasses import dataclass

MAX_BODY_BYTES = 48 * 2**20  # also bounds the total size of the images that one request fetches


@dataclass(frozen=True)
class ServerConfig:
    api_key: str | None = None
    image_hosts: tuple[str, ...] = ()  # HOST, for the scheme's default port, or HOST:PORT
    max_queue: int = 64
    max_tokens: int = 1024
    idle_timeout_seconds: float = 20  # for a client that stops sending or reading
    upload_timeout_seconds: float = 300
    upload_budget_bytes: int = 512 * 2**20  # of all incomplete bodies together
    small_body_bytes: int = 2**20  # a body up to this size is exempt from `upload_budget_bytes`
