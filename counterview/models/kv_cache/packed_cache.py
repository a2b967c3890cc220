"""An append-only KV cache that many sequences share.

A sequence is a slot mapping: the list of cache slots that it attends to. Slots are never overwritten, so sharing a
prefix or forking a sequence copies nothing.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache

from counterview.models.kv_cache.recurrent_state import RecurrentStates
from counterview.models.transfer import copy_to_device

if TYPE_CHECKING:
    from counterview.models.kv_cache.history_cache import PendingHistoryPrefix

type Indices = NDArray[np.int64]

MIN_SPARE_SLOTS = 256  # added whenever a cache is allocated or grows
_commit_counter = itertools.count()


@dataclass(frozen=True, eq=False)
class PendingPrefill:
    """A prefix whose images are encoded. The first forward pass that extends it also prefills it."""

    key: Hashable
    image_features: Tensor  # (image tokens, hidden_size)
    position_ids: Indices  # ([axes,] tokens)


class PackedKVCache(DynamicCache):
    """A forward pass writes after the used slots and `commit` keeps them, so a failed pass has no effect."""

    def __init__(self, capacity: int, is_prefix: bool = False, pending_prefill: PendingPrefill | None = None) -> None:
        super().__init__()
        self.is_prefix = is_prefix  # owned by the prefix cache, and therefore read-only
        self.pending_prefill = pending_prefill
        self.capacity = capacity
        self.used_slots = 0
        self.kv_tensors: dict[int, tuple[Tensor, ...]] = {}  # per layer, keys and values: (1, heads, capacity, dim)
        self.entry_ids: Indices = np.empty(capacity, np.int64)  # per slot; preserved by copies to another cache
        self.token_positions: Indices = np.empty(capacity, np.int64)  # per slot, the token's index in its sequence

    @property
    def nbytes(self) -> int:
        if self.pending_prefill:
            return self.pending_prefill.image_features.nbytes
        return sum(tensor.nbytes for pair in self.kv_tensors.values() for tensor in pair)

    @property
    def bytes_per_slot(self) -> int:
        return self.nbytes // max(self.capacity, 1)

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        end = self.used_slots + keys.shape[2]
        cached_keys, cached_values = self._get_or_allocate_layer(layer, keys, values)
        cached_keys[:, :, self.used_slots : end] = keys
        cached_values[:, :, self.used_slots : end] = values
        return cached_keys[:, :, :end], cached_values[:, :, :end]

    def prepare_forward(self, token_positions: Indices, device: torch.device) -> None:
        self._query_positions, self._query_device = token_positions, device

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return compute_past_lengths(self._query_positions, self._query_device)

    def reserve_slots(self, count: int, spare_count: int) -> None:
        """Grow if fewer than `count` slots are free. Layers are reallocated one at a time to bound peak memory."""
        if self.used_slots + count <= self.capacity:
            return
        capacity = self.used_slots + count + spare_count
        self.kv_tensors = dict(self.kv_tensors)  # a new dict unbinds this cache from a `StaticKVCache`
        for layer, pair in self.kv_tensors.items():
            grown_pair = _allocate_like(pair, capacity)
            for source, target in zip(pair, grown_pair):
                target[:, :, : self.used_slots] = source[:, :, : self.used_slots]
            self.kv_tensors[layer] = grown_pair
        self.entry_ids = np.resize(self.entry_ids, capacity)
        self.token_positions = np.resize(self.token_positions, capacity)
        self.capacity = capacity

    def commit(self, token_positions: Indices) -> None:
        """Mark the slots that the last forward pass wrote as used."""
        new_slots = slice(self.used_slots, self.used_slots + len(token_positions))
        self.entry_ids[new_slots] = (next(_commit_counter) << 24) + np.arange(len(token_positions))
        self.token_positions[new_slots] = token_positions
        self.used_slots = new_slots.stop

    def copy_from(self, other: "PackedKVCache", slots: Indices) -> None:
        """Append the entries at `slots` of `other`."""
        new_slots, index = slice(self.used_slots, self.used_slots + len(slots)), torch.from_numpy(slots)
        is_contiguous = len(slots) and (np.diff(slots) == 1).all()
        for layer, pair in other.kv_tensors.items():
            for source, target in zip(pair, self._get_or_allocate_layer(layer, *pair)):
                if is_contiguous:
                    target[:, :, new_slots] = source[:, :, slots[0] : slots[-1] + 1]
                else:
                    index = copy_to_device(index, source.device)
                    target[:, :, new_slots] = source.index_select(2, index)
        self.entry_ids[new_slots] = other.entry_ids[slots]
        self.token_positions[new_slots] = other.token_positions[slots]
        self.used_slots = new_slots.stop

    def _get_or_allocate_layer(self, layer: int, *examples: Tensor) -> tuple[Tensor, ...]:
        if layer not in self.kv_tensors:
            self.kv_tensors[layer] = _allocate_like(examples, self.capacity)
        return self.kv_tensors[layer]


def _allocate_like(tensors: Sequence[Tensor], capacity: int) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(1, tensor.shape[1], capacity, tensor.shape[3]) for tensor in tensors)


def compute_past_lengths(token_positions: Indices, device: torch.device) -> Tensor:
    """Return a cache length per token, such that a model's `length + arange(tokens)` equals `token_positions`."""
    return copy_to_device(token_positions - np.arange(len(token_positions)), device)


@dataclass(frozen=True, eq=False)
class PackedSequenceState:
    """One sequence in a `PackedKVCache`."""

    kv_cache: PackedKVCache
    slot_mapping: Indices
    next_position_id: Indices  # a scalar, or one value per rotary axis
    recurrent_states: RecurrentStates = field(default_factory=dict)
    prefix: "PackedSequenceState | None" = None  # the prefix it extends; this reference keeps that available
    logits: Tensor = field(default_factory=lambda: torch.empty(0))
    prefix_token_ids: Indices = field(default_factory=lambda: np.empty(0, np.int64))  # set only on a prefix
    pending_history: "PendingHistoryPrefix | None" = None  # set while the sequence ends inside a chat's history

    @property
    def root(self) -> "PackedSequenceState":
        return self.prefix or self

    @property
    def pending_prefill_length(self) -> int:
        return len(self.slot_mapping) if self.kv_cache.pending_prefill else 0

    @property
    def nbytes(self) -> int:
        tensors = (tensor for state in self.recurrent_states.values() for group in state for tensor in group.values())
        return self.kv_cache.nbytes + sum(tensor.nbytes for tensor in tensors)

    def copy_as_prefix(self, token_ids: Indices) -> "PackedSequenceState":
        """Copy this sequence into a read-only cache of its own."""
        kv_cache = PackedKVCache(len(self.slot_mapping), is_prefix=True)
        kv_cache.copy_from(self.kv_cache, self.slot_mapping)
        slots = np.arange(kv_cache.used_slots)
        return PackedSequenceState(
            kv_cache, slots, self.next_position_id, self.recurrent_states, prefix_token_ids=token_ids
        )


def merge_kv_caches(states: Sequence[PackedSequenceState], free_slots: int) -> tuple[PackedKVCache, list[Indices]]:
    """Return a writable cache that contains all `states` and `free_slots` more, and each state's slot mapping in it.

    The cache that already has most of their entries is reused, unless other sequences occupy over half of it.
    """
    if not states:
        return PackedKVCache(free_slots + MIN_SPARE_SLOTS), []
    slot_masks: dict[int, tuple[PackedKVCache, NDArray[np.bool_]]] = {}
    for state in states:
        if id(state.kv_cache) not in slot_masks:
            slot_masks[id(state.kv_cache)] = state.kv_cache, np.zeros(state.kv_cache.used_slots, bool)
        slot_masks[id(state.kv_cache)][1][state.slot_mapping] = True
    sources = [(source, np.flatnonzero(mask)) for source, mask in slot_masks.values()]
    has_one_source = len(sources) == 1
    required_ids = np.concatenate([source.entry_ids[slots] for source, slots in sources])
    required_ids = required_ids if has_one_source else np.unique(required_ids)

    def count_reusable_slots(source: PackedKVCache) -> int:
        if source.is_prefix:
            return 0
        entry_ids = source.entry_ids[: source.used_slots]
        count = len(required_ids) if has_one_source else int(np.isin(entry_ids, required_ids).sum())
        return count if 2 * count >= source.used_slots else 0

    reused_count, target = max(((count_reusable_slots(source), source) for source, _ in sources), key=itemgetter(0))
    target = target if reused_count else PackedKVCache(0)
    spare_count = max(MIN_SPARE_SLOTS, 16 * min(free_slots, len(states)))
    target.reserve_slots(len(required_ids) - reused_count + free_slots, spare_count)
    if reused_count and has_one_source:
        return target, [state.slot_mapping for state in states]
    for source, slots in sources:
        if source is not target:
            missing_slots = slots[~np.isin(source.entry_ids[slots], target.entry_ids[: target.used_slots])]
            if len(missing_slots):
                target.copy_from(source, missing_slots)
    order = np.argsort(target.entry_ids[: target.used_slots])
    sorted_ids = target.entry_ids[order]

    def remap_slots(state: PackedSequenceState) -> Indices:
        return order[np.searchsorted(sorted_ids, state.kv_cache.entry_ids[state.slot_mapping])]

    return target, [state.slot_mapping if state.kv_cache is target else remap_slots(state) for state in states]
