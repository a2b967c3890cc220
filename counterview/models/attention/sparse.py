"""Gather-based CPU attention for batches in which each token attends to a small part of the KV cache.

Masked attention scores every key for every query, so its cost is quadratic in the number of sequences. This kernel
first gathers the visible keys of each decode token and of each block of prefill tokens. The gather indices are attached
to the attention mask, so an attention function that ignores them is still correct.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from counterview.models.kv_cache.packed_cache import Indices

GATHER_COST_RATIO = 8  # the cost of gathering a key, relative to scoring a masked key

_MASK_ATTRIBUTE = "counterview_gather_groups"


@dataclass(frozen=True)
class _GatherGroup:
    """A batch of rows with equal query and key counts."""

    query_indices: Tensor  # (rows, queries)
    key_slots: Tensor  # (rows, keys)
    mask: Tensor  # (rows, 1, queries, keys)


def attach_gather_groups(mask: Tensor, visibility: NDArray[np.bool_], query_blocks: Sequence[Indices]) -> None:
    """Attach gather indices to the additive `mask` if gathering is cheaper than masked attention."""
    groups = [(block[None], np.flatnonzero(visibility[block].any(0))[None]) for block in query_blocks]
    decode_indices = np.setdiff1d(np.arange(len(visibility)), np.concatenate([np.empty(0, np.int64), *query_blocks]))
    if len(decode_indices):
        max_key_count = visibility[decode_indices].sum(1).max()
        visible_first = np.argsort(~visibility[decode_indices], axis=1, kind="stable")
        groups.append((decode_indices[:, None], visible_first[:, :max_key_count].copy()))
    if sum((GATHER_COST_RATIO - 1 + queries.shape[1]) * slots.size for queries, slots in groups) <= visibility.size:
        gather_groups = [
            _GatherGroup(queries, slots, mask[0, 0][queries[..., None], slots[:, None]][:, None])
            for queries, slots in (map(torch.from_numpy, group) for group in groups)
        ]
        setattr(mask, _MASK_ATTRIBUTE, gather_groups)


def get_gather_groups(mask: Tensor | None) -> Sequence[_GatherGroup]:
    return getattr(mask, _MASK_ATTRIBUTE, ())


def compute_sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, gather_groups: Sequence[_GatherGroup], scale: float
) -> Tensor:
    """Map (1, heads, tokens, head_dim) inputs to a (1, tokens, heads, head_dim) output."""
    queries_by_key_head = query[0].unflatten(0, (key.shape[1], -1))
    key_head_count, group_size = queries_by_key_head.shape[:2]
    output = query.new_empty(query.shape[2], key_head_count, group_size, value.shape[-1])
    for group in gather_groups:
        slots, query_count = group.key_slots, group.query_indices.shape[1]
        mask = group.mask if query_count == 1 else group.mask.repeat(1, 1, group_size, 1)
        for head in range(key_head_count):  # one head's gathered keys fit in the CPU cache
            keys = key[0, head].index_select(0, slots.flatten()).unflatten(0, slots.shape)[:, None]
            values = value[0, head].index_select(0, slots.flatten()).unflatten(0, slots.shape)[:, None]
            # (rows, 1, group_size * query_count, head_dim)
            queries = queries_by_key_head[head][:, group.query_indices].transpose(0, 1).flatten(1, 2)[:, None]
            head_output = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
            output[group.query_indices, head] = head_output[:, 0].unflatten(1, (-1, query_count)).transpose(1, 2)
    return output.flatten(1, 2)[None]
