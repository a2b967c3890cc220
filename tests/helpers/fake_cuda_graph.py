"""A CPU substitute for CUDA graph capture that enforces the same constraints.

A capture records each operator with its tensor arguments, and a replay reruns the operators without the function's
Python code. Addresses, shapes and scalars are therefore fixed, and each replay overwrites every graph's output.
"""

import torch
from torch.overrides import TorchFunctionMode

from counterview.models.cuda_graphs.capture import GraphCaptureError
from counterview.torch_compat import TorchDispatchMode, tree_leaves

HOST_READS = {"tolist", "item", "numpy", "__bool__", "__int__", "__float__", "__index__", "nonzero", "masked_select"}


def collect_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def get_address(tensor):
    return tensor.untyped_storage().data_ptr()


class OperatorRecorder(TorchDispatchMode):
    def __init__(self, inputs):
        super().__init__()
        self.calls = []
        self.input_dependent_addresses = set(map(get_address, collect_tensors(inputs)))

    def depends_on_inputs(self, tree):
        return any(get_address(tensor) in self.input_dependent_addresses for tensor in collect_tensors(tree))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        masks = [tensor for tensor in collect_tensors(args[1:]) if tensor.dtype == torch.bool]
        has_dynamic_shape = "index" in op.__name__ and self.depends_on_inputs(masks)
        if has_dynamic_shape or (torch.Tag.data_dependent_output in op.tags and self.depends_on_inputs(args)):
            raise GraphCaptureError(str(op))
        result = op(*args, **(kwargs or {}))
        if self.depends_on_inputs((args, kwargs)):
            self.input_dependent_addresses.update(map(get_address, collect_tensors(result)))
        self.calls.append((op, args, kwargs or {}, collect_tensors(result)))
        return result


class HostReadGuard(TorchFunctionMode):
    def __init__(self, recorder):
        self.recorder = recorder

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in HOST_READS and self.recorder.depends_on_inputs(args):
            raise GraphCaptureError(function.__name__)
        return function(*args, **(kwargs or {}))


class FakeGraphCapturer:
    def __init__(self):
        self.outputs = []

    def __call__(self, function, inputs):
        with OperatorRecorder(inputs) as recorder, HostReadGuard(recorder):
            output = function(**inputs)
        self.outputs.append(output.fill_(torch.nan))  # a real capture executes no kernels

        def replay_graph():
            for graph_output in self.outputs:
                graph_output.fill_(torch.nan)
            for op, args, kwargs, recorded_results in recorder.calls:
                for recorded_result, result in zip(recorded_results, collect_tensors(op(*args, **kwargs))):
                    if get_address(recorded_result) != get_address(result):
                        recorded_result.copy_(result)
            return output

        return replay_graph
