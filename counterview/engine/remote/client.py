"""HTTP requests to the server. The `openai` client retries them; this module classifies and redacts their errors."""

from collections.abc import Callable, Mapping
from typing import Any

import openai

from counterview.core.errors import CounterviewError, UpstreamServiceError, redact_secrets
from counterview.core.remote_model import RemoteModel

INPUT_ERROR_STATUSES = (400, 413, 422)  # the query is at fault, as with a prompt past the context
MAX_ERROR_CHARACTERS = 400
CONNECT_TIMEOUT_SECONDS = 10


class RejectedRequestError(CounterviewError):
    """The server refused one request as invalid. Other queries are unaffected."""


class UnreachableServerError(UpstreamServiceError):
    """Every attempt timed out or lost its connection."""


class ServerClient:
    def __init__(self, model: RemoteModel) -> None:
        self.model, self._secrets = model, model.list_secrets()
        self._client = openai.OpenAI(
            base_url=model.base_url,
            api_key=model.resolve_api_key() or "no-key-needed",  # otherwise the client would send OPENAI_API_KEY
            timeout=openai.Timeout(model.timeout, connect=min(model.timeout, CONNECT_TIMEOUT_SECONDS)),
            max_retries=model.max_retries,
        )

    def list_models(self) -> Any:
        return self._send(lambda: self._client.get("/models", cast_to=object))

    def create_completion(self, body: Mapping[str, Any]) -> Any:
        body = {"model": self.model.name, **body}
        return self._send(lambda: self._client.post("/chat/completions", body=body, cast_to=object))

    def tokenize_text(self, text: str) -> Any:
        """Call `/tokenize`, which is beside `/v1`. llama.cpp reads `content`, and vLLM `prompt`."""
        url = self.model.base_url.rstrip("/").removesuffix("/v1") + "/tokenize"
        body = {"model": self.model.name, "content": text, "prompt": text, "add_special_tokens": False}
        return self._send(lambda: self._client.post(url, body=body, cast_to=object))

    def format_error(self, cause: str) -> str:
        """Return a message that names the server and holds no secret."""
        cause = redact_secrets(cause, *self._secrets)[:MAX_ERROR_CHARACTERS]
        return f"{self.model.name} at {self.model.redacted_url} {cause}"

    def _send(self, request: Callable[[], Any]) -> Any:
        error_type: type[CounterviewError]
        try:
            return request()
        except openai.APIStatusError as error:
            error_type = RejectedRequestError if error.status_code in INPUT_ERROR_STATUSES else UpstreamServiceError
            detail = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
            cause = f"returned status {error.status_code}: {detail}"
        except openai.APITimeoutError:
            error_type, cause = UnreachableServerError, f"timed out (timeout={self.model.timeout:g} s)"
        except openai.APIConnectionError as error:
            error_type, cause = UnreachableServerError, f"is unreachable: {error.__cause__ or error}"
        except (openai.OpenAIError, ValueError) as error:
            error_type, cause = UpstreamServiceError, f"returned an invalid response: {error}"
        # Raised outside the handler, so that no traceback holds the server's message, which may quote the key.
        raise error_type(self.format_error(cause))
