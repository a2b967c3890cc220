"""Asynchronous host-to-device copies, so that the host prepares one forward pass while the previous one runs."""

import copy
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers.image_processing_backends import TorchvisionBackend


def copy_to_device(values: Tensor | ArrayLike, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def create_device_processor(processor: Any, device: torch.device) -> Any:
    """Return a copy of `processor` that resizes on the host, then uploads 8-bit pixels and normalizes on `device`.

    GPU resizing rounds differently, so it would give the model other pixels than `generate` does.
    """
    image_processor = processor.image_processor
    if not isinstance(image_processor, TorchvisionBackend):
        return processor

    def normalize_on_device(images: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return image_processor.rescale_and_normalize(copy_to_device(images, device), *args, **kwargs)

    device_processor = copy.copy(processor)
    device_processor.image_processor = copy.copy(image_processor)
    device_processor.image_processor.rescale_and_normalize = normalize_on_device
    return device_processor
