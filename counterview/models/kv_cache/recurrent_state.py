"""Per-sequence state of the non-attention layers of hybrid models, in a packed forward pass.

An attention mask cannot separate sequences in these layers. A recurrent or convolutional layer therefore runs with one
batch row per sequence, from a copy of each sequence's state, and an indexed attention layer runs one sequence at a
time. All other layers process the packed batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.cache_utils import DynamicCompressedLayer, DynamicLayer, LinearAttentionLayer
from transformers.masking_utils import create_compression_mask

INDEXED_ATTENTION = "indexed_attention"
STATEFUL_LAYER_TYPES = ("linear_attention", "conv", INDEXED_ATTENTION)

type LayerState = tuple[dict[Any, Tensor], ...]  # of one sequence in one layer
type RecurrentStates = Mapping[int, LayerState]  # by layer index; empty before a sequence's first token


class BatchedRecurrentCache(LinearAttentionLayer):
    """A recurrent layer's cache with one row per sequence. A state is (conv_states, recurrent_states)."""

    def __init__(self, config: Any, states: Sequence[LayerState] = ()) -> None:
        super().__init__(number_of_states=getattr(config, "number_of_conv_states", 1))
        if not states:
            return
        conv_states, recurrent_states = zip(*states)
        for index in conv_states[0]:
            self.update_conv_state(torch.cat([row[index] for row in conv_states]), index)
        for index in recurrent_states[0]:
            self.recurrent_states[index] = torch.cat([row[index] for row in recurrent_states])

    def update_recurrent_state(self, recurrent_states: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states

    def extract_state(self, row: int) -> LayerState:
        """Return a copy, so that a retained sequence does not keep its whole batch in memory."""
        return tuple(
            {index: tensor[row : row + 1].clone() for index, tensor in tensors.items() if tensor is not None}
            for tensors in (self.conv_states, self.recurrent_states)
        )


class IndexedAttentionCache(DynamicCompressedLayer):
    """An indexed attention layer's cache for one sequence."""

    def __init__(self, state: LayerState | None = None) -> None:
        super().__init__()
        if state:
            kv_tensors, compressed_states, compression_tails = state
            self.lazy_initialization(kv_tensors["keys"], kv_tensors["values"])
            self.keys, self.values = kv_tensors["keys"], kv_tensors["values"]
            # The layer updates its compressed states in place.
            self.compressed_states = {name: tensor.clone() for name, tensor in compressed_states.items()}
            self.compression_tails = dict(compression_tails)

    def extract_state(self, row: int) -> LayerState:
        return {"keys": self.keys, "values": self.values}, self.compressed_states, self.compression_tails


@dataclass(frozen=True)
class _SequenceStateUpdate:
    token_indices: list[int]  # in the packed batch
    initial_states: RecurrentStates
    final_states: dict[int, LayerState]


class RecurrentStateManager:
    def __init__(self, model: Any, config: Any) -> None:
        self._config = config
        self._layer_types = list(getattr(config, "layer_types", None) or ())
        self.layer_indices = [index for index, name in enumerate(self._layer_types) if name in STATEFUL_LAYER_TYPES]
        self.has_indexed_attention = INDEXED_ATTENTION in self._layer_types
        self._mixers = [
            module
            for module in (model.get_decoder().modules() if self.layer_indices else ())
            if getattr(module, "layer_idx", None) in self.layer_indices
            and any(isinstance(child, nn.Conv1d) or name == "indexer" for name, child in module.named_children())
        ]

    def create_cache_layers(self) -> list[Any]:
        """Return an empty cache for each layer of a hybrid model, for an unpacked forward pass."""

        def create_layer(layer_type: str) -> Any:
            if layer_type == INDEXED_ATTENTION:
                return IndexedAttentionCache()
            return BatchedRecurrentCache(self._config) if layer_type in STATEFUL_LAYER_TYPES else DynamicLayer()

        return [create_layer(layer_type) for layer_type in self._layer_types] if self.layer_indices else []

    @contextmanager
    def isolate_sequences(
        self, sequences: Sequence[tuple[RecurrentStates, list[int]]]
    ) -> Iterator[list[dict[int, LayerState]]]:
        """Wrap the stateful layers for one forward pass, given each sequence's initial states and token indices.

        Yields one dict per sequence, which the forward pass fills with its final states.
        """
        updates = [_SequenceStateUpdate(token_indices, states, {}) for states, token_indices in sequences]
        saved_forwards = [vars(mixer).get("forward") for mixer in self._mixers]  # set by a device map's hooks
        try:
            for mixer in self._mixers:
                is_indexed = self._layer_types[mixer.layer_idx] == INDEXED_ATTENTION
                run_layer = self._run_indexed_layer if is_indexed else self._run_recurrent_layer
                mixer.forward = partial(run_layer, mixer.forward, mixer.layer_idx, updates)
            yield [update.final_states for update in updates]
        finally:
            for mixer, forward in zip(self._mixers, saved_forwards):
                vars(mixer).pop("forward", None)
                if forward:
                    mixer.forward = forward

    def _run_recurrent_layer(
        self,
        forward: Callable[..., Tensor],
        layer: int,
        updates: Sequence[_SequenceStateUpdate],
        hidden_states: Tensor,
        **_: Any,
    ) -> Tensor:
        output, batches = torch.empty_like(hidden_states), defaultdict(list)
        for update in updates:
            batches[len(update.token_indices), bool(update.initial_states)].append(update)
        for batch in batches.values():
            initial_states = [update.initial_states[layer] for update in batch if update.initial_states]
            layer_cache = BatchedRecurrentCache(self._config, initial_states)
            indices = torch.tensor([update.token_indices for update in batch], device=output.device)
            batch_output = forward(hidden_states[0, indices], cache=Cache(layers=[layer_cache] * (layer + 1)))
            output[0, indices] = batch_output.to(output.device)
            for row, update in enumerate(batch):
                update.final_states[layer] = layer_cache.extract_state(row)
        return output

    def _run_indexed_layer(
        self,
        forward: Callable[..., Any],
        layer: int,
        updates: Sequence[_SequenceStateUpdate],
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, ...],
        **_: Any,
    ) -> tuple[Tensor, None]:
        output = torch.empty_like(hidden_states)
        for update in updates:
            indices, layer_cache = update.token_indices, IndexedAttentionCache(update.initial_states.get(layer))
            cache, inputs = Cache(layers=[layer_cache] * (layer + 1)), hidden_states[:, indices]
            cos_sin = tuple(embedding[:, indices] for embedding in position_embeddings)
            mask = create_compression_mask(self._config, inputs, None, cache, layer)
            output[:, indices] = forward(inputs, cos_sin, attention_mask=mask, cache=cache)[0].to(output.device)
            update.final_states[layer] = layer_cache.extract_state(0)
        return output, None
