"""A client for another LLM, the oracle or a judge, with retries and API key redaction."""

import os
import re
from collections.abc import Callable
from typing import Any

from pydantic import SecretStr
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from counterview.core.errors import CounterviewError, UpstreamServiceError, redact_secrets

TIMEOUT_SECONDS = 60.0
MAX_RETRIES = 3  # after a timeout, a rate limit or a server error
MAX_PARSE_ATTEMPTS = 3


class ResponseParseError(CounterviewError):
    """The LLM replied, but never in the requested format."""


class LLMClient:
    """`model` is a LangChain chat model, or `provider:model` with that provider's options, such as `base_url`."""

    def __init__(self, model: Any, **options: Any) -> None:
        is_name = isinstance(model, str)
        self.name = model if is_name else str(getattr(model, "model_name", None) or type(model).__name__)
        self._api_key = str(options.get("api_key") or "")
        self._model: Any = None
        if options and not is_name:
            raise CounterviewError(f"set {', '.join(options)} on the chat model itself")
        self._model = self._model_without_temperature = self._create_model(model, options) if is_name else model
        if is_name and "temperature" not in options and _accepts_temperature(self._model):
            self._model = self._create_model(model, options | {"temperature": 0})
        # OpenAI's client and most others retry by themselves, and honor Retry-After.
        self._retry_count = 0 if hasattr(self._model, "max_retries") else MAX_RETRIES

    def request_parsed[T](self, prompt: str, parse: Callable[[str], T | None], format_reminder: str) -> T:
        """Return `parse(reply)`. While that is None, send `format_reminder` and parse the next reply."""
        messages = [("user", prompt)]
        for _ in range(MAX_PARSE_ATTEMPTS):
            reply = self._invoke_with_retries(messages)
            if (value := parse(reply)) is not None:
                return value
            messages += [("assistant", reply or "(no reply)"), ("user", format_reminder)]
        raise ResponseParseError(
            f"{self.name} gave no readable reply in {MAX_PARSE_ATTEMPTS} attempts; the last was {reply[:120]!r}"
        )

    def _create_model(self, name: str, options: dict[str, Any]) -> Any:
        from langchain.chat_models import init_chat_model

        defaults: dict[str, Any] = {"timeout": TIMEOUT_SECONDS, "max_retries": MAX_RETRIES}
        base_url = options.get("base_url") or os.environ.get("OPENAI_API_BASE") or os.environ.get("OPENAI_BASE_URL")
        if name.startswith("openai:") and base_url:
            defaults["api_key"] = os.environ.get("OPENAI_API_KEY") or "no-key-needed"  # the client requires a value
        try:
            return init_chat_model(name, **(defaults | options))
        except Exception as error:
            cause = self._redact(str(error))
        raise CounterviewError(f"can't use {name} (write it as provider:model): {cause[:400]}")

    def _invoke_with_retries(self, messages: list[tuple[str, str]]) -> str:
        retrying = Retrying(
            retry=retry_if_exception(_is_transient),
            stop=stop_after_attempt(self._retry_count + 1),
            wait=wait_exponential(0.5),
            reraise=True,
        )
        try:
            reply = retrying(self._invoke, messages)
            return self._redact(reply if isinstance(reply, str) else str(reply.text))
        except Exception as error:
            cause = self._redact(f"{type(error).__name__}: {error}")
        # Raised outside the handler, so that no traceback holds the provider's message, which may quote the key.
        raise UpstreamServiceError(f"{self.name} failed: {cause[:400]}")

    def _invoke(self, messages: list[tuple[str, str]]) -> Any:
        """A model without a LangChain profile may reject `temperature`. It is then omitted from all later requests."""
        model = self._model
        try:
            return model.invoke(messages)
        except Exception as error:
            rejects_temperature = _get_status_code(error) == 400 and "temperature" in str(error).lower()
            if model is self._model_without_temperature or not rejects_temperature:
                raise
        self._model = self._model_without_temperature
        return self._model.invoke(messages)

    def _redact(self, text: str) -> str:
        fields = getattr(getattr(self._model, "bound", self._model), "__dict__", {}).values()
        secrets = [field.get_secret_value() for field in fields if isinstance(field, SecretStr)]
        return redact_secrets(text, self._api_key, *secrets)


def _accepts_temperature(model: Any) -> bool:
    """By LangChain's profile. A model that reasons by default accepts a temperature only with reasoning off."""
    profile = getattr(model, "profile", None) or {}
    return bool(profile.get("temperature", True)) and profile.get("reasoning_effort_default", "none") == "none"


def _get_status_code(error: BaseException) -> int:
    return getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None) or 0


def _is_transient(error: BaseException) -> bool:
    status_code = _get_status_code(error)
    has_transient_type = re.search("Timeout|Connect|RateLimit", type(error).__name__)
    is_retryable = has_transient_type or getattr(error, "is_retryable", False)
    return bool(is_retryable or status_code in (408, 429) or status_code >= 500)
