"""Checkpoint validation, and the default device and dtype."""

import json

import pytest
import torch
import transformers as hf

from counterview import CounterviewError, Pipeline
from counterview.models.loader.checkpoint import load_checkpoint, resolve_device, resolve_dtype
from counterview.models.loader.optimizations import is_native_cpu_dtype
from counterview.models.loader.prepacked_linear import Float16Linear, OneDnnLinear, fits_float16
from helpers import tiny_models
from helpers.common import record_calls


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "qwen", "visual": {"image_size": 448}}, "original Qwen-VL.*Qwen2-VL"),
        ({"model_type": "custom", "auto_map": {"AutoModelForImageTextToText": "code.Model"}}, "trust_remote_code"),
        ({"model_type": "llama"}, "text-only"),
        ({"model_type": "internvl_chat", "auto_map": {"AutoModel": "code.Model"}}, "original format.*InternVL3-1B-hf"),
        ({"model_type": "llava", "mm_vision_tower": "clip"}, "original format.*llava-hf/"),
        ({"model_type": "llava_mistral", "mm_vision_tower": "clip"}, "original format.*llava-hf/"),
        ({"model_type": "qwen2_5_omni"}, "for images and audio"),
        ({"model_type": "phi4_multimodal"}, "for images and audio"),
        ({"model_type": "phi3_v", "img_processor": {}, "auto_map": {"AutoModel": "a.B"}}, "with a vision encoder"),
        ({"model_type": "clip", "vision_config": {}}, "with a vision encoder"),
        ({"model_type": "future_model"}, "doesn't support; a newer release"),
        ({"model_type": "qwen2", "vision_start_token_id": 7, "vision_config": None}, "takes no images"),
    ],
)
def test_an_unsupported_checkpoint_is_rejected_from_its_config(config, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CounterviewError, match=reason):
        Pipeline(tmp_path)


def test_hub_kernels_are_disabled_by_default(tiny_model_directory, monkeypatch):
    calls = record_calls(monkeypatch, hf.AutoModelForImageTextToText, "from_pretrained", lambda *_, **kwargs: kwargs)
    Pipeline(tiny_model_directory)
    assert calls[0]["use_kernels"] is False


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_prepacked_layer_exposes_its_weight(dtype):
    if not is_native_cpu_dtype(dtype):
        pytest.skip(f"this CPU does not prepack {dtype}")
    linear = torch.nn.Linear(48, 80, dtype=dtype)
    assert torch.equal(OneDnnLinear(linear).weight, linear.weight)


@pytest.mark.skipif(not is_native_cpu_dtype(torch.float32), reason="requires AVX2")
@pytest.mark.parametrize("row_count", [1, 7, 300])
@torch.no_grad()
def test_weights_stay_in_16_bits_only_where_that_changes_no_result(row_count):
    torch.manual_seed(row_count)
    linear, inputs = torch.nn.Linear(96, 80), 1e6 * torch.randn(1, row_count, 96)  # the inputs overflow float16
    assert not fits_float16(linear.weight)
    linear.bfloat16().float()
    assert fits_float16(linear.weight) and not fits_float16(linear.weight * 2**24)
    assert not fits_float16(linear.weight * 2**-16)
    assert not fits_float16(torch.cat([linear.weight, torch.rand(1, 96)]))
    assert not fits_float16(torch.cat([linear.weight, torch.full((80, 1), -(2.0**16))], 1))
    torch.testing.assert_close(Float16Linear(linear)(inputs), linear(inputs), rtol=0, atol=2)
    torch.testing.assert_close(Float16Linear(linear).weight, linear.weight, rtol=0, atol=2**-25)


def simulate_accelerators(monkeypatch, reported, usable, cuda_capability=(9, 0)):
    """Make torch report the device types in `reported`, and allocate only on those in `usable`."""
    allocate = torch.empty

    def allocate_on_host(*args, device=None, **kwargs):
        if device is not None and torch.device(device).type not in ("cpu", *usable):
            raise RuntimeError(f"cannot allocate on {device}")
        return allocate(*args, **kwargs)

    monkeypatch.setattr(torch, "empty", allocate_on_host)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "cuda" in reported)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int("cuda" in reported))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: cuda_capability)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in reported)


@pytest.mark.parametrize(
    ("reported", "usable", "expected"),
    [(["cuda", "mps"], ["cuda", "mps"], "cuda"), (["mps"], ["mps"], "mps"), (["mps"], [], "cpu"), ([], [], "cpu")],
)
def test_the_default_device_is_the_first_usable_accelerator(reported, usable, expected, monkeypatch):
    simulate_accelerators(monkeypatch, reported, usable)
    assert resolve_device(None) == torch.device(expected)
    assert resolve_device("cpu") == torch.device("cpu")


def test_an_unavailable_device_lists_the_available_ones(monkeypatch):
    simulate_accelerators(monkeypatch, ["mps"], ["mps"])
    with pytest.raises(CounterviewError, match=r"device 'cuda'.*mps"):
        resolve_device("cuda")


def test_mps_defaults_to_bfloat16():
    assert resolve_dtype(None, torch.device("mps")) == torch.bfloat16


def get_requested_dtype(directory, monkeypatch, cuda_capability, dtype=None):
    """Return the dtype with which `load_checkpoint` calls transformers on a simulated GPU."""
    requested_dtypes = []

    def abort_loading(name, dtype, **_):
        requested_dtypes.append(dtype)
        raise OSError("aborted")

    simulate_accelerators(monkeypatch, ["cuda"], ["cuda"], cuda_capability)
    monkeypatch.setattr(hf.AutoModelForImageTextToText, "from_pretrained", abort_loading)
    with pytest.raises(CounterviewError, match="aborted"):
        load_checkpoint(str(directory), None, dtype, {}, {})
    return requested_dtypes[0]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        *((family, torch.float32) for family in ("gemma3", "gemma4", "t5gemma2", "glm4v")),
        *((family, torch.float16) for family in ("llava", "qwen2_vl", "idefics3")),
    ],
)
def test_a_gpu_without_bfloat16_uses_float16_only_if_it_cannot_overflow(family, expected, tmp_path, monkeypatch):
    directory = tiny_models.save_checkpoint(family, tmp_path)
    assert get_requested_dtype(directory, monkeypatch, (7, 5)) == expected
    assert get_requested_dtype(directory, monkeypatch, (7, 5), "float16") == torch.float16
    assert get_requested_dtype(directory, monkeypatch, (8, 0)) == torch.bfloat16


def test_float16_overflow_is_detected_in_a_nested_config_of_an_adapters_base_model(tmp_path, monkeypatch):
    base_directory, adapter_directory = tiny_models.save_checkpoint("llava", tmp_path / "base"), tmp_path / "adapter"
    config = json.loads((base_directory / "config.json").read_text())
    config["text_config"]["model_type"] = "gemma2"
    (base_directory / "config.json").write_text(json.dumps(config))
    tiny_models.get_shared_model("llava", "cpu")[1].save_pretrained(adapter_directory)
    (adapter_directory / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base_directory)}))
    assert get_requested_dtype(adapter_directory, monkeypatch, (7, 5)) == torch.float32


@pytest.mark.skipif(not is_native_cpu_dtype(torch.float32), reason="requires AVX2")
def test_compile_leaves_16_bit_layers_in_eager_mode(tmp_path):
    model, processor = tiny_models.build_model("idefics3")
    model.bfloat16().save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    pipe = Pipeline(tmp_path, "plain", device="cpu", dtype="float32", compile=True)
    assert pipe.model.runner.graph_runner is None
    assert pipe.model.supports_speculation
