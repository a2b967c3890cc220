"""Pads language model batches to shape buckets, so that each bucket is captured or compiled once."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from counterview.models.attention.masks import build_attention_masks
from counterview.models.cuda_graphs.capture import GraphCapturer
from counterview.models.cuda_graphs.graph_cache import CUDAGraphCache, StaticForwardCall
from counterview.models.kv_cache.packed_cache import PackedKVCache, compute_past_lengths
from counterview.models.kv_cache.static_cache import StaticKVCache
from counterview.models.model_adapter import ModelAdapter, ModelInputs
from counterview.models.runners.forward_batch import ForwardBatch
from counterview.models.transfer import copy_to_device

TOKEN_BUCKETS = (8, 64, 128, 256, 512, 768, 1024, 1536, 2048)
LOGIT_BUCKETS = (8, 64, 256)
SLOT_BUCKETS = (512, 1024, 2048, 4096, 8192, 16384)
COMPILED_TOKEN_BUCKETS, COMPILED_SLOT_BUCKETS = (8, 64), (2048, 8192)  # fewer, as each compilation takes many seconds
MAX_QUERY_KEY_PAIRS = 2**23
MAX_GRAPHS = 32
MAX_STATIC_CACHE_FRACTION = 0.05  # of GPU memory


class BucketedGraphRunner:
    """With `compile`, decode batches are compiled before capture. Without a `capturer`, only those are padded."""

    def __init__(self, adapter: ModelAdapter, capturer: GraphCapturer | None, compile: bool) -> None:
        self._adapter, self._can_capture = adapter, capturer is not None
        self._compiled_forward = torch.compile(_run_static_forward, dynamic=False) if compile else None
        self.static_cache: StaticKVCache | None = None
        self.graph_cache = CUDAGraphCache(adapter, capturer, MAX_GRAPHS, min_uses_before_capture=2)

    def run_batch(self, batch: ForwardBatch) -> Tensor:
        """Return the logits at `batch.logit_indices`."""
        if self.static_cache is None:  # its tensor shapes are known only after a forward pass
            logits = batch.run_eager(self._adapter)
            self.static_cache = self._allocate_static_cache(batch.kv_cache)
            return logits
        static_cache, used_slots, logit_count = self.static_cache, batch.kv_cache.used_slots, len(batch.logit_indices)
        max_decode_tokens = COMPILED_TOKEN_BUCKETS[-1]
        is_decode = batch.token_count <= min(logit_count, max_decode_tokens)
        can_compile = is_decode and used_slots + max_decode_tokens <= COMPILED_SLOT_BUCKETS[-1]
        compiled_forward = self._compiled_forward if can_compile else None
        token_bucket = _select_bucket(batch.token_count, COMPILED_TOKEN_BUCKETS if compiled_forward else TOKEN_BUCKETS)
        slot_bucket = _select_bucket(
            used_slots + token_bucket, COMPILED_SLOT_BUCKETS if compiled_forward else SLOT_BUCKETS
        )
        logit_bucket = token_bucket if token_bucket <= max_decode_tokens else 0
        logit_bucket = _select_bucket(max(logit_count, logit_bucket), LOGIT_BUCKETS)
        has_bucket = 0 < token_bucket * slot_bucket <= MAX_QUERY_KEY_PAIRS and logit_bucket
        fits_static_cache = max(slot_bucket, batch.kv_cache.capacity) <= static_cache.capacity
        if not (has_bucket and fits_static_cache and (compiled_forward or self._can_capture)):
            return batch.run_eager(self._adapter)
        buckets = token_bucket, slot_bucket, logit_bucket

        def build_static_call() -> StaticForwardCall:
            static_cache.bind(batch.kv_cache)
            constants = self._adapter.text_decoder, static_cache, slot_bucket
            compiled_function = partial(compiled_forward, *constants) if compiled_forward else None
            inputs = self._pad_batch(batch, *buckets)
            return StaticForwardCall(partial(_run_static_forward, *constants), inputs, compiled_function)

        def run_eager() -> Tensor:
            if static_cache.bound_cache is batch.kv_cache:  # isolates the cache from a faulty replay
                static_cache.unbind()
            return batch.run_eager(self._adapter)

        shape_key = buckets, batch.ids_or_embeds.ndim, batch.position_ids.shape[:-1], bool(compiled_forward)
        return self.graph_cache.run_forward(shape_key, build_static_call, run_eager)[:logit_count].float()

    def _allocate_static_cache(self, example: PackedKVCache) -> StaticKVCache:
        max_bytes = MAX_STATIC_CACHE_FRACTION * self._adapter.gpu_memory_bytes or math.inf
        buckets = SLOT_BUCKETS if self._can_capture else COMPILED_SLOT_BUCKETS
        capacity = max((bucket for bucket in buckets if bucket * example.bytes_per_slot <= max_bytes), default=0)
        try:
            return StaticKVCache(example, capacity)
        except torch.OutOfMemoryError:
            return StaticKVCache(example, 0)

    def _pad_batch(self, batch: ForwardBatch, token_bucket: int, slot_bucket: int, logit_bucket: int) -> ModelInputs:
        """Padding rows repeat the last token, and write to the unused slots after it."""
        adapter, used_slots = self._adapter, batch.kv_cache.used_slots
        rows = np.minimum(np.arange(token_bucket), batch.token_count - 1)
        slot_padding = (0, slot_bucket - batch.visibility.shape[1])
        visibility = np.pad(batch.visibility[rows], ((0, 0), slot_padding))
        key_positions, query_positions = np.pad(batch.key_positions, slot_padding), batch.token_positions[rows]
        logit_indices = batch.logit_indices + [0] * (logit_bucket - len(batch.logit_indices))
        return adapter.move_inputs_to_device(batch.get_model_inputs(rows)) | {
            "attention_mask": build_attention_masks(adapter, visibility, key_positions, query_positions),
            "logits_to_keep": copy_to_device(logit_indices, adapter.device),
            "write_slots": torch.arange(used_slots, used_slots + token_bucket, device=adapter.device),
            "past_lengths": compute_past_lengths(query_positions, adapter.device),
        }


def _select_bucket(count: int, buckets: Sequence[int]) -> int:
    """Return the smallest bucket that holds `count`, or 0 if there is none."""
    return next((bucket for bucket in buckets if bucket >= count), 0)


def _run_static_forward(
    model: Any, cache: StaticKVCache, slot_count: int, write_slots: Tensor, past_lengths: Tensor, **inputs: Any
) -> Tensor:
    cache.visible_slots, cache.write_slots, cache.past_lengths = slot_count, write_slots, past_lengths
    return model(**inputs, cache=cache, use_cache=True).logits[0]
