"""Records attention weights of selected query tokens during a forward pass, with any attention implementation."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from counterview.models.kv_cache.packed_cache import Indices
from counterview.models.transformers_compat import get_attention_implementation, override_attention_implementation
from counterview.models.types import HeadIndex

_RECORDING_IMPLEMENTATION = "counterview_recording"


@dataclass(eq=False)
class AttentionRecorder:
    """Selects and receives the attention weights of one extend request."""

    query_offsets: list[int]  # negative indices into the request's tokens
    key_positions: Indices  # token positions in the sequence
    heads: Sequence[HeadIndex] | None  # None selects every head
    layer_weights: dict[int, Tensor] = field(default_factory=dict)  # each (heads, queries, keys)

    def records_layer(self, layer: int) -> bool:
        return self.heads is None or any(layer == selected_layer for selected_layer, _ in self.heads)

    def collect_weights(self) -> tuple[tuple[HeadIndex, ...], Tensor]:
        """Return the selected heads and their weights on the CPU: (heads, queries, keys)."""
        weights_by_head = {
            (layer, head): head_weights
            for layer, weights in self.layer_weights.items()
            for head, head_weights in enumerate(weights.cpu())
        }
        heads = tuple(weights_by_head if self.heads is None else ((layer, head) for layer, head in self.heads))
        return heads, torch.stack([weights_by_head[head] for head in heads])


class RecorderIndices(NamedTuple):
    recorder: AttentionRecorder
    query_indices: list[int]  # in the packed batch
    key_slots: Indices  # in the KV cache


_active_recording: ContextVar[tuple[str, Sequence[RecorderIndices]]] = ContextVar(_RECORDING_IMPLEMENTATION)


@contextmanager
def record_attention(config: Any, targets: Sequence[RecorderIndices]) -> Iterator[None]:
    """Route the attention layers that use `config` through `_attend_and_record`."""
    if not targets:
        yield
        return
    AttentionInterface.register(_RECORDING_IMPLEMENTATION, _attend_and_record)
    reset_token = _active_recording.set((get_attention_implementation(config), targets))
    try:
        with override_attention_implementation(config, _RECORDING_IMPLEMENTATION):
            yield
    finally:
        _active_recording.reset(reset_token)


def _attend_and_record(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **kwargs: Any) -> Any:
    """`query`, `key` and `value` are (1, heads, tokens, head_dim)."""
    implementation, targets = _active_recording.get()
    attend = ALL_ATTENTION_FUNCTIONS.get(implementation) or sys.modules[type(module).__module__].eager_attention_forward
    output, eager_weights = attend(module, query, key, value, mask, **kwargs)
    targets = [target for target in targets if target.recorder.records_layer(module.layer_idx)]
    if indices := [index for target in targets for index in target.query_indices]:
        if eager_weights is None:
            grouped_queries = query[0, :, indices].reshape(key.shape[1], -1, query.shape[-1])  # by key head
            scores = (grouped_queries.float() @ key[0].float().mT).reshape(query.shape[1], len(indices), -1)
            weights = (scores * (kwargs.get("scaling") or query.shape[-1] ** -0.5) + mask[0, :, indices]).softmax(-1)
        else:
            weights = eager_weights[0, :, indices].float()
        for target, rows in zip(targets, weights.split([len(target.query_indices) for target in targets], 1)):
            target.recorder.layer_weights[module.layer_idx] = rows[..., torch.from_numpy(target.key_slots)]
    return output, eager_weights
