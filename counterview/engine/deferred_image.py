"""Images that take model passes to compute, and the coroutine that materializes a prompt's images."""

from collections.abc import Callable, Iterable

from counterview.core.lazy_image import LazyImage
from counterview.engine.coroutines import ModelCoroutine
from counterview.models.types import Prompt


class DeferredImage(LazyImage):
    """An image that a model coroutine builds when a round or the user first needs it.

    Args:
        build: Returns that coroutine.
        run: Runs a coroutine to its end. It serves readers of `pixels`, which are outside the engine.
    """

    def __init__(
        self, build: Callable[[], ModelCoroutine[LazyImage]], run: Callable[[ModelCoroutine[LazyImage]], LazyImage]
    ) -> None:
        super().__init__(lambda: run(build()).pixels)
        self._build: Callable[[], ModelCoroutine[LazyImage]] | None = build

    def materialize(self) -> ModelCoroutine[None]:
        if self._build and not self.has_digest:
            self._source = (yield from self._build()).pixels
        self._build = None


def materialize_images(prompts: Iterable[Prompt]) -> ModelCoroutine[None]:
    """Compute and hash the prompts' images, so that a faulty view fails its own query and not a shared batch."""
    for prompt in prompts:
        for image in prompt.lazy_images:
            if image.has_digest:
                continue
            if isinstance(image, DeferredImage):
                yield from image.materialize()
            hash(image)
            if len(prompt.lazy_images) > 1:
                yield []  # let other tasks run between many images
