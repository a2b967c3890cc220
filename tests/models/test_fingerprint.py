"""The model fingerprint distinguishes PEFT adapter states."""

import pytest
import torch

from counterview import Pipeline
from counterview.models.fingerprint import compute_model_fingerprint
from counterview.models.vlm import VisionLanguageModel
from helpers import tiny_models

peft = pytest.importorskip("peft")


def make_lora_config(**options):
    return peft.LoraConfig(target_modules=r".*text_model.layers.1.*v_proj", init_lora_weights=False, **options)


def make_peft_model(**options):
    base_model, processor = tiny_models.build_model("idefics3")
    model = peft.get_peft_model(base_model, make_lora_config(**options)).eval()
    return model, VisionLanguageModel(model, processor)


def test_switching_disabling_and_merging_an_adapter_change_the_fingerprint():
    model, vlm = make_peft_model()
    model.add_adapter("other", make_lora_config())
    fingerprints = {"default": compute_model_fingerprint(vlm)}
    with model.disable_adapter():
        fingerprints["disabled"] = compute_model_fingerprint(vlm)
    model.set_adapter("other")
    fingerprints["switched"] = compute_model_fingerprint(vlm)
    model.set_adapter("default")
    assert compute_model_fingerprint(vlm) == fingerprints["default"]
    model.merge_adapter()
    fingerprints["merged"] = compute_model_fingerprint(vlm)
    assert len(set(fingerprints.values())) == len(fingerprints)


@pytest.mark.parametrize("parameter_name", ["lora_A", "lora_B", "lora_magnitude_vector", "modules_to_save"])
def test_a_small_change_to_any_adapter_weight_changes_the_fingerprint(parameter_name):
    model, vlm = make_peft_model(use_dora=True, modules_to_save=["lm_head"])
    original = compute_model_fingerprint(vlm)
    [weight] = (weight for name, weight in model.named_parameters() if parameter_name in name)
    weight.data.view(-1)[-1] += 1e-5
    assert compute_model_fingerprint(vlm) != original


def test_the_fingerprint_is_reproducible_and_depends_on_lora_alpha():
    first, second, rescaled = (compute_model_fingerprint(make_peft_model(lora_alpha=alpha)[1]) for alpha in (8, 8, 16))
    assert first == second != rescaled


def test_adapter_directories_with_different_weights_have_different_fingerprints(tiny_model_directory, tmp_path):
    """Loading on a CPU prepacks the adapter's linear layers, which then have no parameters."""
    model, vlm = make_peft_model()
    model.peft_config["default"].base_model_name_or_path = tiny_model_directory
    vlm.prompt_encoder.processor.save_pretrained(tmp_path)
    [weight] = (weight for name, weight in model.named_parameters() if "lora_B" in name)
    fingerprints = set()
    for _ in range(2):
        weight.data.view(-1)[-1] += 1e-5
        model.save_pretrained(tmp_path)
        fingerprints.add(compute_model_fingerprint(Pipeline(tmp_path, device="cpu", dtype="float32").model))
    assert len(fingerprints) == 2


def test_the_fingerprint_without_adapters_equals_that_of_version_0_3():
    """Stored calibrations are keyed by it. The weights are set explicitly, so they do not depend on torch's RNG."""
    model, processor = tiny_models.build_model("idefics3")
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) % 13 - 6).reshape(weight.shape) / 32
    assert compute_model_fingerprint(VisionLanguageModel(model, processor)) == "5aa477550396afda"
