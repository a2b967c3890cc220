"""Applies augmentations to images, and caches the resulting 8-bit views."""

import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from PIL import Image

from counterview.augmentations.registry import Augmentation
from counterview.core.lazy_image import LazyImage
from counterview.core.seeds import derive_seed

Size = tuple[int, int]  # width, height

MAX_CACHE_BYTES = 256 * 2**20


class ViewCache:
    """A thread-safe LRU cache of views. Its lock is never held while an augmentation runs.

    Args:
        get_processed_size: Maps an image's size to the model's input size. Noise added at a higher resolution would
            average out.
        device: The device on which augmentations run.
        pad_for_center_crop: Pads an image so that the processor's center crop does not cut off the edges of a cropped
            view.
    """

    def __init__(
        self,
        get_processed_size: Callable[[Size], Size],
        device: torch.device,
        pad_for_center_crop: Callable[[Image.Image], Image.Image],
    ) -> None:
        self._get_processed_size = get_processed_size
        self._pad_for_center_crop = pad_for_center_crop
        self._device = device
        self._lock = threading.Lock()
        self._cache: LRUCache[Hashable, LazyImage] = LRUCache(MAX_CACHE_BYTES, _get_size_bytes)

    def get_view(self, image: LazyImage, augmentation: Augmentation, params: Mapping[str, Any], seed: int) -> LazyImage:
        """Return the cached view, or one that is computed when its pixels are first read."""
        key = (image.digest, augmentation, repr(sorted(params.items())), seed)

        def compute_view() -> Image.Image:
            source = image if augmentation.full_size else self._resize_for_model(image)
            tensor = torch.from_numpy(np.array(source.pixels)).to(self._device).permute(2, 0, 1).contiguous() / 255
            view = augmentation(tensor, derive_seed(seed, image.digest, augmentation.name), **params)
            pixels = Image.fromarray((view * 255).round().byte().permute(1, 2, 0).contiguous().cpu().numpy())
            return pixels if view.shape == tensor.shape else self._pad_for_center_crop(pixels)

        with self._lock:
            cached_view = self._cache.get(key)
        return cached_view or LazyImage(lambda: self._get_or_compute(key, compute_view).pixels)

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()

    def _resize_for_model(self, image: LazyImage) -> LazyImage:
        size = self._get_processed_size(image.pixels.size)
        return self._get_or_compute(image.digest, lambda: image.pixels.resize(size, Image.Resampling.BICUBIC))

    def _get_or_compute(self, key: Hashable, compute: Callable[[], Image.Image]) -> LazyImage:
        with self._lock:
            image = self._cache.get(key)
        if image is None:
            image = LazyImage(compute())
            if _get_size_bytes(image) <= MAX_CACHE_BYTES:
                with self._lock:
                    self._cache[key] = image
        return image


def _get_size_bytes(image: LazyImage) -> int:
    return 4 * image.pixels.width * image.pixels.height  # Pillow stores RGB in four bytes per pixel
