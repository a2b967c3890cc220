"""The inputs of one packed forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from counterview.models.attention.masks import build_attention_masks
from counterview.models.kv_cache.packed_cache import Indices, PackedKVCache
from counterview.models.model_adapter import ModelAdapter, ModelInputs


@dataclass(frozen=True)
class ForwardBatch:
    """New tokens of many sequences, concatenated into one row and appended to `kv_cache`."""

    kv_cache: PackedKVCache
    ids_or_embeds: Tensor  # (tokens,) or (tokens, hidden_size)
    position_ids: Indices  # for rotary embeddings: ([axes,] tokens)
    token_positions: Indices  # each token's index in its sequence, for sliding and chunked masks
    visibility: NDArray[np.bool_]  # the slots that each token attends to: (tokens, used slots + tokens)
    logit_indices: list[int]  # the tokens whose logits are returned

    @property
    def token_count(self) -> int:
        return len(self.ids_or_embeds)

    @property
    def key_positions(self) -> Indices:
        return np.concatenate([self.kv_cache.token_positions[: self.kv_cache.used_slots], self.token_positions])

    def get_model_inputs(self, token_indices: slice | Indices = slice(None)) -> ModelInputs:
        return {
            "input_ids" if self.ids_or_embeds.ndim == 1 else "inputs_embeds": self.ids_or_embeds[token_indices][None],
            "position_ids": torch.from_numpy(self.position_ids[..., token_indices]).unsqueeze(-2),
        }

    def run_eager(self, adapter: ModelAdapter, query_blocks: Sequence[Indices] | None = None) -> Tensor:
        """Return the logits at `logit_indices`, without padding or a CUDA graph."""
        self.kv_cache.prepare_forward(self.token_positions, adapter.device)
        mask = build_attention_masks(adapter, self.visibility, self.key_positions, self.token_positions, query_blocks)
        inputs, logit_indices = self.get_model_inputs(), torch.tensor(self.logit_indices)
        return adapter.forward(**inputs, attention_mask=mask, cache=self.kv_cache, logits_to_keep=logit_indices)
