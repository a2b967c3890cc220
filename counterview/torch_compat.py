"""Every private torch API that Counterview uses. `tests/test_torch_compat.py` checks each one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

COPY_OPERATORS = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)  # can copy between devices
push_dispatch_mode, pop_dispatch_mode = _push_mode, _pop_mode  # for the calling thread only


def get_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the forward pre-hooks and forward hooks registered on `module` itself."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def unwrap_compiled_module(module: nn.Module) -> nn.Module:
    """Return the module inside a `torch.compile` wrapper, or `module` if it is not wrapped."""
    return getattr(module, "_orig_mod", module)


def prepack_linear_weight(weight: Tensor) -> Tensor:
    """Reorder a CPU `weight` into oneDNN's layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), None)


def apply_prepacked_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, fuse_gelu: bool) -> Tensor:
    """Apply a linear layer with a prepacked `weight`, followed by tanh-approximated GELU if `fuse_gelu`."""
    activation, algorithm = ("gelu", "tanh") if fuse_gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, activation, [], algorithm)


def prepack_float16_linear(weight: Tensor, bias: Tensor | None) -> Any:
    """Round a float32 CPU `weight` to float16, in FBGEMM's layout."""
    return torch.ops.quantized.linear_prepack_fp16(weight.detach(), None if bias is None else bias.detach())


def unpack_float16_weight(packed: Any) -> Tensor:
    return torch.ops.quantized.linear_unpack_fp16(packed)[0]


def apply_float16_linear(inputs: Tensor, packed: Any) -> Tensor:
    """Apply a layer from `prepack_float16_linear`. Inputs, products and sums are all float32."""
    return torch.ops.quantized.linear_dynamic_fp16(inputs, packed)
