"""Encodes the images of several prefixes as one capturable batch, and defers their prefill to the next packed pass.

This applies only to families with `accepts_image_embeds`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import vision_utils

from counterview.models.cuda_graphs.bucketed_runner import TOKEN_BUCKETS
from counterview.models.cuda_graphs.capture import GraphCapturer
from counterview.models.cuda_graphs.graph_cache import CUDAGraphCache, StaticForwardCall
from counterview.models.kv_cache.packed_cache import Indices, PackedKVCache, PackedSequenceState, PendingPrefill
from counterview.models.kv_cache.prefix_cache import PrefixCache, PrefixKey
from counterview.models.model_adapter import ModelAdapter, ModelInputs, is_per_token_input
from counterview.models.runners.forward_batch import ForwardBatch
from counterview.models.transfer import copy_to_device

MAX_PREFILL_TOKENS = TOKEN_BUCKETS[-1]  # beyond this, kernel launch overhead is minor and the mask is expensive
MAX_ENCODER_GRAPHS = 12


class BatchedPrefill:
    def __init__(self, adapter: ModelAdapter, cache: PrefixCache, capturer: GraphCapturer) -> None:
        self._adapter, self._cache = adapter, cache
        # A single query can use a shape twice.
        self.graph_cache = CUDAGraphCache(adapter, capturer, MAX_ENCODER_GRAPHS, min_uses_before_capture=3)

    def supports_prefix(self, key: PrefixKey) -> bool:
        is_short = len(key.token_ids) <= MAX_PREFILL_TOKENS
        return bool(key.image_digest) and is_short and not self._adapter.requires_eager_execution()

    def create_pending_prefixes(self, batch: Mapping[PrefixKey, ModelInputs]) -> dict[PrefixKey, PackedSequenceState]:
        """Create and cache a prefix for each key, given the model inputs of a prompt that starts with it."""
        features, prefixes = self._get_image_features(batch), {}
        for key, inputs in batch.items():
            length, position_ids = len(key.token_ids), self._adapter.compute_position_ids(inputs)[..., 0, :].numpy()
            pending_prefill = PendingPrefill(key, features[key.image_digest], position_ids[..., :length])
            kv_cache = PackedKVCache(length, is_prefix=True, pending_prefill=pending_prefill)
            prefixes[key] = PackedSequenceState(
                kv_cache, np.arange(length), position_ids[..., length].copy(), prefix_token_ids=np.array(key.token_ids)
            )
            self._cache.put(key, prefixes[key])
        return prefixes

    def prepend_prefixes(self, prefixes: Sequence[PackedSequenceState], batch: ForwardBatch) -> ForwardBatch:
        """Prepend the tokens of pending `prefixes` to `batch`, whose visibility already includes their slots."""
        adapter = self._adapter
        prefills = [prefill for prefix in prefixes if (prefill := prefix.kv_cache.pending_prefill)]
        prefix_ids = np.concatenate([prefix.prefix_token_ids for prefix in prefixes])
        is_image = prefix_ids == adapter.image_token_id
        input_ids = np.append(np.where(is_image, 0, prefix_ids), batch.ids_or_embeds)
        embeds = adapter.model.get_input_embeddings()(copy_to_device(input_ids, adapter.device))
        image_indices = copy_to_device(np.flatnonzero(is_image), adapter.device)
        embeds[image_indices] = torch.cat([prefill.image_features for prefill in prefills]).to(embeds.dtype)
        visibility = np.pad(batch.visibility, ((len(prefix_ids), 0), (0, 0)))
        new_slot_visibility, start = visibility[:, batch.kv_cache.used_slots :], 0
        for length in (len(prefix.slot_mapping) for prefix in prefixes):
            new_slot_visibility[start : start + length, start : start + length] = np.tri(length, dtype=bool)
            start += length
        return ForwardBatch(
            batch.kv_cache,
            embeds,
            position_ids=np.concatenate([*(prefill.position_ids for prefill in prefills), batch.position_ids], -1),
            token_positions=np.concatenate([*(prefix.slot_mapping for prefix in prefixes), batch.token_positions]),
            visibility=visibility,
            logit_indices=[len(prefix_ids) + index for index in batch.logit_indices],
        )

    def complete_prefix(self, prefix: PackedSequenceState, source: PackedKVCache, slots: Indices) -> None:
        """Copy the keys and values of a pending `prefix` from the cache in which it was prefilled."""
        prefill = prefix.kv_cache.pending_prefill
        assert prefill
        prefix.kv_cache.copy_from(source, slots)
        prefix.kv_cache.pending_prefill = None
        self._cache.evict(prefill.key)  # its size has changed
        self._cache.put(prefill.key, prefix)

    def _get_image_features(self, batch: Mapping[PrefixKey, ModelInputs]) -> dict[str, Tensor]:
        """Return (image tokens, hidden_size) features by image digest. Inputs of equal shape are encoded together."""
        features: dict[str, Tensor] = {}
        inputs_by_shape: dict[str, dict[str, ModelInputs]] = defaultdict(dict)
        token_counts = {key.image_digest: key.token_ids.count(self._adapter.image_token_id) for key in batch}
        for key, inputs in batch.items():
            if entry := self._cache.get(("features", key.image_digest)):
                features[key.image_digest] = entry["features"]
            else:
                image_inputs = {name: value for name, value in inputs.items() if not is_per_token_input(name)}
                inputs_by_shape[_format_shapes(image_inputs)][key.image_digest] = image_inputs
        for group in inputs_by_shape.values():
            output = self._encode_batch(list(group.values()))
            for digest, rows in zip(group, output.split([token_counts[digest] for digest in group])):
                features[digest] = rows.clone()
                self._cache.put(("features", digest), {"features": features[digest]})
        return features

    def _encode_batch(self, batch: list[ModelInputs]) -> Tensor:
        adapter, run_encoder = self._adapter, partial(_run_vision_encoder, self._adapter)
        device_batch = [adapter.move_inputs_to_device(item) for item in batch]
        inputs = {name: torch.cat([item[name] for item in device_batch]) for name in batch[0]}
        host_grid = torch.cat([item["image_grid_thw"] for item in batch]) if "image_grid_thw" in inputs else None

        def build_static_call() -> StaticForwardCall:
            if host_grid is None:
                return StaticForwardCall(run_encoder, inputs)
            host_inputs, device_inputs = _precompute_qwen_vision_inputs(host_grid, adapter.config.vision_config)
            device_inputs = {"pixel_values": inputs["pixel_values"]} | adapter.move_inputs_to_device(device_inputs)
            return StaticForwardCall(partial(run_encoder, **host_inputs), device_inputs)

        shape_key = _format_shapes(inputs), None if host_grid is None else str(host_grid.tolist())
        return self.graph_cache.run_forward(shape_key, build_static_call, partial(run_encoder, **inputs))


def _format_shapes(inputs: ModelInputs) -> str:
    return str({name: value.shape for name, value in inputs.items()})


def _run_vision_encoder(adapter: ModelAdapter, **inputs: Any) -> Tensor:
    features_per_image = adapter.model.base_model.get_image_features(**inputs, return_dict=True).pooler_output
    return torch.cat([features.flatten(0, -2) for features in features_per_image]).to(adapter.dtype)


def _precompute_qwen_vision_inputs(grid: Tensor, config: Any) -> tuple[ModelInputs, ModelInputs]:
    """Return the (host, device) tensors that Qwen's encoder would derive from `grid` with a host synchronization."""
    merge_size = config.spatial_merge_size
    host_inputs = {"image_grid_thw": grid, "cu_seqlens": vision_utils.get_vision_cu_seqlens(grid)}
    device_inputs = {"position_ids": vision_utils.get_vision_position_ids(grid, merge_size)}
    if window_size := getattr(config, "window_size", None):
        windows = vision_utils.get_vision_window_index(grid, merge_size, window_size, config.patch_size)
        device_inputs["window_index"], host_inputs["cu_window_seqlens"] = windows
    return host_inputs, device_inputs
