"""A KV cache at fixed memory addresses, as CUDA graphs require."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from counterview.models.kv_cache.packed_cache import PackedKVCache


class StaticKVCache(DynamicCache):
    """Preallocated memory that backs one `PackedKVCache` at a time."""

    def __init__(self, example: PackedKVCache, capacity: int) -> None:
        super().__init__()
        with torch.inference_mode(False):  # these tensors outlive the caller's mode
            self.kv_tensors = {
                layer: tuple(
                    torch.zeros(1, tensor.shape[1], capacity, tensor.shape[3], dtype=tensor.dtype, device=tensor.device)
                    for tensor in pair
                )
                for layer, pair in example.kv_tensors.items()
            }
        self.capacity = capacity
        # Set before each forward pass, which attends to the first `visible_slots` slots.
        self.visible_slots = capacity
        self.write_slots = self.past_lengths = torch.empty(0)
        self._bound_views: object = None
        self._bound_cache_ref: Callable[[], PackedKVCache | None] = lambda: None

    @property
    def bound_cache(self) -> PackedKVCache | None:
        cache = self._bound_cache_ref()
        return cache if cache is not None and cache.kv_tensors is self._bound_views else None  # growth reallocates it

    def bind(self, cache: PackedKVCache) -> None:
        """Copy `cache` into this memory, and replace its tensors with views of this memory."""
        if self.bound_cache is cache:
            return
        self.unbind()
        used_slots = cache.used_slots
        for layer, pair in self.kv_tensors.items():
            for index, tensor in enumerate(pair):
                if used_slots:
                    tensor[:, :, :used_slots] = cache.kv_tensors[layer][index][:, :, :used_slots]
                tensor[:, :, used_slots:] = 0  # an additive mask cannot hide a stale NaN
        cache.kv_tensors = {
            layer: tuple(tensor[:, :, : cache.capacity] for tensor in pair) for layer, pair in self.kv_tensors.items()
        }
        self._bound_cache_ref, self._bound_views = weakref.ref(cache), cache.kv_tensors

    def unbind(self) -> None:
        """Give the bound cache, if any sequence still references it, its own copy of the tensors."""
        if (cache := self.bound_cache) is not None:
            cache.kv_tensors = {layer: tuple(map(torch.clone, pair)) for layer, pair in cache.kv_tensors.items()}

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        cached_keys, cached_values = self.kv_tensors[layer]
        cached_keys.index_copy_(2, self.write_slots, keys)
        cached_values.index_copy_(2, self.write_slots, values)
        return cached_keys[:, :, : self.visible_slots], cached_values[:, :, : self.visible_slots]

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self.past_lengths
