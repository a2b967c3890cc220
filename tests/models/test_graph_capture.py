"""The CUDA calls that capture a graph, and the stand-in that replaces them on a CPU."""

import gc
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch

from counterview.models.cuda_graphs import capture
from counterview.models.model_adapter import disable_cudnn_attention


@pytest.mark.parametrize(
    "synchronize",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0, 1])],
        lambda x: x.nonzero(),
        lambda x: x + torch.ones(3).to(x.device),
    ],
)
def test_host_synchronization_is_detected(synchronize, device):
    tensor = torch.ones(3, device="meta" if device == "cpu" else device)
    with capture.HostSyncDetector():
        assert (tensor[tensor.long()] * torch.tensor(2) * torch.ones(2).sum().item()).shape == (3,)
        with pytest.raises(capture.GraphCaptureError):
            synchronize(tensor)


def test_warm_up_avoids_the_capture_stream_and_capture_pauses_garbage_collection(monkeypatch):
    """Checks the calls to a mocked `torch.cuda`. The next test checks their purpose on a GPU."""
    active_streams, pools, observations = [], [], []

    @contextmanager
    def use_stream(stream):
        active_streams.append(stream)
        try:
            yield
        finally:
            active_streams.pop()

    def begin_capture(graph, pool, stream, capture_error_mode):
        pools.append((pool, graph.pool()))
        return use_stream(stream)

    fakes = {"stream": use_stream, "graph": begin_capture, "device": nullcontext, "current_stream": Mock()}
    for name, fake in (fakes | {"Stream": Mock(), "CUDAGraph": lambda: Mock()}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    capturer = capture.create_graph_capturer(torch.device("cuda"))

    def observe_context():
        observations.append({"on_capture_stream": bool(active_streams), "gc_enabled": gc.isenabled()})
        return "output"

    replays = [capturer(observe_context, {}) for _ in range(2)]
    warm_up, capturing = (
        {"on_capture_stream": False, "gc_enabled": True},
        {"on_capture_stream": True, "gc_enabled": False},
    )
    assert observations == [warm_up, capturing] * 2
    assert [requested_pool for requested_pool, _ in pools] == [None, pools[0][1]]
    assert [replay() for replay in replays] == ["output"] * 2
    with pytest.raises(RuntimeError):
        capturer(Mock(side_effect=["warm-up output", RuntimeError]), {})
    assert gc.isenabled() and not active_streams


def test_a_graph_survives_the_destruction_of_another(device):
    if device == "cpu":
        pytest.skip("requires --device cuda")
    capturer = capture.create_graph_capturer(torch.device(device))
    # A long reduction dimension makes cuBLAS use its workspace.
    matrices = [torch.randn(64, 32768, device=device, dtype=torch.bfloat16) for _ in range(2)]
    replays = [capturer(lambda matrix: matrix @ matrix.T, {"matrix": matrix}) for matrix in matrices]
    del replays[1]
    gc.collect()
    torch.cuda.empty_cache()
    matrices[0].normal_()
    torch.testing.assert_close(replays[0](), matrices[0] @ matrices[0].T, atol=4, rtol=0.02)


@pytest.mark.parametrize("was_enabled", [True, False])
def test_cudnn_attention_is_disabled_and_restored(was_enabled, monkeypatch):
    settings = [was_enabled]
    monkeypatch.setattr(torch.backends.cuda, "cudnn_sdp_enabled", lambda: settings[-1])
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", settings.append)
    first, second = (disable_cudnn_attention(torch.device("cuda")) for _ in range(2))
    first.__enter__(), second.__enter__()
    assert not settings[-1]
    first.__exit__(None, None, None), second.__exit__(None, None, None)  # two threads can exit in this order
    assert settings[-1] == was_enabled
