"""For each processor class: the size to which it resizes an image, and the box that each image token covers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor
from transformers.image_processing_utils import select_best_resolution

from counterview.models.processing.box_ops import (
    EMPTY_BOX,
    FULL_BOX,
    Box,
    Size,
    fit_size,
    make_centered_box,
    make_grid,
    make_tiled_grid,
    scale_size,
)
from counterview.models.transformers_compat import get_image_kwargs, get_lfm2_split_layout, resolve_image_settings


@dataclass(frozen=True)
class ImageTokenLayout:
    size: Size  # of the resized image, in its highest-resolution tiles
    boxes: Tensor  # (image tokens, 4); coordinates outside [0, 1] are padding


@dataclass(frozen=True)
class ProcessorConfig:
    processor: Any
    settings: Any  # the effective settings of its image processor
    model_config: Any

    @classmethod
    def from_processor(cls, processor: Any, model_config: Any) -> Self:
        settings = resolve_image_settings(processor.image_processor, get_image_kwargs(processor))
        return cls(processor, SimpleNamespace(**vars(processor.image_processor) | settings), model_config)

    @property
    def tile_size(self) -> Size:
        return self.settings.size.width, self.settings.size.height

    @property
    def patches_per_side(self) -> int:
        return int(self.model_config.vision_config.image_size // self.model_config.vision_config.patch_size)


def compute_center_crop(config: ProcessorConfig, size: Size) -> tuple[Size, Box]:
    """For a single-tile processor, return the resized size before any center crop, and the box that the tile covers."""
    settings, shortest_edge = config.settings, config.settings.size.shortest_edge
    if not shortest_edge:
        resized = canvas = config.tile_size
    elif getattr(settings, "do_pad", False):
        canvas = shortest_edge, shortest_edge
        resized = fit_size(size, canvas)
    else:
        resized = canvas = scale_size(size, shortest_edge / min(size))
    crop = getattr(settings, "do_center_crop", False) and settings.crop_size
    return resized, make_centered_box((crop.width, crop.height) if crop else canvas, resized)


def _compute_llava_layout(config: ProcessorConfig, size: Size, is_only_image: bool) -> ImageTokenLayout:
    resized, box = compute_center_crop(config, size)
    return ImageTokenLayout(resized, make_grid(config.patches_per_side, config.patches_per_side, box))


def _compute_llava_next_layout(config: ProcessorConfig, size: Size, is_only_image: bool) -> ImageTokenLayout:
    """A thumbnail, then the tiles as one unpadded grid with a separator token after each row."""
    tile, side = config.model_config.vision_config.image_size, config.patches_per_side
    tile_limit = getattr(config.model_config, "vision_aspect_ratio", None)  # OneVision's "anyres_max_N"
    if tile_limit and not is_only_image:
        resized = fit_size(size, (tile, tile))
        boxes = make_grid(side, side, make_centered_box((tile, tile), resized))
        return ImageTokenLayout(resized, torch.cat([boxes, EMPTY_BOX]))
    canvas = select_best_resolution(size[::-1], config.settings.image_grid_pinpoints)[::-1]
    padded_grid = (canvas[0] // tile * side, canvas[1] // tile * side)
    scale = min(padded_grid[0] / size[0], padded_grid[1] / size[1])
    image_grid = (size[0] * scale, size[1] * scale)
    # Unpadding removes the same number of cells from opposite sides.
    column_count, row_count = (
        total - (total - int(round(used, 7))) // 2 * 2 for total, used in zip(padded_grid, image_grid)
    )
    box = make_centered_box((column_count, row_count), image_grid)
    if (
        tile_limit
        and (ratio := math.sqrt(column_count * row_count / int(tile_limit.removeprefix("anyres_max_"))) / side) > 1.1
    ):
        column_count, row_count = int(column_count // ratio), int(row_count // ratio)
    boxes = torch.cat(
        [make_grid(column_count, row_count, box).view(row_count, column_count, 4), EMPTY_BOX.expand(row_count, 1, 4)], 1
    )
    return ImageTokenLayout(fit_size(size, canvas), torch.cat([make_grid(side, side), boxes.flatten(0, 1)]))


def _compute_qwen_layout(config: ProcessorConfig, size: Size, is_only_image: bool) -> ImageTokenLayout:
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    limits, cell = config.settings.size, config.settings.patch_size * config.settings.merge_size
    return _make_grid_layout(smart_resize(size[1], size[0], cell, limits.shortest_edge, limits.longest_edge), cell)


def _compute_glm_layout(config: ProcessorConfig, size: Size, is_only_image: bool) -> ImageTokenLayout:
    from transformers.models.glm4v.image_processing_glm4v import smart_resize

    limits, cell = config.settings.size, config.settings.patch_size * config.settings.merge_size
    frame_count = config.settings.temporal_patch_size
    shape = smart_resize(frame_count, size[1], size[0], frame_count, cell, limits.shortest_edge, limits.longest_edge)
    return _make_grid_layout(shape, cell)


def _compute_pixtral_layout(config: ProcessorConfig, size: Size, is_only_image: bool) -> ImageTokenLayout:
    cell = config.processor.patch_size * config.processor.spatial_merge_size
    scale = max(1, max(size) / config.settings.size.longest_edge)
    width, height = (math.ceil(max(1, math.floor(length / scale)) / cell) * cell for length in size)
    return _make_grid_layout((height, width), cell)


def _compute_gemma3_layout(config: ProcessorConfig, size: Size, is_only_image: bool) -> ImageTokenLayout:
    """The full image, then any pan-and-scan crops along its longer side."""
    side, crop_count = math.isqrt(config.processor.image_seq_length), 0
    if getattr(config.settings, "do_pan_and_scan", False):
        options = {key: value for key, value in vars(config.settings).items() if key.startswith("pan_and_scan")}
        dummy_image = torch.empty(1).expand(size[::-1])
        crop_count = len(config.processor.image_processor.pan_and_scan_batched(dummy_image, **options))
    column_count, row_count = (max(crop_count, 1), 1) if size[0] >= size[1] else (1, max(crop_count, 1))
    crop_boxes = [make_tiled_grid(column_count, row_count, side)] if crop_count else []
    resized = column_count * config.tile_size[0], row_count * config.tile_size[1]
    return ImageTokenLayout(resized, torch.cat([make_grid(side, side), *crop_boxes]))


def _compute_gemma4_layout(config: ProcessorConfig, size: Size, is_only_image: bool) -> ImageTokenLayout:
    from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

    patch_size, pool_size = config.settings.patch_size, config.settings.pooling_kernel_size
    max_patches = config.settings.max_soft_tokens * pool_size**2
    shape = get_aspect_ratio_preserving_size(size[1], size[0], patch_size, max_patches, pool_size)
    return _make_grid_layout(shape, patch_size * pool_size)


def _compute_internvl_layout(config: ProcessorConfig, size: Size, is_only_image: bool) -> ImageTokenLayout:
    from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

    max_tiles = config.settings.max_patches if config.settings.crop_to_patches else 1
    min_tiles = min(config.settings.min_patches, max_tiles)
    column_count, row_count = get_optimal_tiled_canvas(size[::-1], config.tile_size[::-1], min_tiles, max_tiles)
    return _make_tiled_layout(column_count, row_count, config.tile_size, math.isqrt(config.processor.image_seq_length))


def _compute_idefics_layout(config: ProcessorConfig, size: Size, is_only_image: bool) -> ImageTokenLayout:
    image_processor = config.processor.image_processor
    option_names = image_processor.valid_kwargs.__annotations__.keys() - {"size"}
    options = {key: value for key, value in vars(config.settings).items() if key in option_names}
    _, row_count, column_count = image_processor.get_number_of_image_patches(size[1], size[0], options)
    tile = config.settings.max_image_size["longest_edge"]
    return _make_tiled_layout(
        column_count or 1, row_count or 1, (tile, tile), math.isqrt(config.processor.image_seq_len)
    )


def _compute_lfm2_layout(config: ProcessorConfig, size: Size, is_only_image: bool) -> ImageTokenLayout:
    settings, image_processor = config.settings, config.processor.image_processor
    is_split, row_count, column_count, *thumbnail_shape = get_lfm2_split_layout(
        image_processor, settings, size[1], size[0]
    )
    cell, tile = settings.encoder_patch_size * settings.downsample_factor, settings.tile_size
    thumbnail = _make_grid_layout(thumbnail_shape, cell)
    if not is_split:
        return thumbnail
    boxes = [
        make_tiled_grid(column_count, row_count, tile // cell),
        *([thumbnail.boxes] if settings.use_thumbnail else []),
    ]
    return ImageTokenLayout((column_count * tile, row_count * tile), torch.cat(boxes))


def _compute_llama4_layout(config: ProcessorConfig, size: Size, is_only_image: bool) -> ImageTokenLayout:
    """Tiles padded at the right and the bottom, then a thumbnail."""
    from transformers.models.llama4.image_processing_llama4 import find_supported_resolutions, get_best_fit

    tile, settings = config.tile_size[0], config.settings
    resolutions = torch.tensor(find_supported_resolutions(settings.max_patches, settings.size))
    height, width = map(int, get_best_fit(size[::-1], resolutions, settings.resize_to_max_canvas))
    max_size = (width, height)
    if not settings.resize_to_max_canvas:
        max_size = (min(max(size[0], tile), width), min(max(size[1], tile), height))
    resized = fit_size(size, max_size)
    side = tile // config.processor.patch_size // math.isqrt(config.processor.downsample_ratio)
    box = (0, 0, width / resized[0], height / resized[1])
    return ImageTokenLayout(
        resized, _make_tiled_layout(width // tile, height // tile, config.tile_size, side, box).boxes
    )


def _compute_molmo2_layout(config: ProcessorConfig, size: Size, is_only_image: bool) -> ImageTokenLayout:
    """A thumbnail, then the overlapping crops as one grid. Pooling pads an odd patch count at the end."""
    from transformers.models.molmo2.image_processing_molmo2 import compute_crop_geometry

    settings = config.settings
    tile, patch, (pool_height, pool_width) = config.tile_size[0], settings.patch_size, settings.pooling_size
    *_, height, width = compute_crop_geometry(*size[::-1], settings.max_crops, settings.overlap_margins, tile, patch)

    def pool_axis(length: int, pool_size: int) -> tuple[int, float, float]:
        patch_count = length // patch
        cell_count = math.ceil(patch_count / pool_size)
        start = -((cell_count * pool_size - patch_count) // 2) / patch_count
        return cell_count, start, start + cell_count * pool_size / patch_count

    def make_pooled_grid(width: int, height: int) -> Tensor:
        (column_count, left, right), (row_count, top, bottom) = (
            pool_axis(width, pool_width),
            pool_axis(height, pool_height),
        )
        return make_grid(column_count, row_count, (left, top, right, bottom))

    return ImageTokenLayout((width, height), torch.cat([make_pooled_grid(tile, tile), make_pooled_grid(width, height)]))


LAYOUT_FUNCTIONS: dict[str, Callable[[ProcessorConfig, Size, bool], ImageTokenLayout]] = {
    "LlavaProcessor": _compute_llava_layout,
    "LlavaNextProcessor": _compute_llava_next_layout,
    "LlavaOnevisionProcessor": _compute_llava_next_layout,
    "Qwen2VLProcessor": _compute_qwen_layout,
    "Qwen2_5_VLProcessor": _compute_qwen_layout,
    "Qwen3VLProcessor": _compute_qwen_layout,
    "Glm4vProcessor": _compute_glm_layout,
    "PixtralProcessor": _compute_pixtral_layout,
    "Gemma3Processor": _compute_gemma3_layout,
    "Gemma3nProcessor": _compute_gemma3_layout,
    "Gemma4Processor": _compute_gemma4_layout,
    "InternVLProcessor": _compute_internvl_layout,
    "Idefics3Processor": _compute_idefics_layout,
    "SmolVLMProcessor": _compute_idefics_layout,
    "Lfm2VlProcessor": _compute_lfm2_layout,
    "Llama4Processor": _compute_llama4_layout,
    "Molmo2Processor": _compute_molmo2_layout,
}


def _make_grid_layout(shape: Sequence[int], cell_size: int) -> ImageTokenLayout:
    """One grid over the full image, whose `shape` is (height, width)."""
    height, width = shape
    return ImageTokenLayout((width, height), make_grid(width // cell_size, height // cell_size))


def _make_tiled_layout(
    column_count: int, row_count: int, tile_size: Size, side: int, box: Box = FULL_BOX
) -> ImageTokenLayout:
    """Tiles of `side` by `side` tokens, then a thumbnail if there are several tiles."""
    thumbnail_boxes = [make_grid(side, side)] if column_count * row_count > 1 else []
    boxes = torch.cat([make_tiled_grid(column_count, row_count, side, box), *thumbnail_boxes])
    return ImageTokenLayout((column_count * tile_size[0], row_count * tile_size[1]), boxes)
