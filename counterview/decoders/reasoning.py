"""Generates a thinking model's reasoning, once, on the unmodified input. Every round continues from it."""

from dataclasses import replace

from counterview.core.query import Query
from counterview.decoders.decoder import FusionDecoder
from counterview.decoders.draft import Draft
from counterview.engine.backend import Backend
from counterview.engine.coroutines import ModelCoroutine
from counterview.models.types import Prompt


def generate_reasoning(backend: Backend, prompt: Prompt, query: Query) -> ModelCoroutine[str | None]:
    """Return None if the model does not reason.

    Reasoning is truncated at its limit, so that an answer still follows.
    """
    prompt = replace(prompt, reasoning=None)
    if not (terminator := backend.get_reasoning_terminator(prompt)):
        return None
    max_tokens = min(query.max_reasoning_tokens, backend.context_length // 4)
    sampling = query.model_copy(update={"max_new_tokens": max_tokens, "stop": (terminator,)})

    def is_terminated(draft: Draft) -> bool:
        return draft.steps[-1].token == terminator  # a special token adds no text for the stop string to match

    draft = yield from FusionDecoder.for_prompt(backend, prompt, sampling).generate_tokens(Draft(), is_terminated)
    return draft.text.strip()
