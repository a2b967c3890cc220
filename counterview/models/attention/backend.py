"""The attention function of a model that Counterview loaded: SDPA, with faster kernels for specific cases."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from counterview.models.attention import sparse

ATTENTION_IMPLEMENTATION = "counterview"
MAX_UNFUSED_QUERY_TOKENS = {"cuda": 64}  # by device type; on so few queries the fused kernel leaves most of a GPU idle


def has_cpu_feature(*features: str) -> bool:
    """Return whether the CPU has any of `features`."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)


def compute_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Map (batch, heads, tokens, head_dim) inputs to a (batch, tokens, heads, head_dim) output."""
    token_count, group_size = query.shape[2], query.shape[1] // key.shape[1]
    scale = kwargs.get("scaling") or query.shape[3] ** -0.5
    if kwargs.get("position_bias") is None and kwargs.get("softcap") is None:
        if gather_groups := sparse.get_gather_groups(attention_mask):
            return sparse.compute_sparse_attention(query, key, value, gather_groups, scale), None
        if attention_mask is not None and group_size > 1 and attention_mask.shape[1] == 1:
            is_small = token_count <= MAX_UNFUSED_QUERY_TOKENS.get(query.device.type, 0)
            kernel = _attend_unfused if is_small and attention_mask.is_floating_point() else _attend_grouped
            return kernel(query, key, value, attention_mask, scale).transpose(1, 2).contiguous(), None
        is_encoder = attention_mask is None and group_size == 1 and getattr(module, "is_causal", True) is False
        is_cpu_bfloat16 = query.is_cpu and query.dtype == torch.bfloat16
        if is_encoder and is_cpu_bfloat16 and 256 <= token_count <= 1500 and not has_cpu_feature("amx_bf16"):
            return _attend_per_head(query, key, value, scale), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)


def _attend_grouped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Masked grouped-query attention that stacks each group's queries, whereas transformers repeats the keys."""
    mask = mask.repeat(1, 1, query.shape[1] // key.shape[1], 1)
    output = scaled_dot_product_attention(_group_by_key_head(query, key), key, value, mask, scale=scale)
    return output.reshape(*query.shape[:3], -1)


def _attend_unfused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """`_attend_grouped` with explicit matrix products, which a GPU also parallelizes over the keys."""
    scores = (_group_by_key_head(query, key).float() @ key.float().mT).view(*query.shape[:3], -1)
    weights = torch.add(mask, scores, alpha=scale).softmax(-1).to(value.dtype)
    return (_group_by_key_head(weights, key) @ value).view(*query.shape[:3], -1)


def _group_by_key_head(tensor: Tensor, key: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), key.shape[1], -1, tensor.shape[-1])


def _attend_per_head(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Without AMX, the fused kernel runs bfloat16 at float32 speed. One head's scores fit in the CPU cache."""
    batch_size, head_count, token_count, _ = query.shape
    output = query.new_empty(batch_size, token_count, head_count, value.shape[-1])
    scores = query.new_empty(token_count, key.shape[2])
    for row in range(batch_size):
        for head, (q, k, v) in enumerate(zip(query[row] * scale, key[row], value[row])):
            output[row, :, head] = torch.softmax(torch.mm(q, k.T, out=scores), -1, out=scores) @ v
    return output
