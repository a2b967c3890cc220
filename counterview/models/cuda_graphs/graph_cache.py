"""Captures, validates and evicts CUDA graphs by input shape."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import torch
from cachetools import LRUCache
from torch import Tensor

from counterview.models.cuda_graphs.capture import GraphCaptureError, GraphCapturer, HostSyncDetector, ReplayFunction
from counterview.models.model_adapter import ModelAdapter, ModelInputs
from counterview.torch_compat import tree_leaves, tree_map_only

MAX_TRACKED_SHAPES = 1024


@dataclass(frozen=True)
class StaticForwardCall:
    """A forward pass at a fixed shape. Its output may end with padding rows."""

    function: Callable[..., Tensor]
    arguments: ModelInputs  # tensors, or dicts of tensors
    compiled_function: Callable[..., Tensor] | None = None


@dataclass
class CUDAGraphEntry:
    input_buffers: ModelInputs
    replay_function: ReplayFunction
    is_validated: bool = False

    def replay_with_inputs(self, inputs: ModelInputs) -> Tensor:
        for buffer, value in zip(tree_leaves(self.input_buffers), tree_leaves(inputs), strict=True):
            if buffer is not None:
                buffer.copy_(value)
        return self.replay_function().clone()


class CUDAGraphCache:
    """Not thread-safe. Without a `capturer`, it calls the compiled function on the static buffers instead."""

    def __init__(
        self, adapter: ModelAdapter, capturer: GraphCapturer | None, max_graphs: int, min_uses_before_capture: int
    ) -> None:
        self._adapter, self._capturer = adapter, capturer
        self._max_graphs, self._min_uses_before_capture = max_graphs, min_uses_before_capture
        self._weight_addresses: list[int] = []
        self._use_counts: LRUCache[Hashable, int] = LRUCache(MAX_TRACKED_SHAPES)
        self.graphs: dict[Hashable, CUDAGraphEntry] = {}
        self.rejection_reasons: LRUCache[Hashable, str] = LRUCache(MAX_TRACKED_SHAPES)  # shapes that stay eager

    def clear(self) -> None:
        for mapping in (self.graphs, self.rejection_reasons, self._use_counts):
            mapping.clear()

    def run_forward(
        self, shape_key: Hashable, build_static_call: Callable[[], StaticForwardCall], run_eager: Callable[[], Tensor]
    ) -> Tensor:
        """Run a forward pass, capturing a graph once `shape_key` has been used `min_uses_before_capture` times.

        The first replay has other inputs than the capture, and is compared with `run_eager()`. If the capture fails,
        or the difference exceeds the adapter's `parity_tolerance`, that shape stays eager.
        """
        if shape_key in self.rejection_reasons or self._adapter.requires_eager_execution():
            return run_eager()
        if (addresses := self._adapter.get_weight_addresses()) != self._weight_addresses:
            self.clear()  # the graphs would read freed memory
            self._weight_addresses = addresses
        use_count = self._use_counts[shape_key] = self._use_counts.get(shape_key, 0) + 1
        graph, output = self.graphs.get(shape_key), None
        try:
            if graph:
                output = graph.replay_with_inputs(build_static_call().arguments)
            elif use_count >= self._min_uses_before_capture and self._try_free_entry(use_count):
                self.graphs[shape_key] = self.capture_graph(build_static_call())
        except Exception as error:
            is_expected = isinstance(error, GraphCaptureError | torch.OutOfMemoryError)
            self._reject_shape(shape_key, f"{type(error).__name__}: {error}", should_warn=not is_expected)
        if graph is None or output is None:
            return run_eager()
        if graph.is_validated:
            return output
        expected = run_eager()
        relative_error = float((output[: len(expected)].float() - expected.float()).std() / expected.float().std())
        graph.is_validated = relative_error <= self._adapter.parity_tolerance
        if not graph.is_validated:
            self._reject_shape(shape_key, f"the replay has a relative error of {relative_error:.1%}", should_warn=True)
        return expected

    @torch.inference_mode(False)  # the buffers outlive the caller's mode
    @torch.no_grad()
    def capture_graph(self, call: StaticForwardCall) -> CUDAGraphEntry:
        buffers = tree_map_only(Tensor, partial(torch.clone, memory_format=torch.contiguous_format), call.arguments)
        function = call.compiled_function or call.function
        try:
            if self._capturer:
                with HostSyncDetector():
                    call.function(**buffers)
                return CUDAGraphEntry(buffers, self._capturer(function, buffers))
        except GraphCaptureError:
            if not call.compiled_function:
                raise
        return CUDAGraphEntry(buffers, partial(function, **buffers))

    def _try_free_entry(self, use_count: int) -> bool:
        """If the cache is full, evict a graph only for a shape used over twice as often, which prevents thrashing."""
        if len(self.graphs) >= self._max_graphs:
            least_used_key = min(self.graphs, key=lambda shape_key: self._use_counts.get(shape_key, 0))
            if use_count > 2 * self._use_counts.get(least_used_key, 0):
                del self.graphs[least_used_key]
        return len(self.graphs) < self._max_graphs

    def _reject_shape(self, shape_key: Hashable, reason: str, should_warn: bool) -> None:
        self.graphs.pop(shape_key, None)
        self.rejection_reasons[shape_key] = reason = reason.splitlines()[0]
        if should_warn:
            warnings.warn(f"a forward pass falls back to slower eager execution: {reason}", stacklevel=2)
