"""Lists the images under a directory."""

import mimetypes
import os
from collections.abc import Collection
from pathlib import Path

_IMAGE_EXTENSIONS = "jpg jpeg jfif png webp avif heic heif hif gif tif tiff bmp jp2 j2k"
IMAGE_SUFFIXES = {f".{extension}" for extension in _IMAGE_EXTENSIONS.split()}


def list_images(directory: Path, excluded: Collection[Path] = ()) -> tuple[list[Path], list[Path]]:
    """Return the image files and the skipped entries (other files, hidden paths, unreadable directories).

    Both lists are sorted and relative to `directory`. Symbolic links are followed, except in a cycle.
    """
    images: list[Path] = []
    skipped: list[Path] = []
    excluded_paths = {path.resolve() for path in excluded}

    def visit_path(path: Path, ancestors: set[Path]) -> None:
        real_path = Path(os.path.realpath(path))
        if real_path in ancestors or real_path in excluded_paths:
            return
        if ancestors and path.name.startswith("."):
            skipped.append(path)
        elif not path.is_dir():
            is_image = path.suffix.lower() in IMAGE_SUFFIXES or str(mimetypes.guess_type(path)[0]).startswith("image/")
            (images if is_image else skipped).append(path)
        else:
            try:
                for child in list(path.iterdir()):
                    visit_path(child, ancestors | {real_path})
            except OSError:
                skipped.append(path)

    visit_path(directory, set())
    return sorted(p.relative_to(directory) for p in images), sorted(p.relative_to(directory) for p in skipped)
