"""Turns completion requests into work items, which run outside the engine's step."""

import threading
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from counterview.core.remote_model import RemoteModel
from counterview.engine.coroutines import ExecutionMode, ModelCoroutine, WorkItem, submit_work
from counterview.engine.deferred_image import materialize_images
from counterview.engine.remote.capabilities import can_force_tokens, detect_dialect, fetch_model_card
from counterview.engine.remote.client import ServerClient
from counterview.engine.remote.dialect import Completion, CompletionRequest, request_completion
from counterview.engine.remote.request_queue import RequestQueue


class RemoteServer:
    """The connection to one served model. Creating it probes the server."""

    def __init__(self, model: RemoteModel, template_options: Mapping[str, Any]) -> None:
        self._client, self._queue = ServerClient(model), RequestQueue(model.max_concurrency)
        self.card = fetch_model_card(self._client)
        self.dialect = detect_dialect(self._client, self.card, template_options)
        self._forcing_lock = threading.Lock()
        self._can_force_tokens: bool | None = None  # probed when it is first needed

    def complete_requests(self, requests: Iterable[CompletionRequest]) -> ModelCoroutine[list[Completion]]:
        requests = list(requests)
        yield from materialize_images(request.prompt for request in requests)
        items = (
            WorkItem(self._send_batch, request, ExecutionMode.THREADED, 0, _get_prefix_key(request))
            for request in requests
        )
        return (yield from submit_work(items))

    def _send_batch(self, requests: list[CompletionRequest]) -> list[Completion | Exception]:
        return self._queue.run_requests([(_get_prefix_key(each), partial(self._send, each)) for each in requests])

    def _send(self, request: CompletionRequest) -> Completion:
        if request.forced_token is not None:
            with self._forcing_lock:
                if self._can_force_tokens is None:
                    self._can_force_tokens = can_force_tokens(self._client, self.dialect)
            if not (self._can_force_tokens and request.forced_token):  # the stop token has no text to tokenize
                return Completion()
        return request_completion(self._client, self.dialect, request)


def _get_prefix_key(request: CompletionRequest) -> str:
    return "".join(image.digest for image in request.prompt.lazy_images) or request.prompt.shared_prefix
