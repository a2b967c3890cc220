"""The size at which the processor presents an image to the model, and the region that each image token covers."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from counterview.core.errors import CounterviewError
from counterview.core.lazy_image import LazyImage
from counterview.models.processing.box_ops import Size, scale_size
from counterview.models.processing.prompt_encoder import PromptEncoder
from counterview.models.processing.token_layouts import (
    LAYOUT_FUNCTIONS,
    ImageTokenLayout,
    ProcessorConfig,
    compute_center_crop,
)
from counterview.models.types import Prompt

LARGE_IMAGE_SIZE = (4000, 3000)
MAX_MISMATCH_FRACTION = 0.03  # of processed pixels; rounding a size can turn this many from image into padding


class ImageGeometry:
    def __init__(self, encoder: PromptEncoder, config: Any) -> None:
        self._encoder, self._config = encoder, config
        self._layout_function = LAYOUT_FUNCTIONS.get(type(encoder.processor).__name__)
        self.get_processed_size = lru_cache(1024)(self._compute_processed_size)

    @property
    def has_token_map(self) -> bool:
        """Whether the processor's image token layout is known."""
        return self._layout_function is not None

    def compute_token_boxes(self, sizes: Sequence[Size]) -> list[Tensor]:
        """Return the token boxes of each image in a prompt, given the images' `sizes`."""
        return [self._compute_layout(size, len(sizes) == 1).boxes.clamp(0, 1) for size in sizes]

    def compute_max_pixels(self) -> int:
        """Return the maximum pixel count of a processed image."""
        if self.has_token_map:
            return math.prod(self._compute_layout(scale_size(LARGE_IMAGE_SIZE, 4)).size)
        return self._count_processed_pixels(LARGE_IMAGE_SIZE)

    def pad_for_center_crop(self, image: Image.Image) -> Image.Image:
        """Pad `image` so that the processor's center crop, if it has one, removes only padding."""
        config = ProcessorConfig.from_processor(self._encoder.processor, self._config)
        settings = config.settings
        if not getattr(settings, "do_center_crop", False) or getattr(settings, "image_grid_pinpoints", None):
            return image
        _, (left, top, right, bottom) = compute_center_crop(config, (1000, 1000))
        side, retained_fraction = max(image.size), min(right - left, bottom - top, 1)
        color = tuple(round(255 * mean) for mean in settings.image_mean)
        square = ImageOps.pad(image, (side, side), color=color)
        return ImageOps.expand(square, math.ceil(side * (1 / retained_fraction - 1) / 2), color)

    def _compute_processed_size(self, size: Size) -> Size:
        """Return the size nearest to the model's input size with the same tokens, tiles and padding as `size`."""
        expected_inputs = None
        for candidate in self._iter_candidate_sizes(size):
            if candidate == size:
                break
            if self.has_token_map and self._has_same_boxes(size, candidate):  # avoids two processor calls
                return candidate
            expected_inputs = expected_inputs or _subsample_pixels(self._process_blank_image(size))
            inputs = _subsample_pixels(self._process_blank_image(candidate))
            if all(_is_close(expected, inputs[name]) for name, expected in expected_inputs.items()):
                return candidate
        return size

    def _iter_candidate_sizes(self, size: Size) -> Iterator[Size]:
        """Yield several sizes, because a processor may tile an already resized image differently."""
        if self.has_token_map:
            resized = self._compute_layout(size).size
            yield resized
            scale = max(resized[0] / size[0], resized[1] / size[1])
        else:
            limits = dict(getattr(self._encoder.processor.image_processor, "size", None) or {})
            pixel_count = self._count_processed_pixels(size)
            if (limits.get("width") or 0) * (limits.get("height") or 0) == pixel_count:
                yield limits["width"], limits["height"]
            scale = math.sqrt(pixel_count / math.prod(size))
        yield scale_size(size, scale)
        yield from (scale_size(size, factor * scale) for factor in (1.1, 1.25, 1.5, 2) if factor * scale < 1)

    def _has_same_boxes(self, size: Size, other_size: Size) -> bool:
        boxes, other_boxes = self._compute_layout(size).boxes, self._compute_layout(other_size).boxes
        return boxes.shape == other_boxes.shape and torch.allclose(boxes, other_boxes, atol=1e-4)

    def _compute_layout(self, size: Size, is_only_image: bool = True) -> ImageTokenLayout:
        assert self._layout_function
        try:
            config = ProcessorConfig.from_processor(self._encoder.processor, self._config)
            return self._layout_function(config, size, is_only_image)
        except ValueError as error:
            raise CounterviewError(f"the model's processor refuses this image: {error}") from None

    def _count_processed_pixels(self, size: Size) -> int:
        """Count the pixels in the processor's output that differ between a white and a black image."""
        white, black = self._process_blank_image(size), self._process_blank_image(size, "black")
        value_count = sum(int((white[name] != black[name]).sum()) for name in white if white[name].is_floating_point())
        frame_count = getattr(self._encoder.processor.image_processor, "temporal_patch_size", None) or 1
        return value_count // 3 // frame_count

    def _process_blank_image(self, size: Size, color: str = "white") -> dict[str, Tensor]:
        inputs = self._encoder.encode_prompt(Prompt("?", (LazyImage(Image.new("RGB", size, color)),)))
        return {name: value for name, value in inputs.items() if isinstance(value, Tensor) and name != "image_sizes"}


def _subsample_pixels(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Replace pixel tensors, which can take hundreds of megabytes, with their shapes and a strided sample."""
    pixels = {name: value for name, value in inputs.items() if value.is_floating_point()}
    shapes = {f"{name} shape": torch.tensor(value.shape) for name, value in pixels.items()}
    return inputs | shapes | {name: value.flatten()[::11].clone() for name, value in pixels.items()}


def _is_close(expected: Tensor, actual: Tensor) -> bool:
    if expected.shape != actual.shape or not expected.is_floating_point():
        return torch.equal(expected, actual)
    return int(((expected - actual).abs() > 0.1).sum()) <= MAX_MISMATCH_FRACTION * expected.numel()
