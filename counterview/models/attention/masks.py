"""Additive attention masks of a packed forward pass."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from counterview.models.attention.sparse import attach_gather_groups
from counterview.models.kv_cache.packed_cache import Indices
from counterview.models.kv_cache.recurrent_state import STATEFUL_LAYER_TYPES
from counterview.models.model_adapter import ModelAdapter
from counterview.models.transfer import copy_to_device

SUPPORTED_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", *STATEFUL_LAYER_TYPES)


def build_attention_masks(
    adapter: ModelAdapter,
    visibility: NDArray[np.bool_],
    key_positions: Indices,
    query_positions: Indices,
    query_blocks: Sequence[Indices] | None = None,
) -> Tensor | dict[str, Tensor | None] | None:
    """Return one mask, or a mask per layer type. `query_blocks` enables sparse attention."""
    config, dtype, query_positions = adapter.text_config, adapter.dtype, query_positions[:, None]

    def build_mask(layer_type: str) -> Tensor | None:
        if layer_type in STATEFUL_LAYER_TYPES:
            return None
        is_visible = visibility
        if layer_type == "sliding_attention":
            is_visible = visibility & (key_positions > query_positions - config.sliding_window)
        if layer_type == "chunked_attention":
            chunk_size = config.attention_chunk_size
            is_visible = visibility & (key_positions // chunk_size == query_positions // chunk_size)
        is_masked = copy_to_device(~is_visible, adapter.device)
        mask = torch.zeros_like(is_masked, dtype=dtype).masked_fill_(is_masked, torch.finfo(dtype).min)[None, None]
        if query_blocks is not None:
            attach_gather_groups(mask, is_visible, query_blocks)
        return mask

    layer_types = set(getattr(config, "layer_types", None) or ())
    if not layer_types:
        return build_mask("sliding_attention" if getattr(config, "sliding_window", None) else "full_attention")
    masks = {layer_type: build_mask(layer_type) for layer_type in layer_types}
    return masks["full_attention"] if layer_types == {"full_attention"} else masks
