"""Decodes the start of the next sentence in the forward passes of a check's probes."""

from typing import Any

from counterview.decoders.decoder import FusionDecoder
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine, gather_results


def probe_with_lookahead[T](
    decoder: FusionDecoder, draft: Draft, probes: ModelCoroutine[T]
) -> ModelCoroutine[tuple[T, Draft]]:
    """Return the result of `probes`, and `draft` with the tokens that were decoded while they ran.

    The draft's unverified text is the same, so a check that retracts nothing can continue from it.
    """
    if draft.finish_reason or not decoder.backend.has_full_logits:  # a server shares no pass between requests
        return (yield from probes), draft
    results: list[T] = []
    latest = draft

    def run_probes() -> ModelCoroutine[None]:
        results.append((yield from probes))

    def should_stop(extended: Draft) -> bool:
        nonlocal latest
        if extended.finish_reason or extended.unverified_end != draft.unverified_end:
            return True
        latest = extended
        return bool(results)

    coroutines: list[ModelCoroutine[Any]] = [run_probes(), decoder.generate_tokens(draft, should_stop)]
    yield from gather_results(coroutines)
    return results[0], latest
