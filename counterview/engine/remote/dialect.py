"""Builds and sends one completion request, in the form that a server expects."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from counterview.core.errors import CounterviewError, UpstreamServiceError
from counterview.engine.remote.client import ServerClient
from counterview.engine.remote.completions import (
    MIN_LOGPROB,
    TOP_LOGPROB_COUNT,
    ChatCompletion,
    Choice,
    Distribution,
    parse_distributions,
)
from counterview.engine.remote.messages import build_messages
from counterview.models.types import Prompt

FORCING_BIAS = 100
MAX_TOKENS_PER_CHARACTER = 8  # a shorter reply may hold no whole character
REASONING_OPENERS = ("<think>", "[THINK]", "<|channel>")


@dataclass(frozen=True)
class Dialect:
    """How one server, with its model's chat template, differs from the others.

    Attributes:
        extra_fields: Added to every request.
        starts_with_space: Whether a reply's first token has a leading space, as after "Assistant:".
        can_continue: Whether it continues a final assistant message.
        template_adds_space: Whether it inserts that leading space itself when it continues.
    """

    extra_fields: Mapping[str, Any] = field(default_factory=dict)
    starts_with_space: bool = False
    can_continue: bool = False
    template_adds_space: bool = False


@dataclass(frozen=True)
class CompletionRequest:
    """Greedy tokens after `generated_text`, or with `forced_token` that one token's log-probability."""

    prompt: Prompt
    generated_text: str = ""
    max_tokens: int = 1
    forced_token: str | None = None


@dataclass(frozen=True)
class Completion:
    distributions: list[Distribution] = field(default_factory=list)
    prompt_token_count: int = 0
    forced_logprob: float | None = None  # None if the text is not one token, or the server ignored the bias


def request_completion(client: ServerClient, dialect: Dialect, request: CompletionRequest) -> Completion:
    """Return at least one distribution, unless the request forces a token."""
    body = _build_body(client, dialect, request)
    if request.forced_token is not None:
        return Completion(forced_logprob=_request_forced_logprob(client, body, request.forced_token))
    response = _send_body(client, body)
    choice = response.choices[0]
    _validate_choice(client, choice, body)
    if not (distributions := parse_distributions(choice)):
        if request.max_tokens < MAX_TOKENS_PER_CHARACTER:
            return request_completion(client, dialect, replace(request, max_tokens=MAX_TOKENS_PER_CHARACTER))
        raise CounterviewError(client.format_error("returned no token with `logprobs`"))
    if "response_format" in body:  # an alternative may violate the schema
        distributions = [distribution.drop_alternatives() for distribution in distributions]
    return Completion(distributions, response.usage.prompt_tokens if response.usage else 0)


def _build_body(client: ServerClient, dialect: Dialect, request: CompletionRequest) -> dict[str, Any]:
    prompt = request.prompt
    body: dict[str, Any] = {"messages": build_messages(prompt), "max_tokens": request.max_tokens, "temperature": 0}
    body |= {"logprobs": True, "top_logprobs": TOP_LOGPROB_COUNT, **dialect.extra_fields}
    if prompt.template_options:
        body["chat_template_kwargs"] = {
            **dialect.extra_fields.get("chat_template_kwargs", {}),
            **dict(prompt.template_options),
        }
    if not (reply := prompt.assistant_prefix + request.generated_text):
        if prompt.response_schema:  # never with a continuation, where the server would restart its grammar
            schema = {"name": "response", "schema": json.loads(prompt.response_schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body
    if not dialect.can_continue:
        cause = (
            "cannot continue an assistant message (`continue_final_message`), which fusion, sampling and repair need"
        )
        raise CounterviewError(client.format_error(f"{cause}; decode greedily, with `fused` and check_mode='flag'"))
    if dialect.starts_with_space and prompt.assistant_prefix and not reply[0].isspace():
        reply = " " + reply
    final_message = {"role": "assistant", "content": reply.removeprefix(" ") if dialect.template_adds_space else reply}
    messages = [*body["messages"], final_message]
    return body | {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def _send_body(client: ServerClient, body: Mapping[str, Any]) -> ChatCompletion:
    response = client.create_completion(body)
    try:
        return ChatCompletion.model_validate(response)
    except ValidationError as error:
        detail = error.errors()[0]
    location = ".".join(map(str, detail["loc"])) or "the top level"
    raise UpstreamServiceError(client.format_error(f"returned an invalid completion at {location}: {detail['msg']}"))


def _validate_choice(client: ServerClient, choice: Choice, body: Mapping[str, Any]) -> None:
    is_continuation, is_constrained = "continue_final_message" in body, "response_format" in body
    content = (choice.message.content or "").strip()
    if choice.message.reasoning or (content.startswith(REASONING_OPENERS) and not is_continuation):
        raise CounterviewError(client.format_error("reasons before it answers; serve it with thinking turned off"))
    if choice.finish_reason not in ("stop", "length", None):
        raise CounterviewError(client.format_error(f"ended the reply with finish_reason={choice.finish_reason!r}"))
    missing_field = "logprobs" if content and not choice.entries and not is_continuation else None
    if choice.entries and not is_constrained and all(len(entry.top_logprobs or ()) < 2 for entry in choice.entries):
        missing_field = "top_logprobs"
    if missing_field:
        cause = f"returned no `{missing_field}`; Counterview needs the log-probabilities of each token's alternatives"
        raise CounterviewError(client.format_error(cause))


def _request_forced_logprob(client: ServerClient, body: dict[str, Any], token: str) -> float | None:
    response = client.tokenize_text(token)
    token_ids = response.get("tokens") if isinstance(response, dict) else None
    if not isinstance(token_ids, list) or len(token_ids) != 1:
        return None
    body = body | {"max_tokens": 1, "logit_bias": {str(token_ids[0]): FORCING_BIAS}}
    entries = _send_body(client, body).choices[0].entries
    return max(entries[0].logprob, MIN_LOGPROB) if entries and entries[0].text == token else None
