"""Builds the `Step` record of a sampled token, with one small device-to-host copy."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from counterview.core.answer import Step, TokenCandidate
from counterview.core.errors import CounterviewError
from counterview.decoders.fusion import CandidateSet
from counterview.engine.backend import Backend
from counterview.engine.coroutines import ModelCoroutine, copy_to_host

MAX_RECORDED_CANDIDATES = 8


def reject_nan(backend: Backend, *values: float) -> None:
    if any(map(math.isnan, values)):
        dtype = backend.describe().get("dtype")
        advice = "" if dtype == "float32" else ", which may have overflowed; load the model with dtype float32"
        raise CounterviewError(f"the model's logits are NaN in {dtype}{advice}")


def build_step(
    backend: Backend,
    token: Tensor,
    scores: Tensor,
    candidates: CandidateSet,
    columns: Mapping[str, Tensor],
    top_logprob_count: int | None,
) -> ModelCoroutine[Step]:
    """Record a decoding step.

    Args:
        token: The sampled token.
        scores: The fused scores that it was sampled from.
        columns: Per field of `TokenCandidate`, a value for every token. `logit` is required.
        top_logprob_count: How many log-probabilities to record; None records none.
    """
    top_ids = scores.topk(min(max(MAX_RECORDED_CANDIDATES, top_logprob_count or 0), len(scores))).indices
    ids = torch.cat([torch.stack([scores.argmax(), token, columns["logit"].argmax()]), top_ids])
    threshold = scores.new_zeros(()) + (-math.inf if candidates.threshold is None else candidates.threshold.amin())
    per_token = {"id": ids, "rank": (scores if top_logprob_count is None else scores.log_softmax(-1))[ids]}
    per_token |= {name: column[ids] for name, column in columns.items()}
    per_token |= {"model_logprob": per_token["logit"] - columns["logit"].logsumexp(-1)}
    per_token |= {"count": candidates.mask.sum().expand(len(ids)), "threshold": threshold.expand(len(ids))}
    table = yield from copy_to_host(torch.stack(list(per_token.values()), 1))

    best, sampled, unfused, *ranked = (dict(zip(per_token, row)) | {"id": int(row[0])} for row in table)
    reject_nan(backend, *best.values(), *sampled.values(), *unfused.values())
    candidate_count = int(best["count"])
    recorded = [best, *ranked[: min(candidate_count, MAX_RECORDED_CANDIDATES)], sampled]
    recorded += [unfused] if unfused["rank"] > -math.inf else []
    step = Step(
        token_id=sampled["id"],
        token=backend.get_token_text(sampled["id"]),
        candidates=[
            TokenCandidate(token_id=id_, token=backend.get_token_text(id_), **{name: row[name] for name in columns})
            for id_, row in {row["id"]: row for row in recorded}.items()
        ],
        candidate_count=candidate_count,
        threshold=best["threshold"] if math.isfinite(best["threshold"]) else None,
        changed=best["id"] != unfused["id"],
        model_logprob=sampled["model_logprob"],
    )
    if top_logprob_count is not None:
        top = ranked[: min(top_logprob_count, candidate_count)]
        step.logprob, step.top_token_ids = sampled["rank"], [row["id"] for row in top]
        step.top_logprobs = [(backend.get_token_text(row["id"]), row["rank"]) for row in top]
    return step
