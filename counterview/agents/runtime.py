"""Everything that belongs to one model, and that pipelines on that model share."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakSet

from cachetools import LRUCache

from counterview.augmentations.view_cache import ViewCache
from counterview.engine.backend import Backend
from counterview.engine.engine import Engine
from counterview.grounding.calibration.store import CalibrationStore

MAX_SELECTOR_CACHE_ENTRIES = 4096


class ModelRuntime:
    """The engine and every cache that depends on the model's weights or preprocessing.

    Args:
        sibling: A runtime on the same weights. They share an engine, so their forward passes never overlap.
    """

    def __init__(self, backend: Backend, sibling: "ModelRuntime | None" = None) -> None:
        self.backend = backend
        self.engine: Engine = sibling.engine if sibling else Engine(backend)
        self._siblings: WeakSet[ModelRuntime] = sibling._siblings if sibling else WeakSet()
        self._siblings.add(self)
        self.view_cache = ViewCache(backend.get_processed_size, backend.device, backend.pad_for_center_crop)
        self.calibration_store = CalibrationStore(backend)
        # Selections and fitted classifiers. Use it only within a step, or while the engine is paused.
        self.selector_cache: LRUCache[Hashable, Any] = LRUCache(MAX_SELECTOR_CACHE_ENTRIES)

    def clear_caches(self) -> None:
        with self.engine.pause():
            for runtime in self._siblings:
                runtime.backend.clear_caches()
                runtime.view_cache.clear()
                runtime.calibration_store.clear()
                runtime.selector_cache.clear()
