"""Seed derivation, which makes results independent of query order, batching and threads."""

from xxhash import xxh3_64_intdigest


def derive_seed(*parts: object) -> int:
    """Return a 63-bit hash of the `repr` of `parts`."""
    return xxh3_64_intdigest(repr(parts).encode()) >> 1
