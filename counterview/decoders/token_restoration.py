"""Restores a checkpointed draft's token ids on a backend that assigns ids as it meets the tokens."""

from counterview.decoders.draft import Draft
from counterview.engine.backend import Backend


def restore_token_ids(backend: Backend, draft: Draft) -> Draft:
    """Encode again each step whose id has another text in this process."""
    steps = []
    for step in draft.steps:
        if backend.get_token_text(step.token_id) == step.token:
            steps.append(step)
        else:
            token_ids = backend.encode_continuation("", step.token)
            steps += [step.model_copy(update={"token_id": i, "token": backend.get_token_text(i)}) for i in token_ids]
    return draft.copy_with(steps=tuple(steps), original=draft.original and restore_token_ids(backend, draft.original))
