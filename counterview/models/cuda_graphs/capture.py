"""CUDA graph capture, and detection of operations that cannot be captured."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from counterview.models.model_adapter import ModelInputs
from counterview.torch_compat import COPY_OPERATORS, TorchDispatchMode, tree_leaves

type ReplayFunction = Callable[[], Tensor]  # reads the captured input buffers; any replay may overwrite the output
type GraphCapturer = Callable[[Callable[..., Tensor], ModelInputs], ReplayFunction]

_capture_lock = threading.Lock()  # torch allows one capture at a time
_aten = torch.ops.aten


class GraphCaptureError(Exception):
    """A forward pass synchronizes with the host or copies between devices."""


def create_graph_capturer(device: torch.device) -> GraphCapturer | None:
    return _CUDAGraphCapturer(device) if device.type == "cuda" else None


class _CUDAGraphCapturer:
    """All graphs of one capturer share a memory pool, so together they use about as much memory as the largest."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def __call__(self, function: Callable[..., Tensor], inputs: ModelInputs) -> ReplayFunction:
        with _capture_lock, torch.cuda.device(self._device):
            # The warm-up compiles kernels and creates library handles. It must not use the capture stream: that
            # would allocate the stream's cuBLAS workspace outside the pool, and destroying any one graph frees that
            # workspace while the other graphs still address it.
            function(**inputs)
            graph, live_graph = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
            pool = live_graph.pool() if live_graph else None  # a pool is released with its last graph
            with (
                _pause_garbage_collection(),
                torch.cuda.stream(self._stream),  # restores the current stream even if ending the capture fails
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            ):
                output = function(**inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs.add(graph)

        def replay_graph() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return output

        return replay_graph


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Destroying an unreachable CUDA graph during a capture invalidates the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class HostSyncDetector(TorchDispatchMode):
    """Raises `GraphCaptureError` in a dry run, because a failed capture can leave CUDA in an invalid state."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not all(tensor.is_cpu for tensor in tensors) and _requires_host_sync(op, tensors):
            raise GraphCaptureError(f"{op} synchronizes with the host")
        is_copy = op in COPY_OPERATORS
        # A CUDA kernel accepts a 0-dimensional CPU tensor as a scalar argument.
        device_types = {tensor.device.type for tensor in tensors if tensor.ndim or not tensor.is_cpu or is_copy}
        if is_copy and kwargs.get("device"):
            device_types.add(kwargs["device"].type)
        if len(device_types) > 1:
            raise GraphCaptureError(f"{op} copies between devices")
        return op(*args, **kwargs)


def _requires_host_sync(op: Any, tensors: list[Tensor]) -> bool:
    if op.overloadpacket in (_aten.index, _aten.index_put, _aten.index_put_):
        return any(tensor.dtype == torch.bool for tensor in tensors[1:])
    is_upload = op is _aten.lift_fresh.default  # dispatched by `torch.tensor(..., device=...)`
    return is_upload or not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(op.tags)
