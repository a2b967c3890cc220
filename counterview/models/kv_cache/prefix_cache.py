"""A byte-bounded LRU cache of prefixes and vision encoder outputs."""

from collections.abc import Hashable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from cachetools import LRUCache

from counterview.models.host_memory import release_free_memory
from counterview.models.kv_cache.packed_cache import PackedSequenceState
from counterview.torch_compat import tree_leaves

RELEASE_INTERVAL_BYTES = 2**27  # of new entries; they fragment the heap, as they outlive the passes that made them


class PrefixKey(NamedTuple):
    image_digest: str  # empty for a text-only prefix
    token_ids: tuple[int, ...]


class PrefixCache:
    """A prefix that a live sequence references remains retrievable after eviction."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[Hashable, Any] = LRUCache(max_bytes, _count_bytes)
        self.live_prefixes: WeakValueDictionary[Hashable, PackedSequenceState] = WeakValueDictionary()
        self._bytes_since_release = 0

    @property
    def nbytes(self) -> int:
        return int(self._entries.currsize)

    def can_store(self, nbytes: int) -> bool:
        return nbytes <= self._entries.maxsize

    def get(self, key: Hashable) -> Any:
        return self._entries.get(key) or self.live_prefixes.get(key)

    def put(self, key: Hashable, value: Any) -> None:
        if isinstance(value, PackedSequenceState):
            self.live_prefixes[key] = value
        if self.can_store(nbytes := _count_bytes(value)):
            self._entries[key] = value
        self._bytes_since_release += nbytes
        if self._bytes_since_release > RELEASE_INTERVAL_BYTES:
            self._bytes_since_release = 0
            release_free_memory()

    def evict(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    def clear(self) -> None:
        self._entries.clear()
        self.live_prefixes.clear()

    def find_longest_prefix(self, key: PrefixKey) -> PrefixKey | None:
        """Return the longest cached key that has the same images as `key` and a prefix of its tokens."""
        prefix_keys = (other for other in self._entries if isinstance(other, PrefixKey))
        matches = (other for other in prefix_keys if other == (key.image_digest, key.token_ids[: len(other.token_ids)]))
        return max(matches, default=None)


def _count_bytes(entry: Any) -> int:
    leaves = [entry] if isinstance(entry, PackedSequenceState) else tree_leaves(dict(entry))
    return sum(getattr(leaf, "nbytes", 0) for leaf in leaves)
