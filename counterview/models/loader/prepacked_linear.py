"""Linear layers for a CPU, whose weights are reordered for their kernel once instead of on every call."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor, nn

from counterview import torch_compat

SAMPLED_COLUMN_COUNT = 64


class PrepackedLinear(nn.Module, ABC):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias

    @abstractmethod
    def unpack_weight(self) -> Tensor: ...

    @cached_property
    def weight(self) -> Tensor:
        """A dense copy, for model code that reads the weight directly."""
        return self.unpack_weight()


class OneDnnLinear(PrepackedLinear):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        self._packed = torch_compat.prepack_linear_weight(linear.weight)
        self.fuse_gelu = False

    def unpack_weight(self) -> Tensor:
        return self._packed.to_dense()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch_compat.apply_prepacked_linear(inputs, self._packed, self.bias, self.fuse_gelu)


class Float16Linear(PrepackedLinear):
    """Stores its weight in float16 and computes in float32, so a pass reads half as many bytes."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        self._packed = torch_compat.prepack_float16_linear(linear.weight, linear.bias)

    def unpack_weight(self) -> Tensor:
        return torch_compat.unpack_float16_weight(self._packed)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch_compat.apply_float16_linear(inputs, self._packed)


def fits_float16(weight: Tensor) -> bool:
    """Return whether `Float16Linear` loses less than float32's own rounding, as for a checkpoint saved in 16 bits."""
    if weight.dtype != torch.float32 or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return False
    weight = weight.detach()
    sample = weight[:, :SAMPLED_COLUMN_COUNT]  # of every row, since fine-tuning can add rows in float32
    is_exact = (sample - sample.half()).norm() <= torch.finfo(torch.float32).eps * sample.norm()
    return bool(is_exact) and all(extreme.half().isfinite() for extreme in weight.aminmax())
