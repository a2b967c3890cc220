"""Builds OpenAI chat completion and chunk objects."""

import time
import uuid
from collections.abc import Callable
from typing import Any

from counterview.core.answer import Step
from counterview.entrypoints.server.protocol import ChatCompletionRequest
from counterview.reports import Answer

MIN_LOGPROB = -9999.0  # JSON cannot represent -inf


class ResponseBuilder:
    """Builds the objects of one response, which share an id."""

    def __init__(self, request: ChatCompletionRequest, get_token_bytes: Callable[[int], bytes]) -> None:
        self._request, self._get_token_bytes = request, get_token_bytes
        self._metadata = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}

    def build_completion(self, answer: Answer) -> dict[str, Any]:
        message = {"role": "assistant", "content": answer.text, "refusal": None} | _get_reasoning_fields(answer)
        choice = {"index": 0, "message": message} | self._get_finish_fields(answer)
        completion = {"object": "chat.completion", "choices": [choice], "usage": _build_usage(answer)}
        return self._metadata | completion | {"counterview": self._build_extension(answer)}

    def build_chunk(self, delta: dict[str, str], **finish_fields: Any) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None} | finish_fields
        return self._metadata | {"object": "chat.completion.chunk", "choices": [choice]}

    def build_final_chunks(self, answer: Answer) -> list[dict[str, Any]]:
        finish_chunk = self.build_chunk(_get_reasoning_fields(answer), **self._get_finish_fields(answer))
        chunks = [finish_chunk | {"counterview": self._build_extension(answer)}]
        if self._request.stream_options.include_usage:
            chunks.append(self.build_chunk({}) | {"choices": [], "usage": _build_usage(answer)})
        return chunks

    def _get_finish_fields(self, answer: Answer) -> dict[str, Any]:
        logprobs = {"content": self._build_logprobs(answer), "refusal": None} if self._request.logprobs else None
        return {"logprobs": logprobs, "finish_reason": answer.finish_reason}

    def _build_extension(self, answer: Answer) -> dict[str, Any]:
        report = {"before": answer.before, "report": answer.to_html()} if self._request.report else {}
        return {"selection": answer.selection and answer.selection.model_dump()} | answer.get_findings() | report

    def _build_logprobs(self, answer: Answer) -> list[dict[str, Any]]:
        """Stop tokens are excluded by default. A token that a check forced has logprob 0."""

        def build_entry(token_id: int, token: str, logprob: float) -> dict[str, Any]:
            return {
                "token": token,
                "logprob": max(logprob, MIN_LOGPROB),
                "bytes": list(self._get_token_bytes(token_id)),
            }

        def get_logit_field(step: Step) -> dict[str, float]:
            sampled = [candidate for candidate in step.candidates if candidate.token_id == step.token_id]
            return {"logit": sampled[0].logit} if sampled and self._request.detailed_logprobs else {}

        start_offsets = [0, *(step.end for step in answer.steps)]
        return [
            build_entry(step.token_id, step.token, step.logprob or 0.0)
            | get_logit_field(step)
            | {"top_logprobs": [build_entry(id_, *top) for id_, top in zip(step.top_token_ids, step.top_logprobs)]}
            for start, step in zip(start_offsets, answer.steps)
            if start < len(answer.text) or self._request.detailed_logprobs
        ]


def _get_reasoning_fields(answer: Answer) -> dict[str, str]:
    return {"reasoning_content": answer.reasoning} if answer.reasoning else {}


def _build_usage(answer: Answer) -> dict[str, int]:
    usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": len(answer.token_ids)}
    return usage | {"total_tokens": sum(usage.values())}
