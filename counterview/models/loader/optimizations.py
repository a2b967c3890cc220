"""In-place speed optimizations for a model that Counterview loaded. A model passed in by the user is not modified."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from counterview.models.attention.backend import ATTENTION_IMPLEMENTATION, compute_attention, has_cpu_feature
from counterview.models.kv_cache.recurrent_state import INDEXED_ATTENTION
from counterview.models.loader.prepacked_linear import Float16Linear, OneDnnLinear, PrepackedLinear, fits_float16
from counterview.models.transformers_compat import can_set_attention_implementation, get_attention_implementation

_CPU_FEATURES_BY_DTYPE = {torch.bfloat16: ("avx512_bf16", "amx_bf16"), torch.float32: ("avx2",)}


def is_native_cpu_dtype(dtype: torch.dtype) -> bool:
    """Return whether this CPU has x86 vector instructions that multiply `dtype`."""
    return has_cpu_feature(*_CPU_FEATURES_BY_DTYPE.get(dtype, ()))


def optimize_model(model: Any) -> None:
    text_config = model.config.get_text_config()
    # Indexed attention builds its masks by the name of the attention implementation, so that must not change.
    has_indexed_attention = INDEXED_ATTENTION in (getattr(text_config, "layer_types", None) or ())
    uses_sdpa = get_attention_implementation(text_config) == "sdpa"
    if uses_sdpa and can_set_attention_implementation(model) and not has_indexed_attention:
        AttentionInterface.register(ATTENTION_IMPLEMENTATION, compute_attention)
        AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, sdpa_mask)
        model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
    if model.device.type == "cpu" and is_native_cpu_dtype(model.dtype):
        parents = [module for module in model.modules() if not isinstance(module, nn.Linear)]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # FBGEMM packs a weight on one thread
            list(pool.map(lambda parent: _replace_linear_children(parent, fits_float16, Float16Linear), parents))
        # With AVX2 alone, prepacking for oneDNN is faster only for the language model's small batches.
        root = model.get_decoder() if torch.backends.cpu.get_cpu_capability() == "AVX2" else model
        for module in dict.fromkeys([model, *root.modules()]):
            _replace_linear_children(module, lambda weight: weight.dtype == model.dtype, OneDnnLinear)
            _fuse_gelu(module)
    if model.device.type == "cuda":
        fuse_rms_norms(model)
    model.train(model.training)  # new modules start in training mode


def _replace_linear_children(
    module: nn.Module, predicate: Callable[[Tensor], bool], layer_class: Callable[[nn.Linear], PrepackedLinear]
) -> None:
    for name, child in list(module.named_children()):
        if type(child) is nn.Linear and predicate(child.weight):
            setattr(module, name, layer_class(child))


def _fuse_gelu(module: Any) -> None:
    is_encoder_mlp = type(module).__name__.endswith("MLP") and isinstance(getattr(module, "fc1", None), OneDnnLinear)
    if is_encoder_mlp and type(getattr(module, "activation_fn", None)).__name__ == "GELUTanh":
        module.fc1.fuse_gelu, module.activation_fn = True, nn.Identity()


def fuse_rms_norms(model: Any) -> None:
    """Replace Llama-style RMS norms with `nn.RMSNorm`, which launches one CUDA kernel instead of eight."""
    for name, module in list(model.named_modules()):
        if _is_llama_rms_norm(type(module)) and module.weight.dtype == model.dtype:
            fused_norm = nn.RMSNorm(module.weight.shape, module.variance_epsilon)
            fused_norm.weight = module.weight
            model.set_submodule(name, fused_norm)


def _is_llama_rms_norm(module_class: Any) -> bool:
    """Compare bytecode, because some classes named RMSNorm add 1 to the weight or take a gate."""
    code, llama_code = getattr(module_class.forward, "__code__", None), LlamaRMSNorm.forward.__code__
    return code is not None and all(
        getattr(code, name) == getattr(llama_code, name) for name in ("co_code", "co_names", "co_consts")
    )
