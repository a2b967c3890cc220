"""Loads a model and its processor, and resolves the default device and dtype."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.utils import logging

from counterview.core.errors import CounterviewError, make_unknown_name_error
from counterview.models.host_memory import release_free_memory
from counterview.models.loader.config_validation import load_validated_config
from counterview.models.loader.optimizations import is_native_cpu_dtype, optimize_model
from counterview.models.runners.factory import get_packing_incompatibility
from counterview.models.transformers_compat import resolve_image_settings

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_FLOAT16_OVERFLOW_PATTERN = re.compile(r'"model_type": "\w*(?:gemma|glm4)')  # activations exceed 65,504
_PIXEL_LIMIT_ALIASES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Qwen accepts both names
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "trust_remote_code")


def load_checkpoint(
    name: str,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    model_kwargs: Mapping[str, Any],
    processor_kwargs: Mapping[str, Any],
) -> tuple[Any, Any]:
    """Return (model, processor) for a Hub name or a directory. Remote code runs only if `model_kwargs` enables it."""
    device = resolve_device(device)
    # `use_kernels` would download code from the Hub.
    options = {"device_map": device, "trust_remote_code": False, "use_kernels": False, **model_kwargs}
    hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
    init_kwargs = {key: value for key, value in processor_kwargs.items() if key != "size"}  # `size` is merged later
    with suppress_transformers_logging():
        config = load_validated_config(name, hub_options)
        options.setdefault("dtype", resolve_dtype(dtype, device, config))
        try:
            processor = AutoProcessor.from_pretrained(name, **hub_options, **init_kwargs)
            _apply_processor_options(processor, processor_kwargs)
            model, loading_info = AutoModelForImageTextToText.from_pretrained(name, **options, output_loading_info=True)
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise CounterviewError(f"can't load {name}: {error}") from error
        if missing_keys := sorted(loading_info["missing_keys"]):
            raise CounterviewError(f"{name} lacks {len(missing_keys)} model weights, such as {missing_keys[0]}")
        is_customized = {"device_map", "attn_implementation"} & model_kwargs.keys() or hasattr(model, "hf_quantizer")
        if not is_customized and not get_packing_incompatibility(model.config):
            optimize_model(model)
    release_free_memory()
    return model, processor


def get_cached_revision(name: str, model_kwargs: Mapping[str, Any]) -> str | None:
    """Return the cached commit hash of the Hub model `name`, or None for a directory."""
    if Path(name).is_dir():
        return None
    path = try_to_load_from_cache(name, "config.json", model_kwargs.get("cache_dir"), model_kwargs.get("revision"))
    return Path(path).parent.name if isinstance(path, str) else None


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Validate `device`. None selects the first usable one of CUDA, MPS and the CPU."""
    accelerators = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    default = "cuda" if accelerators else "cpu"
    if not accelerators and torch.backends.mps.is_available():
        with suppress(RuntimeError):  # a macOS virtual machine can report MPS and fail to allocate on it
            torch.empty(1, device="mps")
            default, accelerators = "mps", ["mps"]
    try:
        torch.empty(1, device=device or default)
    except (RuntimeError, AssertionError, ImportError):
        raise make_unknown_name_error("device", str(device or default), ["cpu", *accelerators]) from None
    return torch.device(device or default)


def resolve_dtype(
    dtype: str | torch.dtype | None, device: torch.device, config: Mapping[str, Any] | None = None
) -> torch.dtype:
    """Validate `dtype`. None selects 16 bits if `device` supports them and the model in `config` does not overflow."""
    if isinstance(dtype, torch.dtype):
        return dtype
    if dtype is not None:
        if dtype not in DTYPES:
            raise make_unknown_name_error("dtype", dtype, DTYPES)
        return DTYPES[dtype]
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) >= (8, 0):
            return torch.bfloat16
        return torch.float32 if _FLOAT16_OVERFLOW_PATTERN.search(json.dumps(config)) else torch.float16
    has_bfloat16 = device.type == "mps" or (device.type == "cpu" and is_native_cpu_dtype(torch.bfloat16))
    return torch.bfloat16 if has_bfloat16 else torch.float32


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Temporarily disable transformers' warnings and progress bars."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous_hook)


def _apply_processor_options(processor: Any, options: Mapping[str, Any]) -> None:
    """Validate and enforce `options`: processors silently ignore unknown keys and override some known ones."""
    image_processor: Any = getattr(processor, "image_processor", None)
    image_keys = getattr(getattr(image_processor, "valid_kwargs", None), "__annotations__", {})
    known_keys = {*image_keys, *_PIXEL_LIMIT_ALIASES, "use_fast", "backend", *_HUB_OPTIONS}
    for key in options:
        if key in known_keys:
            continue
        if not any(hasattr(component, key) for component in (processor, image_processor, processor.tokenizer)):
            raise make_unknown_name_error("processor option", key, sorted(image_keys))
    pixel_limits = {key: options[key] for key in _PIXEL_LIMIT_ALIASES if key in options}
    for key in pixel_limits:
        processor.tokenizer.init_kwargs.pop(key, None)  # the image processor warns if it receives them twice
    overrides = {key: options[key] for key in options if key in image_keys and key not in pixel_limits}
    if isinstance(overrides.get("size"), Mapping) and hasattr(image_processor, "merge_size"):
        size = {
            _PIXEL_LIMIT_ALIASES.get(key, key): value for key, value in {**overrides["size"], **pixel_limits}.items()
        }
        overrides["size"] = dict(image_processor.size) | size
    if not (options and image_processor):
        return
    try:
        processor.images_kwargs = {**getattr(processor, "images_kwargs", {}), **overrides}  # applied on every call
        image_processor(Image.new("RGB", (64, 64)), **processor.images_kwargs)
        image_processor.size = resolve_image_settings(image_processor, overrides)["size"]
    except Exception as error:
        raise CounterviewError(f"the processor can't work with {dict(options)}: {error}") from None
