"""A lazily materialized image, identified by a hash of its pixels."""

from collections.abc import Callable
from typing import Any

from PIL import Image
from pydantic_core import core_schema
from xxhash import xxh3_128_hexdigest

from counterview.core.image_io import encode_png, read_image


class LazyImage:
    """An RGB image, or a function that returns one on first use. Caches share it, so never modify `pixels`."""

    def __init__(self, source: Image.Image | Callable[[], Image.Image]) -> None:
        self._source = source
        self._digest = ""

    @property
    def pixels(self) -> Image.Image:
        source = self._source
        if not isinstance(source, Image.Image):
            self._source = source = source()
        return source

    @property
    def has_digest(self) -> bool:
        return bool(self._digest)

    @property
    def digest(self) -> str:
        if not self._digest:
            self._digest = f"{self.pixels.size}{xxh3_128_hexdigest(self.pixels.tobytes())}"
        return self._digest

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, LazyImage) and self.digest == other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyImage, (self.pixels,)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        """Serialize as PNG bytes, which a LangGraph checkpointer can store."""
        return core_schema.no_info_after_validator_function(
            lambda value: value if isinstance(value, LazyImage) else LazyImage(read_image(value)),
            core_schema.any_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(lambda image: encode_png(image.pixels)),
        )
