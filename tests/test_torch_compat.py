"""A failure here means that a private torch API changed: update `counterview/torch_compat.py`."""

import ast

import pytest
import torch

from counterview import torch_compat
from helpers.common import ROOT


def test_a_dispatch_mode_receives_the_copy_operators():
    class OperatorRecorder(torch_compat.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            operators.append(op)
            return op(*args, **(kwargs or {}))

    operators, tensor = [], torch.ones(2)
    with OperatorRecorder():
        tensor.to("meta").copy_(tensor)
    assert operators == list(torch_compat.COPY_OPERATORS)


def test_pytree_functions_keep_order_and_none_leaves():
    tree = {"b": 1, "a": {"mask": None, "rows": (2, "text")}}
    assert torch_compat.tree_leaves(tree) == [1, None, 2, "text"]
    assert torch_compat.tree_map_only(int, str, tree) == {"b": "1", "a": {"mask": None, "rows": ("2", "text")}}


def test_forward_hooks_are_listed_until_removed():
    module = torch.nn.Identity()
    with module.register_forward_pre_hook(min), module.register_forward_hook(max):
        assert torch_compat.get_forward_hooks(module) == [min, max]
    assert torch_compat.get_forward_hooks(module) == []


def test_a_compiled_module_is_unwrapped():
    module = torch.nn.Linear(2, 2)
    assert torch_compat.unwrap_compiled_module(torch.compile(module, backend="eager")) is module
    assert torch_compat.unwrap_compiled_module(module) is module


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires oneDNN")
@pytest.mark.parametrize("fuse_gelu", [False, True])
@torch.no_grad()
def test_a_prepacked_linear_layer_matches_the_dense_one(fuse_gelu):
    linear, inputs = torch.nn.Linear(48, 80), torch.linspace(-3, 3, 96).view(2, 48)
    expected = torch.nn.functional.gelu(linear(inputs), approximate="tanh") if fuse_gelu else linear(inputs)
    weight = torch_compat.prepack_linear_weight(linear.weight)
    torch.testing.assert_close(torch_compat.apply_prepacked_linear(inputs, weight, linear.bias, fuse_gelu), expected)
    assert torch.equal(weight.to_dense(), linear.weight)


def find_private_names(node):
    """Return the private names that `node` imports, or accesses on an object other than `self`."""
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
        names = [node.attr]
    elif isinstance(node, ast.Import | ast.ImportFrom):
        names = ".".join([getattr(node, "module", None) or "", *(alias.name for alias in node.names)]).split(".")
    else:
        names = []
    return [name for name in names if name.startswith("_") and not name.endswith("__")]


def test_the_models_package_uses_private_apis_only_through_the_compat_modules():
    paths = [path for path in (ROOT / "counterview" / "models").rglob("*.py") if path.stem != "transformers_compat"]
    nodes = [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    assert nodes
    assert [(file_name, name) for file_name, node in nodes for name in find_private_names(node)] == []
