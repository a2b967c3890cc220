"""Logits and pixels stay on the model's device. A `Tensor` subclass simulates a GPU and counts synchronizations."""

import pytest
import torch

from counterview import CounterviewError, Method
from counterview.core.image_io import read_image
from counterview.core.lazy_image import LazyImage
from counterview.core.presets import get_presets
from counterview.decoders import register_score
from counterview.models import transfer
from counterview.models.families import FAMILIES
from counterview.models.model_adapter import ModelAdapter
from counterview.models.processing.prompt_encoder import PromptEncoder
from counterview.models.runners.packed_runner import PackedModelRunner
from counterview.models.types import Prompt
from counterview.torch_compat import tree_leaves, tree_map_only
from helpers import reference_decoder, tiny_models
from helpers.common import CAT, COFFEE, record_calls
from helpers.fake_cuda_graph import HOST_READS, collect_tensors

KNOWN_FAMILIES = [family for family in tiny_models.PACKED_FAMILIES if family in FAMILIES]

pytestmark = pytest.mark.usefixtures("disable_cuda_graphs")


class DeviceTensor(torch.Tensor):
    sync_count, is_cpu = 0, False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, tensors = function.__name__, collect_tensors((args, kwargs))
        assert name != "numpy"
        assert all(isinstance(tensor, cls) or not tensor.ndim for tensor in tensors), f"{name} mixes devices"
        copies_to_host = name == "cpu" or (name == "to" and args[1] == "cpu")
        cls.sync_count += copies_to_host or name in HOST_READS
        result = super().__torch_function__(function, types, args, kwargs)
        return tree_map_only(cls, lambda tensor: tensor.as_subclass(torch.Tensor), result) if copies_to_host else result


@pytest.fixture
def device_pipeline(make_pipeline, monkeypatch):
    """A pipeline whose model returns `DeviceTensor` logits."""
    pipe, forward = make_pipeline(), ModelAdapter.forward
    monkeypatch.setattr(
        ModelAdapter, "forward", lambda *args, **kwargs: forward(*args, **kwargs).as_subclass(DeviceTensor)
    )
    return pipe


@pytest.mark.parametrize("method", [*reference_decoder.FORMULAS, "fused@0.2"])
def test_every_method_fuses_and_samples_on_the_device(method, make_pipeline, request):
    options = {"method": method, "max_new_tokens": 4, "temperature": 0.9, "top_p": 0.8, "top_k": 5, "logprobs": 2}
    expected = make_pipeline().ask(COFFEE, "Is the cup on the left?", **options)
    actual = request.getfixturevalue("device_pipeline").ask(COFFEE, "Is the cup on the left?", **options)
    # A synchronization can move the short answer to another forward pass, which changes the rounding.
    actual_values, expected_values = (tree_leaves([s.model_dump() for s in a.steps]) for a in (actual, expected))
    assert actual_values == pytest.approx(expected_values, abs=1e-4)


@pytest.mark.parametrize("query_count", [1, 5])
def test_a_step_synchronizes_once_for_all_queries(query_count, device_pipeline):
    def count_syncs(token_count):
        DeviceTensor.sync_count = 0
        queries = [(COFFEE, f"What is {index}?") for index in range(query_count)]
        for answer in device_pipeline.ask_many(queries, method="sci7", max_new_tokens=token_count):
            assert len(answer.token_ids) == token_count
            assert all(answer_round.ran for answer_round in answer.rounds)
        return DeviceTensor.sync_count

    assert count_syncs(20) - count_syncs(10) == 10  # the short answer has ended by the tenth token


def test_extra_synchronizations_do_not_split_batches(make_pipeline, request, monkeypatch):
    """`m3id` reads its gate on the host at every token."""
    methods = ["plain", get_presets()["m3id"].with_settings({"gate": 1e-6}), "sci3"]
    queries = [{"image": COFFEE, "question": f"Is it {i}?", "method": method} for i, method in enumerate(methods)]
    batch_sizes = record_calls(monkeypatch, PackedModelRunner, "extend_sequences", lambda self, batch: len(batch))

    def run_queries(pipe):
        batch_sizes.clear()
        return [answer.token_ids for answer in pipe.ask_many(queries, max_new_tokens=6)], list(batch_sizes)

    assert run_queries(make_pipeline()) == run_queries(request.getfixturevalue("device_pipeline"))


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("method", ["plain", "sci3"])
def test_nan_logits_on_the_device_raise(method, temperature, device_pipeline, monkeypatch):
    forward = ModelAdapter.forward
    monkeypatch.setattr(ModelAdapter, "forward", lambda *args, **kwargs: forward(*args, **kwargs) * torch.nan)
    with pytest.raises(CounterviewError, match=r"NaN in float32"):
        device_pipeline.ask(COFFEE, "What?", method=method, temperature=temperature)


def encode_on_host_and_device(family, device):
    config, processor = tiny_models.make_config_and_processor(family)
    encoder = PromptEncoder(processor, config)
    images = LazyImage(read_image(COFFEE)), LazyImage(read_image(CAT).resize((40, 90)))
    prompt = Prompt("What?", images[: encoder.family.max_images])
    device_inputs = encoder.build_model_inputs(encoder.render_prompt(prompt), prompt.lazy_images, torch.device(device))
    host_inputs = encoder.encode_prompt(prompt)  # second, to detect changes to the shared processor
    assert all(tensor.is_cpu for tensor in collect_tensors(host_inputs))
    assert device_inputs["pixel_values"].device.type == torch.device(device).type
    assert all(value.is_cpu for name, value in device_inputs.items() if "pixel" not in name)
    return host_inputs, device_inputs


@pytest.mark.parametrize("family", KNOWN_FAMILIES)
def test_device_preprocessing_uploads_bytes_and_matches_the_host(family, device, monkeypatch):
    upload_dtypes = record_calls(monkeypatch, transfer, "copy_to_device", lambda pixels, device: pixels.dtype)
    host_inputs, device_inputs = encode_on_host_and_device(family, device)
    assert set(upload_dtypes) == {torch.uint8}
    torch.testing.assert_close(device_inputs, host_inputs, atol=1e-6, rtol=1e-5, check_device=False)


# LLaVA's processor copies the pixels back to read their shape, which `meta` does not support.
@pytest.mark.parametrize("family", [family for family in KNOWN_FAMILIES if family != "llava"])
def test_device_preprocessing_uses_no_host_tensors(family):
    host_inputs, meta_inputs = encode_on_host_and_device(family, "meta")
    assert all(meta_inputs[name].shape == value.shape for name, value in host_inputs.items())


def test_plugin_scores_and_tuning_receive_host_logits(device_pipeline):
    register_score("last")(lambda logits: logits.z + 1e3 * torch.arange(len(logits.z)))
    answer = device_pipeline.ask(COFFEE, "What?", method=Method(score="last", candidates="all"), max_new_tokens=1)
    [(_, logits)] = device_pipeline.compute_first_logits([(COFFEE, "What?")])
    assert type(logits.support) is type(logits.contrast) is torch.Tensor
    assert answer.token_ids == [len(logits.z) - 1]
