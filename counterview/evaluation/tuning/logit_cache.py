"""Stores each round's first-token logits, and rescores them under any hyperparameters without the model."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from counterview.decoders import Logits, LogitsFusion
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.runs.schemas import LogitsRecord
from counterview.evaluation.scoring.answer_extraction import extract_answer, is_correct

TOP_TOKEN_COUNT = 64


def build_logits_record(
    item: Item, choice: str | None, logits: Logits, decode_token: Callable[[int], str]
) -> LogitsRecord:
    """Keep the most probable tokens, and each token that a large enough contrast weight would rank first."""
    support, contrast_gain = logits.support.amax(0), logits.z - logits.c
    top_ids = logits.support.log_softmax(-1).amax(0).topk(min(TOP_TOKEN_COUNT, len(support))).indices
    pareto_ids = [_find_pareto_front(base, contrast_gain) for base in (logits.z, support)]
    token_ids = torch.cat([top_ids, *pareto_ids]).unique()
    return LogitsRecord(
        id=item.id,
        choice=choice,
        supports=len(logits.support),
        clock=[int(logits.since_image), int(logits.text_tokens)],
        summary=[float(logits.entropy), float(logits.peak)],
        right=[is_correct(item, decode_token(token_id)) for token_id in token_ids.tolist()],
        readable=extract_answer(item, decode_token(int(logits.z.argmax()))) is not None,
        logits=torch.stack([*logits.support, *logits.contrast])[:, token_ids].tolist(),
    )


def _find_pareto_front(first: Tensor, second: Tensor) -> Tensor:
    """Return the indices that no other exceeds in both scores, except the argmax of `first`."""
    order = first.argsort(descending=True, stable=True)
    running_max = second[order].cummax(0).values
    return order[1:][running_max[1:] > running_max[:-1]]


@dataclass(frozen=True)
class LogitsBatch:
    """Records that have the same rounds."""

    item_indices: Tensor
    logits: Logits  # (rounds, items, tokens)
    is_correct: Tensor  # (items, tokens)

    def compute_correctness(self, fusion: LogitsFusion) -> Tensor:
        """Return whether each item's greedy first token under `fusion` is correct."""
        top_indices = fusion.compute_scores(self.logits, fusion.select_candidates(self.logits)[0]).argmax(
            -1, keepdim=True
        )
        return self.is_correct.gather(1, top_indices).squeeze(1)


def batch_records_by_choice(records: Sequence[LogitsRecord]) -> dict[str | None, list[LogitsBatch]]:
    groups = defaultdict(list)
    for index, record in enumerate(records):
        groups[record.choice, record.supports, len(record.logits)].append(index)
    batches = defaultdict(list)
    for (choice, support_count, _), indices in groups.items():
        group = [records[index] for index in indices]
        width = max(len(record.right) for record in group)
        rounds = torch.tensor([[_pad_tokens(row, width) for row in record.logits] for record in group]).transpose(0, 1)
        support, contrast = rounds[:support_count].contiguous(), rounds[support_count:].contiguous()
        since_image, text_tokens = torch.tensor([record.clock for record in group]).T[..., None]
        summary = torch.tensor([record.summary or [math.nan] * 2 for record in group])
        logits = Logits(support, contrast, since_image, text_tokens, summary)
        correctness = torch.tensor([_pad_tokens(record.right, width) for record in group])
        batches[choice].append(LogitsBatch(torch.tensor(indices), logits, correctness))
    return batches


def _pad_tokens(values: list[Any], width: int) -> list[Any]:
    """Repeat the last token, which cannot change the argmax."""
    return values + values[-1:] * (width - len(values))
