"""Finds what a server supports, from a few text-only requests."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from counterview.core.errors import CounterviewError, UpstreamServiceError
from counterview.engine.remote.client import RejectedRequestError, ServerClient, UnreachableServerError
from counterview.engine.remote.completions import Distribution
from counterview.engine.remote.dialect import CompletionRequest, Dialect, request_completion
from counterview.models.types import Prompt

PROBE = CompletionRequest(Prompt("Write one sentence about the sea."), max_tokens=2)
MAX_CONTINUATION_DISTANCE = 0.2  # between the distributions of one position, generated and continued
ROUNDING_DISTANCE = 0.005
MAX_FORCED_LOGPROB_ERROR = 0.25
UNKNOWN_CONTEXT_LENGTH = 2**20  # the server enforces the real one

_THINKING_OFF = {"chat_template_kwargs": {"enable_thinking": False}}
_OPTIONAL_FIELDS: tuple[dict[str, Any], ...] = (  # the first set that the server accepts is used
    _THINKING_OFF | {"repetition_penalty": 1.0, "reasoning_effort": "none"},  # Ollama reads only the last
    _THINKING_OFF | {"repetition_penalty": 1.0},
    {},
)


@dataclass(frozen=True)
class ModelCard:
    """The server's entry for the model in `/models`."""

    owner: str = ""
    root: str = ""  # the checkpoint behind an alias
    context_length: int = UNKNOWN_CONTEXT_LENGTH
    metadata: Mapping[str, Any] = field(default_factory=dict)  # llama.cpp's sizes of the weights
    served_names: tuple[str, ...] = ()


def fetch_model_card(client: ServerClient) -> ModelCard:
    """Return an empty card if the server lists no models. llama.cpp serves its only model under any name."""
    try:
        cards = {card["id"]: card for card in client.list_models()["data"]}
        card = cards.get(client.model.name) or (next(iter(cards.values())) if len(cards) == 1 else {})
        metadata = dict(card.get("meta") or {})
        context_length = int(card.get("max_model_len") or metadata.get("n_ctx") or UNKNOWN_CONTEXT_LENGTH)
        owner, root = str(card.get("owned_by") or ""), str(card.get("root") or card.get("id") or "")
        return ModelCard(owner, root, context_length, metadata, tuple(map(str, cards)))
    except UnreachableServerError:
        raise
    except (LookupError, TypeError, ValueError):
        return ModelCard()


def detect_dialect(client: ServerClient, card: ModelCard, template_options: Mapping[str, Any]) -> Dialect:
    """Raises `CounterviewError` if the server returns no log-probabilities, or the model always reasons."""
    own_fields: dict[str, Any] = {"detailed_logprobs": True} if card.owner == "counterview" else {}
    if template_options:
        own_fields["chat_template_kwargs"] = {**_THINKING_OFF["chat_template_kwargs"], **template_options}
    for fields in _OPTIONAL_FIELDS:
        dialect = Dialect(fields | own_fields)
        try:
            distributions = request_completion(client, dialect, PROBE).distributions
            break
        except RejectedRequestError as error:
            if not fields:
                raise CounterviewError(f"{error}. Counterview needs logprobs=true with top_logprobs=20") from None
        except UpstreamServiceError as error:
            raise type(error)(f"{error}{_suggest_fix(client, card)}") from None
    dialect = replace(dialect, starts_with_space=distributions[0].token.startswith(" "))
    return _detect_continuation(client, dialect, *distributions[:2]) if len(distributions) > 1 else dialect


def can_force_tokens(client: ServerClient, dialect: Dialect) -> bool:
    """Whether a token that `logit_bias` forces is reported with its unbiased log-probability."""
    try:
        [first, *_] = request_completion(client, dialect, PROBE).distributions
        for token, expected in [entry for entry in first.logprobs.items() if entry[0]][1:2]:
            forced = request_completion(client, dialect, replace(PROBE, forced_token=token)).forced_logprob
            return forced is not None and abs(forced - expected) < MAX_FORCED_LOGPROB_ERROR
    except UnreachableServerError:
        raise
    except CounterviewError:  # it has no `/tokenize`, or rejects `logit_bias`
        pass
    return False


def _suggest_fix(client: ServerClient, card: ModelCard) -> str:
    if card.served_names and client.model.name not in card.served_names:
        return f". It serves: {', '.join(card.served_names)[:200]}"
    return "" if card.served_names or client.model.redacted_url.endswith("/v1") else ". The URL usually ends in /v1"


def _detect_continuation(client: ServerClient, dialect: Dialect, first: Distribution, second: Distribution) -> Dialect:
    """Continue after the probe's first token, and keep the form of the request that reproduces the second."""
    best_distance, best = MAX_CONTINUATION_DISTANCE, dialect
    for template_adds_space in (False, True) if dialect.starts_with_space else (False,):
        candidate = replace(dialect, can_continue=True, template_adds_space=template_adds_space)
        with suppress(RejectedRequestError):
            completion = request_completion(client, candidate, replace(PROBE, generated_text=first.token, max_tokens=1))
            if (distance := _compute_distance(completion.distributions[0], second)) < best_distance:
                best_distance, best = distance, candidate
        if best_distance < ROUNDING_DISTANCE:
            break
    return best


def _compute_distance(first: Distribution, second: Distribution) -> float:
    """Return the total variation distance, relative to the listed probability."""
    pairs = [
        [math.exp(each.logprobs.get(token, -math.inf)) for each in (first, second)]
        for token in first.logprobs | second.logprobs
    ]
    return sum(abs(p - q) for p, q in pairs) / sum(p + q for p, q in pairs)
