"""A model hash for disk cache keys, independent of the checkpoint's path and of its floating-point dtype."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn
from xxhash import xxh3_64

from counterview.models.loader.prepacked_linear import PrepackedLinear
from counterview.models.vlm import VisionLanguageModel

# Bundled calibrations are stored by fingerprint, so a change to these values orphans them.
WEIGHT_STRIDE = 11  # prime, so that the sample includes every layer type
PROBE_IMAGE_SIZES = ((640, 480), (4000, 3000))

_ADAPTER_SETTINGS = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_WRAPPED_MODULE_NAMES = {"base_layer", "original_module"}


def compute_model_fingerprint(model: VisionLanguageModel) -> str:
    """Hash the image token layout, a sample of the weights, and the complete state of any PEFT adapters."""
    token_counts = [
        len(model.geometry.compute_token_boxes([size])[0]) for size in PROBE_IMAGE_SIZES if model.geometry.has_token_map
    ]
    digest = xxh3_64(repr((model.max_processed_pixels, token_counts, model.has_token_map)).encode())
    modules = list(model.adapter.model.modules())
    for module in list(filter(_has_weight, modules))[::WEIGHT_STRIDE]:
        weight = module.unpack_weight() if isinstance(module, PrepackedLinear) else cast(Tensor, module.weight)
        sample = weight.detach().to_dense().flatten()[:4096].to("cpu", torch.bfloat16).float()
        digest.update((sample * 4096).round().int().numpy().tobytes())  # rounding hides float16's loss of precision
    for module in modules:
        if hasattr(type(module), "adapter_layer_names"):  # a PEFT tuner layer or `modules_to_save` wrapper
            for chunk in _iter_adapter_state(module):
                digest.update(chunk)
    return digest.hexdigest()


def _has_weight(module: nn.Module) -> bool:
    if isinstance(module, PrepackedLinear):
        return True
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and not weight.is_meta


def _iter_adapter_state(layer: nn.Module) -> Iterator[bytes]:
    """Yield a PEFT layer's settings and its unrounded adapter weights, which can be very small."""
    yield repr([getattr(layer, name, None) for name in _ADAPTER_SETTINGS]).encode()
    for name, module in layer.named_modules():
        if _WRAPPED_MODULE_NAMES.isdisjoint(name.split(".")):
            packed_weights = [module.unpack_weight()] if isinstance(module, PrepackedLinear) else []
            for tensor in (*packed_weights, *module.parameters(recurse=False), *module.buffers(recurse=False)):
                if not tensor.is_meta:
                    yield tensor.detach().to_dense().to("cpu", torch.float32).numpy().tobytes()
