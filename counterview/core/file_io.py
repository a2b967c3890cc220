"""The cache directory and atomic file writes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from counterview.core.errors import attach_error_path


def get_cache_directory(subdirectory: str) -> Path:
    """Return `subdirectory` of `COUNTERVIEW_CACHE`, or of the platform's user cache directory."""
    return Path(os.environ.get("COUNTERVIEW_CACHE") or user_cache_path("counterview", appauthor=False)) / subdirectory


@contextmanager
def open_atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. Its name is unique, so writers may run concurrently."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with attach_error_path(path):
            yield temporary_path
            with temporary_path.open("ab") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    with open_atomic_path(path) as temporary_path:
        temporary_path.write_text(text, "utf-8", errors="backslashreplace")


def write_cache_file(path: Path, content: bytes) -> None:
    """Write atomically and ignore `OSError`: every cache entry can be recomputed."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic_path(path) as temporary_path:
            temporary_path.write_bytes(content)
